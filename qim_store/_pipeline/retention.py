"""Lets go of log records and dispatch progress that nothing can need again."""

from collections.abc import Awaitable, Callable

from qim_store._model.constants import (
    DISPATCH_PROGRESS_RETENTION_MILLIS,
    DISPATCH_PROGRESS_RETENTION_MIN_MILLIS,
    ID_LIMIT,
)
from qim_store._model.records import Codec, Record, encode
from qim_store._pipeline.materializer import replay_from
from qim_store._pipeline.sharing import for_each
from qim_store._pipeline.stores import Stores
from qim_store.contracts import OUTBOX

_MARK = "progress-mark"


class ProgressMark(Record, frozen=True):
    """How far each shard had got at some time."""

    at_ms: int
    log_offsets: list[int]


_MARKS = Codec(ProgressMark)


class Retention:
    def __init__(
        self, stores: Stores, now_ms: Callable[[], int], mailbox_retention_ms: int | None
    ) -> None:
        self._stores = stores
        self._now_ms = now_ms
        # Short-lived mailboxes should not leave a week of progress behind them.
        window_ms = max(mailbox_retention_ms or ID_LIMIT, DISPATCH_PROGRESS_RETENTION_MIN_MILLIS)
        self._replay_window_ms = min(window_ms, DISPATCH_PROGRESS_RETENTION_MILLIS)

    async def trim_logs(self) -> None:
        """Below each stream's slowest consumer."""
        log = self._stores.log
        outbox = await log.bounds(OUTBOX)
        if outbox.first < outbox.checkpoint:
            await log.trim(OUTBOX, outbox.checkpoint)
        await for_each(self._trim_shard_log, range(self._stores.mailboxes.shards))

    async def _trim_shard_log(self, shard: int) -> None:
        stores = self._stores
        bounds = await stores.log.bounds(shard)
        if bounds.first < bounds.end:
            materialized = replay_from(await stores.mailboxes.lane_watermarks(shard))
            slowest = min(materialized, await stores.sessions.checkpoint(shard))
            if bounds.first < slowest:
                await stores.log.trim(shard, slowest)

    async def forget_progress(self, drain: Callable[[], Awaitable[bool]]) -> None:
        """Forget what was complete a replay window ago.

        A crash, however long ago, can have left a repeat waiting in any stage. `drain` pushes
        all those through while the progress that recognizes them is still there.
        """
        registry, mailboxes = self._stores.registry, self._stores.mailboxes
        stored = await registry.fact(_MARK)
        if stored is not None:
            mark = _MARKS.one(stored)
            if self._now_ms() - mark.at_ms < self._replay_window_ms or not await drain():
                return
            for shard, offset in enumerate(mark.log_offsets):
                await mailboxes.forget_progress(shard, offset)
        marks = await for_each(mailboxes.lane_watermarks, range(mailboxes.shards))
        offsets = list(map(replay_from, marks))
        await registry.swap_fact(_MARK, stored, encode(ProgressMark(self._now_ms(), offsets)))
