"""Turns each outbox event into one dispatch for each shard that it reaches.

A stale owner can only repeat dispatches, in outbox order and under the same ids. So consumers
need not filter by `fencing_epoch`: it says which owner wrote a record, and no more.
"""

import asyncio
from time import perf_counter

from qim_store._model import dispatching, users
from qim_store._model.constants import DEFAULT_FANOUT_BATCH_SIZE, MEMBERSHIP_BROADCAST_MAX, MIB
from qim_store._model.records import EVENTS, MEMBERSHIP, CommitEvent
from qim_store._pipeline.meters import Meter, trace
from qim_store._pipeline.rosters import Rosters
from qim_store._pipeline.signals import Pulse, may_hog
from qim_store.contracts import OUTBOX, CommitLog

_STEP_MAX_BYTES = MIB // 2  # of recipients, before other tasks get a turn
_BIG_GROUP_BYTES = MEMBERSHIP_BROADCAST_MAX * users.USER_BYTES


class Fanout:
    def __init__(self, log: CommitLog, rosters: Rosters, shards: int, moved: Pulse) -> None:
        self._log = log
        self._rosters = rosters
        self._shards = shards
        self._moved = moved
        self.batch_size = DEFAULT_FANOUT_BATCH_SIZE
        self.meter = Meter()

    async def run(self, fencing_epoch: int) -> None:
        offset = (await self._log.bounds(OUTBOX)).checkpoint
        while True:
            batch = await self._log.read(OUTBOX, offset, self.batch_size)
            step: list[tuple[CommitEvent, bytes, bytes]] = []
            size, last, began = 0, batch.offsets[-1], perf_counter()
            events = EVENTS.many(batch.records)
            for event, record, at in zip(events, batch.records, batch.offsets, strict=True):
                members: bytes | None = b""
                if event.kind is MEMBERSHIP:
                    self._rosters.learn(event)
                if event.audience_version:
                    members = self._rosters.cached(event.conversation, event.audience_version)
                if members is None:
                    members = await self._rosters.at(event.conversation, event.audience_version)
                if len(members) > _BIG_GROUP_BYTES:
                    # Let the sender's acknowledgement go first, in a sync of its own.
                    await self._log.barrier()
                recipients = dispatching.audience(event, members)
                step.append((event, record, recipients))
                size += len(recipients)
                if size >= _STEP_MAX_BYTES or at == last:
                    offset = at + 1
                    await self._dispatch(step, fencing_epoch, offset, began)
                    step, size, began = [], 0, perf_counter()
                    if at != last or may_hog(batch):
                        await asyncio.sleep(0)

    async def _dispatch(
        self,
        step: list[tuple[CommitEvent, bytes, bytes]],
        fencing_epoch: int,
        offset: int,
        began: float,
    ) -> None:
        dispatches = dispatching.dispatches(step, self._shards, fencing_epoch)
        lap = self.meter.step("expand", began)
        await self._log.append(dispatches)
        lap = self.meter.step("append", lap)
        # Only now: a position saved first would skip these events after a crash.
        await self._log.save_checkpoint(OUTBOX, offset)
        self.meter.step("checkpoint", lap)
        self.meter.batch(len(step), began)
        trace("fanout", (event for event, _, _ in step))
        self._moved.fire()
