"""Finds where a time lies in the outbox, by bisecting each run that is in order of time."""

from functools import partial

from qim_store._formats.feed_positions import FeedPosition
from qim_store._formats.hlc import issued_ms
from qim_store._formats.records import EVENTS
from qim_store._runtime.tasks import for_each
from qim_store._storage.old_cursors import MigrationHistory
from qim_store.contracts import OUTBOX, CommitLog


async def position_at(log: CommitLog, history: MigrationHistory, unix_ms: int) -> FeedPosition:
    """At about the first event from then on. Even a run is only roughly in order of time."""
    bisect = partial(_bisect, log, unix_ms)
    bounds = await log.outbox_bounds()
    starts, passed = [own.first for own in bounds], []
    for end in await _ends_of_copied_runs(history):
        if starts[0] < (end := min(end, bounds[0].end)):
            if (found := await bisect(OUTBOX, starts[0], end)) > starts[0]:
                passed.append((starts[0], found))
            starts[0] = end

    async def in_last_run(partition: int) -> int:
        stream = OUTBOX - partition
        end = await log.durable_end(stream, bounds[partition].end)
        return await bisect(stream, starts[partition], end)

    offsets = await for_each(in_last_run, range(len(bounds)))
    oldest = (bounds[0].first, *offsets[1:])
    position = FeedPosition(oldest, tuple(passed)).at(oldest)
    # Only copied records may count as passed, since no token would show that others rolled back.
    return position if position.offsets[0] < starts[0] else FeedPosition(tuple(offsets))


async def _bisect(log: CommitLog, unix_ms: int, stream: int, low: int, high: int) -> int:
    while low < high:
        middle = (low + high) // 2
        (record,) = (await log.read(stream, middle, 1)).records
        is_earlier = issued_ms(EVENTS.one(record).event_id) < unix_ms
        low, high = (middle + 1, high) if is_earlier else (low, middle)
    return low


async def _ends_of_copied_runs(history: MigrationHistory) -> list[int]:
    """A migration copies each partition into the first, which may hold such runs already."""
    ends: list[int] = []
    for number, migration in enumerate(await history.migrations()):
        old = [await history.stream(number, OUTBOX - at) for at in range(migration.old_partitions)]
        ends = [old[0].new_offset(end) for end in ends if old[0].copied_ranges]
        ends += (own.new_offset(own.end) for own in old if own.copied_ranges)
    return ends
