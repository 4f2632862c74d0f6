"""The two readers of a shard's dispatch log: one fills mailboxes, and the other users' lists."""

import asyncio
import logging
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from time import perf_counter

from msgspec import Struct, field

from qim_store._base.constants import LANE_COUNT
from qim_store._base.errors import Conflict, Overloaded
from qim_store._formats.records import DISPATCHES, EVENTS, GroupDispatch
from qim_store._rules import dispatching
from qim_store._rules.fencing import FanoutFence, stand_in
from qim_store._runtime.tasks import Backoff, Pulse
from qim_store._write.materializer import MailboxMaterializer, ShardTakeover, replay_from
from qim_store._write.meters import Meter, ShardsMeter, trace_dispatches
from qim_store._write.signals import must_yield
from qim_store._write.trimming import Trimmer
from qim_store.contracts import (
    ApplyResult,
    CommitLog,
    Entries,
    Lease,
    LogSlice,
    MailboxStore,
    SessionStore,
    Store,
)

logger = logging.getLogger("qim_store")

_BATCH = 1_024
LANE_PATIENCE_S = 0.25
_LONGEST_PATIENCE_S = 60.0  # of lanes that are behind already, and beyond any store's timeout


@asynccontextmanager
async def _in_turn(
    log: CommitLog, shard: int, offset: int, store: Store
) -> AsyncIterator[LogSlice]:
    """The shard's next batch, with all that has come by the time that the store will take it."""
    batch = await log.read_undelivered(shard, offset, _BATCH)
    async with store.shard_turn() as has_waited:
        yield await log.read_undelivered(shard, offset, _BATCH) if has_waited else batch


class ShardWorker(Struct):
    """Feeds the log to the materializer, in order.

    The log is the only queue: a worker holds one batch at a time, and pauses a shard by not reading
    on. Lanes that fail or stall together get a task of their own, which rereads the log from their
    watermark. The other lanes go on, as far ahead of them as the store allows.
    """

    _shard: int
    _materializer: MailboxMaterializer
    _mailboxes: MailboxStore
    _log: CommitLog
    _delivered: Callable[[Sequence[Entries]], None]
    _meter: ShardsMeter
    _trimmer: Trimmer
    _lagging: set[int] = set()
    _next_offset: int = 0  # a lagging lane rejoins the others once it has passed all below this
    _fence: FanoutFence = field(default_factory=FanoutFence)
    _unbegun_offset: int = 0  # no earlier owner of the shard has begun a dispatch from here on
    # The offsets that get a stand-in, in the latest batch. The store knows those of earlier ones.
    # A lagging lane may be the first to begin that batch, and must begin the same dispatches.
    _dropped: set[int] = set()

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Deliver until cancelled. Call it only once for each worker.

        It calls `on_ready` once it has tried every dispatch that was in the log when it started.
        """
        (readiness,) = await self._materializer.prepare_takeover(ShardTakeover([self._shard]))
        bounds = await self._log.bounds(self._shard)
        backlog_end = bounds.end if bounds.checkpoint < bounds.end else 0
        self._next_offset, self._unbegun_offset = readiness.replay_from, bounds.end
        try:
            async with asyncio.TaskGroup() as catch_ups:
                while self._next_offset < backlog_end:
                    await self._next_batch(catch_ups)
                on_ready()
                while True:
                    await self._next_batch(catch_ups)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        finally:
            self._meter.paused.discard(self._shard)

    async def _next_batch(self, catch_ups: asyncio.TaskGroup) -> None:
        async with _in_turn(self._log, self._shard, self._next_offset, self._mailboxes) as batch:
            await self._deliver(batch, catch_ups)

    async def _deliver(self, batch: LogSlice, catch_ups: asyncio.TaskGroup) -> None:
        meter, began = self._meter, perf_counter()
        dispatches = DISPATCHES.many(batch.records)
        self._dropped = {
            offset
            for offset, dispatch in zip(batch.offsets, dispatches, strict=True)
            if not self._fence.admits(dispatch) and offset >= self._unbegun_offset
        }
        self._put_stand_ins(batch.offsets, dispatches)
        lap = meter.step("decode", began)
        self._next_offset = batch.offsets[-1] + 1
        backoff = Backoff()
        while True:
            lanes = sorted(set(range(LANE_COUNT)) - self._lagging) if self._lagging else None
            try:
                result = await self._apply(batch.offsets, dispatches, lanes, LANE_PATIENCE_S)
                break
            except Overloaded:  # the shard is too far ahead of its slowest lane
                meter.pause(self._shard)
                await backoff.pause()
        meter.paused.discard(self._shard)
        lap = meter.step("store_call", lap)
        trace_dispatches("mailbox", dispatches)
        self._delivered(_entries_of(dispatches))
        meter.step("notify", lap)
        meter.batch(len(dispatches), began)
        if behind := sorted(result.behind):
            error = result.behind[behind[0]]
            logger.warning("lanes %s of shard %d fell behind: %s", behind, self._shard, error)
            self._lagging.update(behind)
            catch_ups.create_task(self._catch_up(behind, catch_ups, LANE_PATIENCE_S))
        if not self._lagging:
            self._trimmer.note_delivery(self._shard, self._next_offset)

    def _put_stand_ins(self, offsets: Sequence[int], dispatches: list[GroupDispatch]) -> None:
        for at, offset in enumerate(offsets if self._dropped else ()):
            if offset in self._dropped:
                dispatches[at] = stand_in(dispatches[at], offset)

    async def _apply(
        self,
        offsets: Sequence[int],
        dispatches: list[GroupDispatch],
        lanes: Sequence[int] | None,
        patience: float | None = None,
    ) -> ApplyResult:
        """A replay may meet dispatches that were dropped. It replaces those in `dispatches` too."""
        apply = partial(
            self._materializer._apply, self._shard, offsets, dispatches, lanes, patience
        )
        try:
            return await apply()
        except Conflict:  # the store has begun another dispatch at one of these offsets
            for at, other in enumerate(map(stand_in, dispatches, offsets)):
                if await self._mailboxes.dispatch_progress(self._shard, other.dispatch_id):
                    dispatches[at] = other
            return await apply()

    async def _catch_up(
        self, lanes: list[int], catch_ups: asyncio.TaskGroup, patience: float
    ) -> None:
        """Deliver to lagging lanes until they have caught up with the others.

        They stay together for as long as they fare alike. A task for each would multiply the work
        just when the whole store is in trouble.
        """
        backoff, offset = Backoff(), -1
        # This comes straight after each write. With a wait between, steady traffic stays ahead.
        while offset < self._next_offset:
            marks = await self._mailboxes.lane_watermarks(self._shard)
            if (offset := replay_from([marks[lane] for lane in lanes])) >= self._next_offset:
                break
            batch = await self._log.read(self._shard, offset, _BATCH)
            offsets = batch.offsets[: bisect_left(batch.offsets, self._next_offset)]
            dispatches = DISPATCHES.many(batch.records[: len(offsets)])
            self._put_stand_ins(offsets, dispatches)
            try:
                result = await self._apply(
                    offsets, dispatches, lanes, patience if len(lanes) > 1 else None
                )
                behind = sorted(result.behind)
            except Overloaded:
                behind = lanes
            if behind == lanes:
                patience = min(2 * patience, _LONGEST_PATIENCE_S)
                await backoff.pause()
                continue
            if behind:
                lanes = [lane for lane in lanes if lane not in behind]
                catch_ups.create_task(self._catch_up(behind, catch_ups, patience))
            self._delivered(_entries_of(dispatches))
            backoff.reset()
            offset = offsets[-1] + 1 if offsets else offset
        self._lagging.difference_update(lanes)


def _entries_of(dispatches: Sequence[GroupDispatch]) -> list[Entries]:
    return [Entries(own.tenant_id, own.recipients, own.payload) for own in dispatches]


class SessionProjection(Struct, frozen=True):
    """Updates users' conversation lists and read positions.

    It handles only the dispatches that fanout has marked `projected`: joins, the first message of a
    direct chat, and reads. So an ordinary message adds nothing to any member's list.
    """

    _sessions: SessionStore
    _log: CommitLog
    _progress: Pulse
    meter: Meter = field(default_factory=Meter)

    async def run(self, shard: int, _: Lease) -> None:
        offset, fence = await self._sessions.checkpoint(shard), FanoutFence()
        while True:
            async with _in_turn(self._log, shard, offset, self._sessions) as batch:
                began, dispatches = perf_counter(), DISPATCHES.many(batch.records)
                joins, reads = dispatching.list_changes(
                    (EVENTS.one(own.payload), own.recipients)
                    for own in dispatches
                    if own.projected and fence.admits(own)
                )
                offset = batch.offsets[-1] + 1
                await self._log.hand_over(self._sessions)
                await self._sessions.update(joins=joins, reads=reads, checkpoint=(shard, offset))
            self.meter.batch(len(dispatches), began)
            trace_dispatches("sessions", dispatches)
            self._progress.fire()
            if must_yield(batch):
                await asyncio.sleep(0)
