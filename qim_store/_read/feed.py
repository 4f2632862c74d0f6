"""Reads the outbox's partitions as one feed of events, by signed cursor.

Each partition keeps its order. Between partitions the event with the lower id comes first, which is
roughly the order of time.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from operator import eq
from time import monotonic
from typing import NamedTuple

from msgspec import Struct

from qim_store._base.errors import CursorExpired, CursorRebased, ReadinessFailed
from qim_store._formats import cursors, feed_positions, migration_history
from qim_store._formats.feed_positions import NO_LEAD, FeedPosition
from qim_store._formats.records import EVENTS, CommitEvent
from qim_store._read.feed_times import position_at
from qim_store._read.reader import Reader
from qim_store._runtime.tasks import first_of, for_each
from qim_store._storage.lost_events import lost_among
from qim_store.contracts import OUTBOX, CommitLog, LogBounds

_STEP = 1_024  # records, from all partitions together
_STEP_MIN = 64  # from one
_STALLED_PAUSE_S = 1.0
_SCAN_MAX = 20_000  # outbox records that one call may read, whichever tenants they belong to


class _Found(NamedTuple):
    event: CommitEvent
    partition: int
    offset: int


class Slice(Struct, frozen=True):
    _found: Sequence[_Found]
    _start: FeedPosition
    _reached: Sequence[int]
    _bounds: Sequence[LogBounds]
    events: list[CommitEvent]
    has_more: bool

    def position_after(self, count: int) -> FeedPosition:
        """Past so many of the events. A read from there starts with the next of them."""
        offsets, lead = list(self._reached), NO_LEAD
        for _, lead, offset in reversed(self._found[count:]):
            offsets[lead] = offset
        return self._start.at(offsets, lead)

    def ahead_of_fanout(self) -> list[CommitEvent]:
        return [event for event, at, offset in self._found if offset >= self._bounds[at].checkpoint]


class _Merge:
    """Takes the wanted events of all partitions, from a position up to the partitions' ends."""

    def __init__(
        self,
        log: CommitLog,
        start: FeedPosition,
        copied_end: int,
        wants: Callable[[CommitEvent], bool],
    ) -> None:
        self._log = log
        self._start = start
        self._copied_end = copied_end
        self._wants = wants
        self._step = max(_STEP_MIN, _STEP // len(start.offsets))
        self._unread = list(start.offsets)
        self._waiting = [deque[_Found]() for _ in start.offsets]  # read, wanted, and not yet taken
        self.taken: dict[bytes, _Found] = {}  # the outbox may hold an event twice
        self.scanned = 0

    def reached(self) -> list[int]:
        pairs = zip(self._waiting, self._unread, strict=True)
        return [waiting[0].offset if waiting else unread for waiting, unread in pairs]

    def has_more(self, bounds: Sequence[LogBounds]) -> bool:
        unread = zip(self._start.at(self._unread).offsets, bounds, strict=True)
        return any(self._waiting) or any(offset < own.end for offset, own in unread)

    async def take(self, ends: Sequence[int], limit: int) -> None:
        def needs_reading(partition: int) -> bool:
            return not self._waiting[partition] and self._unread[partition] < ends[partition]

        # The event at which the last page ended comes first, however far the others must be read.
        if (lead := self._start.lead) != NO_LEAD and not self.scanned and needs_reading(lead):
            await self._read(lead)
            if (queue := self._waiting[lead]) and queue[0].offset == self._start.offsets[lead]:
                self._take_from(queue)
        while len(self.taken) < limit and self.scanned < _SCAN_MAX:
            if drained := list(filter(needs_reading, range(len(ends)))):
                await for_each(self._read, drained)
                await asyncio.sleep(0)
                continue
            if not (queues := list(filter(None, self._waiting))):
                return
            while len(self.taken) < limit and all(queues):
                self._take_from(min(queues, key=self._rank) if len(queues) > 1 else queues[0])

    def _take_from(self, queue: deque[_Found]) -> None:
        found = queue.popleft()
        self.taken.setdefault(found.event.event_id, found)

    def _rank(self, queue: deque[_Found]) -> bytes:
        event, partition, offset = queue[0]
        # A migration puts a conversation's earlier events here, whichever partition is its own.
        is_copied = not partition and offset < self._copied_end
        return b"" if is_copied else event.event_id

    async def _read(self, partition: int) -> None:
        batch = await self._log.read(OUTBOX - partition, self._unread[partition], self._step)
        start, wants = self._start, self._wants
        self._waiting[partition] += (
            _Found(event, partition, offset)
            for event, offset in zip(EVENTS.many(batch.records), batch.offsets, strict=True)
            if wants(event) and not (start.passed and start.has_passed(partition, offset))
        )
        self._unread[partition] = batch.offsets[-1] + 1
        self.scanned += len(batch.records)


class Feed:
    """Some kinds of event in the outbox, of one tenant or of all. Use it within `unbroken`."""

    def __init__(
        self, reader: Reader, tenant: int | None, scope: bytes, takes: Callable[[CommitEvent], bool]
    ) -> None:
        self._log, self._messages = reader.stores.log, reader.stores.messages
        self._history = reader.pipeline.migration_history
        self._signer = reader.signer
        self._scope = scope
        prefix = b"" if tenant is None else tenant.to_bytes(8)
        self._wants: Callable[[CommitEvent], bool] = lambda event: (
            event.conversation.startswith(prefix) and takes(event)
        )

    async def read(self, cursor: str | None, limit: int, wait_s: float) -> Slice:
        deadline = monotonic() + wait_s
        copied_end = await self._history.copied_end()
        bounds = await self._log.outbox_bounds()
        start = _oldest(bounds) if cursor is None else await self._position_of(cursor, bounds)
        merge = _Merge(self._log, start, copied_end, self._wants)
        while True:
            try:
                await merge.take([own.end for own in bounds], limit)
                if merge.taken or merge.scanned >= _SCAN_MAX:
                    break
                if not await self._wait(merge.reached(), deadline - monotonic()):
                    break
                bounds = await self._log.outbox_bounds()
            except ReadinessFailed:
                bounds = await self._log.outbox_bounds()
                if not _is_trimmed(merge.reached(), bounds):
                    raise
                if cursor is not None or merge.taken:
                    raise await self._expired(start, bounds) from None
                merge = _Merge(self._log, start := _oldest(bounds), copied_end, self._wants)
        # A log shows records before they are durable, and on a full disk some never become so.
        reached = merge.reached()
        durable = await self._durable(reached)
        found = [own for own in merge.taken.values() if own.offset < durable[own.partition]]
        if durable != reached and not found:
            await asyncio.sleep(min(_STALLED_PAUSE_S, deadline - monotonic()))
        if lost := await lost_among(self._messages, [own.event for own in found]):
            found = [own for own in found if own.event.event_id not in lost]
        has_more = durable == reached and merge.has_more(bounds)
        return Slice(found, start, durable, bounds, [own.event for own in found], has_more)

    async def wait(self, cursor: str, timeout_s: float) -> None:
        """Wait until there is any event after a cursor that this store issued, or for so long."""
        await self._wait(self._parse(cursor)[0].offsets, timeout_s)

    def rest_of(self, cursor: str) -> bytes:
        """What `cursor_at` was given beside the position."""
        return self._parse(cursor)[2]

    def events_before(self, cursor: str) -> int:
        """About how many events, of any kind, the cursor has passed."""
        return sum(self._parse(cursor)[0].offsets)

    async def cursor_at(self, position: FeedPosition, rest: bytes = b"") -> str:
        return self._signer.sign(self._scope, position.pack(await self._tokens(position)) + rest)

    async def cursor_after_rebase(self, kept: str, unix_ms: int) -> str:
        """Replace a cursor that the store itself kept, and that a repair or a rollback has voided.

        It stays where it was in each partition that has lost nothing before it. In the others, it
        goes to about the first event from that time on.
        """
        then = await position_at(self._log, self._history, unix_ms)
        if not (content := cursors.unverified_content(self._scope, kept)):
            return await self.cursor_at(then)
        position, tokens, _ = feed_positions.unpack(content)
        intact = [False] * len(then.offsets)
        if len(tokens) == len(intact):
            intact = list(map(eq, tokens, await self._tokens(position)))
        if all(intact) or await self._history.feed_issuer(position, tokens) is not None:
            return self._signer.sign(self._scope, content)
        sources = [position if own else then for own in intact]
        offsets = tuple(own.offsets[at] for at, own in enumerate(sources))
        return await self.cursor_at(FeedPosition(offsets, sources[0].passed))

    async def cursor_at_end(self) -> str:
        ends = await self._durable([own.end for own in await self._log.outbox_bounds()])
        return await self.cursor_at(FeedPosition(tuple(ends)))

    async def _wait(self, offsets: Sequence[int], timeout_s: float) -> bool:
        """Whether any partition has a record at or above its offset within the time."""
        if timeout_s <= 0:
            return False
        places = zip(self._log.outbox_streams, offsets, strict=False)
        try:
            async with asyncio.timeout(timeout_s):
                await first_of([partial(self._log.read, *place, 1) for place in places])
        except TimeoutError:
            return False
        return True

    async def _durable(self, offsets: Sequence[int]) -> list[int]:
        return [await self._log.durable_end(OUTBOX - at, own) for at, own in enumerate(offsets)]

    def _parse(self, cursor: str) -> tuple[FeedPosition, list[bytes], bytes]:
        return feed_positions.unpack(self._signer.verify("cursor", self._scope, cursor))

    async def _position_of(self, cursor: str, bounds: Sequence[LogBounds]) -> FeedPosition:
        position, tokens, _ = self._parse(cursor)
        if len(tokens) != len(bounds) or tokens != await self._tokens(position):
            if (issuer := await self._history.feed_issuer(position, tokens)) is None:
                raise CursorRebased(
                    "the store was restored or rolled back to before this cursor; what it had "
                    "shown may be gone, so start again from an export",
                    resume_cursor=await self.cursor_at(_oldest(bounds)),
                )
            if (moved := await self._history.feed_position(position, issuer, len(bounds))) is None:
                raise await self._expired(_oldest(bounds), bounds)
            position = moved
        if _is_trimmed(position.offsets, bounds):
            raise await self._expired(position, bounds)
        return position

    async def _tokens(self, position: FeedPosition) -> list[bytes]:
        async def token_before(partition: int) -> bytes:
            if not (offset := position.offsets[partition]):
                return migration_history.own_token(await self._history.migrations())
            return await self._log.stretch_token(OUTBOX - partition, offset - 1) or cursors.NO_TOKEN

        return await for_each(token_before, range(len(position.offsets)))

    async def _expired(self, position: FeedPosition, bounds: Sequence[LogBounds]) -> CursorExpired:
        """Its `resume_cursor` repeats nothing in the partitions that have lost nothing."""
        kept = position.at(map(max, position.offsets, _oldest(bounds).offsets))
        return CursorExpired(
            "changes after this cursor are older than changes_retention, and gone; start again "
            "from an export, or resume at the oldest that is kept",
            resume_cursor=await self.cursor_at(kept),
        )


def _oldest(bounds: Sequence[LogBounds]) -> FeedPosition:
    return FeedPosition(tuple(own.first for own in bounds))


def _is_trimmed(offsets: Sequence[int], bounds: Sequence[LogBounds]) -> bool:
    return any(offset < own.first for offset, own in zip(offsets, bounds, strict=True))
