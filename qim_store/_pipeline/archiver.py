"""Copies messages from the hot tier to the archive, following the outbox.

For each batch: the records go to the archive, then its position does, and only then is the hot
tier told, by a mark on each message and by the watermark. Work resumes from the watermark, so a
crash between any two steps repeats some. A watermark ahead of the position means that the archive
has lost what the hot tier may have dropped.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence

from qim_store._model.constants import MIB
from qim_store._model.errors import Fenced, ReadinessFailed
from qim_store._model.records import EVENTS, Codec, MessageRecord, Record, encode
from qim_store._model.views import MESSAGE_KINDS
from qim_store._pipeline.stores import Archiving
from qim_store.contracts import OUTBOX, CommitLog, ShardRegistry

POSITION, WATERMARK = "archive-position", "archive-watermark"
DROP_EVERY_S = 1.0

_BATCH = 1_024
_STEP_MAX_BYTES = 8 * MIB
_RACES_MAX = 8


class ArchiveOffset(Record, frozen=True):
    """Every message of the outbox below this offset is in the archive."""

    offset: int


_OFFSETS = Codec(ArchiveOffset)


async def stored_offset(registry: ShardRegistry, name: str) -> int | None:
    stored = await registry.fact(name)
    return None if stored is None else _OFFSETS.one(stored).offset


async def check_archive(tiers: Archiving, log: CommitLog) -> int:
    """Returns the offset to go on from. The first call starts the archive at the oldest kept."""
    watermark = await stored_offset(tiers.hot_facts, WATERMARK)
    position = await stored_offset(tiers.archive_facts, POSITION)
    if watermark is None:
        watermark = position = (await log.bounds(OUTBOX)).first if position is None else position
        await _raise(tiers.archive_facts, POSITION, position)
        await _raise(tiers.hot_facts, WATERMARK, watermark)
    if position is None or position < watermark:
        raise ReadinessFailed(
            f"the archive had everything below outbox offset {watermark}, and is now at "
            f"{position}; it was wiped or restored alone. Restore a newer copy of it."
        )
    return watermark


class HistoryArchiver:
    def __init__(
        self, tiers: Archiving, log: CommitLog, now_ms: Callable[[], int], keep_hot_ms: int
    ) -> None:
        self._tiers = tiers
        self._log = log
        self._now_ms = now_ms
        self._keep_hot_ms = keep_hot_ms

    async def run(self) -> None:
        """Copying and dropping stop together, so the hot tier only grows while this is down."""
        offset = await check_archive(self._tiers, self._log)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_dropping())
                while True:
                    offset = await self._archive_from(offset)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__

    async def _archive_from(self, offset: int) -> int:
        hot, archive = self._tiers.hot, self._tiers.archive
        batch = await self._log.read(OUTBOX, offset, _BATCH)
        events = EVENTS.many(batch.records)
        refs = list({(e.conversation, e.seq): None for e in events if e.kind in MESSAGE_KINDS})
        archived: list[tuple[bytes, int, int]] = []
        # One that is not there has expired, or was archived and dropped.
        for step in _steps(list(filter(None, await hot.get(refs, latest=True)))):
            if any(record.body is None for record in step):
                refs = [(record.conversation, record.seq) for record in step]
                step = list(filter(None, await hot.get(refs, bodies=True, latest=True)))
            await hot.hand_over(archive)
            await archive.put(step)
            archived += [(record.conversation, record.seq, record.revision) for record in step]
        offset = batch.offsets[-1] + 1
        await self._log.hand_over(archive)
        await _raise(self._tiers.archive_facts, POSITION, offset)
        await hot.mark_archived(archived, self._now_ms())
        await _raise(self._tiers.hot_facts, WATERMARK, offset)
        return offset

    async def _keep_dropping(self) -> None:
        while True:
            await asyncio.sleep(DROP_EVERY_S)
            await check_archive(self._tiers, self._log)
            await self._tiers.hot.drop_archived(self._now_ms() - self._keep_hot_ms)


def _steps(records: Sequence[MessageRecord]) -> Iterator[list[MessageRecord]]:
    step: list[MessageRecord] = []
    size = 0
    for record in records:
        step.append(record)
        size += record.body_size
        if size >= _STEP_MAX_BYTES or record is records[-1]:
            yield step
            step, size = [], 0


async def _raise(registry: ShardRegistry, name: str, offset: int) -> None:
    for _ in range(_RACES_MAX):
        stored = await registry.fact(name)
        if stored is not None and _OFFSETS.one(stored).offset >= offset:
            return
        if await registry.swap_fact(name, stored, encode(ArchiveOffset(offset))):
            return
    raise Fenced("another process is archiving too")
