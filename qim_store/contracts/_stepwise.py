"""The default `apply_dispatches`, built from the contract's other methods."""

import asyncio
from array import array
from collections import defaultdict
from collections.abc import Coroutine, Sequence
from typing import Any, Protocol

from qim_store._model import checks, routing, users
from qim_store._model.constants import CHUNK_MAX_RECIPIENTS, LANE_COUNT
from qim_store._model.errors import CorruptEntry, Fenced, QimError, StoreClosed, Unavailable
from qim_store._model.mailbox import (
    AppendMailboxBatch,
    ApplyResult,
    Delivery,
    DispatchManifest,
    DispatchProgress,
    DispatchReceipt,
    DurabilityReceipt,
    Fence,
    WatermarkAdvance,
    lane_mask,
)
from qim_store._model.watermarks import LaneWatermark

_SLICE = 1_024  # dispatches begun before their lanes catch up; well inside the run-ahead window
_WHOLE_SHARD_ERRORS = (Fenced, CorruptEntry, StoreClosed)

_Work = Coroutine[Any, Any, None]


class Steps(Protocol):
    async def begin_dispatch(self, fence: Fence, manifest: DispatchManifest) -> DispatchReceipt: ...
    async def append_batch(self, batch: AppendMailboxBatch) -> DurabilityReceipt: ...
    async def advance_watermark(self, advance: WatermarkAdvance) -> None: ...
    async def lane_watermarks(self, shard: int) -> list[LaneWatermark]: ...


async def apply_stepwise(
    store: Steps,
    fence: Fence,
    deliveries: Sequence[Delivery],
    lanes: Sequence[int] | None,
    patience: float | None,
) -> ApplyResult:
    mask = lane_mask(lanes)
    if patience is not None:
        patience = checks.seconds("patience", patience)
    seqs: list[int] = []
    behind: dict[int, QimError] = {}
    for start in range(0, len(deliveries), _SLICE):
        part = deliveries[start : start + _SLICE]
        chunks: defaultdict[int, list[AppendMailboxBatch]] = defaultdict(list)
        for delivery in part:
            seqs.append(await _begin(store, fence, delivery, chunks))
        target = part[-1].log_offset
        marks = await store.lane_watermarks(fence.shard)
        work: dict[tuple[int, ...], _Work] = {}
        chunkless: defaultdict[int | None, list[int]] = defaultdict(list)
        for lane in range(LANE_COUNT):
            at = marks[lane].log_offset
            if not mask >> lane & 1 or lane in behind or (at is not None and at >= target):
                continue
            if lane in chunks:
                advance = WatermarkAdvance(fence, [lane], at, target)
                work[lane,] = _finish(store, chunks[lane], advance)
            else:
                chunkless[at].append(lane)
        for at, idle in chunkless.items():
            work[tuple(idle)] = _finish(store, [], WatermarkAdvance(fence, idle, at, target))
        behind |= await _run_lanes(work, patience)
    return ApplyResult(seqs, behind)


async def _begin(
    store: Steps,
    fence: Fence,
    delivery: Delivery,
    chunks: defaultdict[int, list[AppendMailboxBatch]],
) -> int:
    """Begin one dispatch, and add its pending chunks to their lanes."""
    by_lane = dict(routing.split_by_lane(delivery.tenant_id, users.normalize(delivery.recipients)))
    counts = {
        lane: -(-users.count(packed) // CHUNK_MAX_RECIPIENTS) for lane, packed in by_lane.items()
    }
    manifest = DispatchManifest(delivery.dispatch_id, delivery.digest, delivery.log_offset, counts)
    receipt = await store.begin_dispatch(fence, manifest)
    for progress in receipt.pending:
        recipients = array("Q", by_lane.get(progress.lane, b""))
        chunks[progress.lane] += _chunks(fence.shard, delivery, progress, recipients)
    return receipt.mailbox_seq


def _chunks(
    shard: int, delivery: Delivery, progress: DispatchProgress, recipients: "array[int]"
) -> list[AppendMailboxBatch]:
    # The stored chunk count decides the split, so every owner of the shard cuts it alike.
    return [
        AppendMailboxBatch(
            shard,
            delivery.dispatch_id,
            progress.lane,
            chunk_id,
            progress.mailbox_seq,
            delivery.tenant_id,
            recipients[chunk_id :: progress.chunk_count],
            delivery.payload,
        )
        for chunk_id in progress.pending_chunks
    ]


async def _finish(
    store: Steps, chunks: Sequence[AppendMailboxBatch], advance: WatermarkAdvance
) -> None:
    for chunk in chunks:
        await store.append_batch(chunk)
    await store.advance_watermark(advance)


async def _run_lanes(
    work: dict[tuple[int, ...], _Work], patience: float | None
) -> dict[int, QimError]:
    tasks = {asyncio.create_task(job): lanes for lanes, job in work.items()}
    running = set(tasks)
    try:
        while running:
            done, running = await asyncio.wait(
                running, timeout=patience, return_when=asyncio.FIRST_COMPLETED
            )
            if not done:
                break
    finally:
        for task in running:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    behind: dict[int, QimError] = {}
    for lanes, outcome in zip(tasks.values(), outcomes, strict=True):
        if isinstance(outcome, asyncio.CancelledError):
            outcome = Unavailable(f"the lane made no headway for {patience} s")
        if outcome is None:
            continue
        if isinstance(outcome, _WHOLE_SHARD_ERRORS) or not isinstance(outcome, QimError):
            raise outcome
        behind |= dict.fromkeys(lanes, outcome)
    return behind
