"""Lets go of log records and dispatch progress that nothing can need again."""

from collections.abc import Awaitable, Callable, Sequence

from qim_store._model.constants import (
    DISPATCH_PROGRESS_RETENTION_MILLIS,
    DISPATCH_PROGRESS_RETENTION_MIN_MILLIS,
    ID_LIMIT,
)
from qim_store._model.records import Codec, Record, encode
from qim_store._model.shard_state import PROGRESS_MARK_FACT
from qim_store._pipeline.archiver import WATERMARK, stored_point
from qim_store._pipeline.materializer import replay_from
from qim_store._pipeline.sharing import for_each
from qim_store._pipeline.stores import Stores
from qim_store.contracts import OUTBOX

_SHARD_MARKS_FACT, _OUTBOX_MARKS_FACT = "shard-marks", "outbox-marks"
_MARKS_IN_A_WINDOW = 8


class ProgressMark(Record, frozen=True):
    """How far each stream had got at some time."""

    at_ms: int
    log_offsets: list[int]


class Marks(Record, frozen=True):
    marks: list[ProgressMark]


_MARKS, _MARK_LISTS = Codec(ProgressMark), Codec(Marks)


class Retention:
    def __init__(
        self,
        stores: Stores,
        now_ms: Callable[[], int],
        mailbox_retention_ms: int | None,
        changes_retention_ms: int,
    ) -> None:
        self._stores = stores
        self._now_ms = now_ms
        self._outbox_window_ms = max(stores.log.replay_window_ms, changes_retention_ms)
        # Short-lived mailboxes should not leave a week of progress behind them.
        window_ms = max(mailbox_retention_ms or ID_LIMIT, DISPATCH_PROGRESS_RETENTION_MIN_MILLIS)
        # But where a log is replayed, an event that the outbox keeps may be fanned out again.
        kept_ms = self._outbox_window_ms if stores.log.replay_window_ms else 0
        kept_ms = kept_ms * (_MARKS_IN_A_WINDOW + 2) // _MARKS_IN_A_WINDOW
        self._replay_window_ms = max(min(window_ms, DISPATCH_PROGRESS_RETENTION_MILLIS), kept_ms)

    async def trim_logs(self) -> None:
        """Below each stream's slowest consumer, and below where it ended a window ago."""
        shards = range(self._stores.mailboxes.shards)
        await self._trim_after(shards, self._stores.log.replay_window_ms, _SHARD_MARKS_FACT)
        await self._trim_after([OUTBOX], self._outbox_window_ms, _OUTBOX_MARKS_FACT)

    async def _trim_after(self, streams: Sequence[int], window_ms: int, fact: str) -> None:
        if not window_ms:
            await for_each(self._trim, streams)
            return
        log, registry, now_ms = self._stores.log, self._stores.registry, self._now_ms()
        stored = await registry.fact(fact)
        marks = [] if stored is None else _MARK_LISTS.one(stored).marks
        if marks and now_ms - marks[-1].at_ms < window_ms / _MARKS_IN_A_WINDOW:
            return
        due = [mark for mark in marks if now_ms - mark.at_ms >= window_ms]
        if due:
            limits = dict(zip(streams, due[-1].log_offsets, strict=True))
            await for_each(lambda stream: self._trim(stream, limits[stream]), streams)
        latest = ProgressMark(now_ms, [own.end for own in await for_each(log.bounds, streams)])
        await registry.swap_fact(fact, stored, encode(Marks([*marks[len(due) :], latest])))

    async def _trim(self, stream: int, limit: int = ID_LIMIT) -> None:
        stores = self._stores
        bounds = await stores.log.bounds(stream)
        if bounds.first >= min(limit, bounds.end):
            return
        if stream == OUTBOX:
            # Asked even with no archive here: another handle may have added one since.
            archived = await stored_point(stores.message_facts(), WATERMARK)
            consumers = [bounds.checkpoint, ID_LIMIT if archived is None else archived.offset]
        else:
            materialized = replay_from(await stores.mailboxes.lane_watermarks(stream))
            consumers = [materialized, await stores.sessions.checkpoint(stream)]
        if bounds.first < (slowest := min(limit, *consumers)):
            await stores.log.trim(stream, slowest)

    async def forget_progress(self, drain: Callable[[], Awaitable[bool]]) -> None:
        """Forget what was complete a replay window ago.

        A crash, however long ago, can have left a repeat waiting in any stage. `drain` pushes
        all those through while the progress that recognizes them is still there.
        """
        registry, mailboxes = self._stores.registry, self._stores.mailboxes
        stored = await registry.fact(PROGRESS_MARK_FACT)
        if stored is not None:
            mark = _MARKS.one(stored)
            if self._now_ms() - mark.at_ms < self._replay_window_ms or not await drain():
                return
            for shard, offset in enumerate(mark.log_offsets):
                await mailboxes.forget_progress(shard, offset)
        marks = await for_each(mailboxes.lane_watermarks, range(mailboxes.shards))
        latest = ProgressMark(self._now_ms(), list(map(replay_from, marks)))
        await registry.swap_fact(PROGRESS_MARK_FACT, stored, encode(latest))
