"""The default `apply_dispatches`, built from the contract's other methods."""

import asyncio
from array import array
from collections import defaultdict
from collections.abc import Coroutine, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from qim_store._base import checks
from qim_store._base.constants import CHUNK_MAX_RECIPIENTS, LANE_COUNT
from qim_store._base.errors import CorruptEntry, Fenced, QimError, StoreClosed, Unavailable
from qim_store._formats import routing, users
from qim_store._formats.watermarks import LaneWatermark
from qim_store.contracts.mailbox_types import (
    AppendMailboxBatch,
    ApplyResult,
    Delivery,
    DispatchManifest,
    DispatchProgress,
    DispatchReceipt,
    Fence,
    WatermarkAdvance,
    lane_mask,
)

if TYPE_CHECKING:
    from qim_store.contracts.mailboxes import MailboxStore

_SLICE = 1_024  # dispatches begun before their lanes catch up; well inside the run-ahead window
_WRITES_OF_A_LANE = 3  # its entries, their progress and its watermark; a beginning is one write
_WHOLE_SHARD_ERRORS = (Fenced, CorruptEntry, StoreClosed)

_Work = Coroutine[Any, Any, None]


class Steps(Protocol):
    """The contract's steps, for a store that can take several in one write."""

    async def begin_all(
        self, fence: Fence, manifests: Sequence[DispatchManifest]
    ) -> list[DispatchReceipt]: ...
    async def append_all(self, chunks: Sequence[AppendMailboxBatch]) -> None: ...
    async def advance(self, advance: WatermarkAdvance) -> None: ...
    async def lane_watermarks(self, shard: int) -> list[LaneWatermark]: ...


class OneByOne:
    """The steps, made of a store's public methods."""

    def __init__(self, store: "MailboxStore") -> None:
        self._store = store

    async def begin_all(
        self, fence: Fence, manifests: Sequence[DispatchManifest]
    ) -> list[DispatchReceipt]:
        return [await self._store.begin_dispatch(fence, manifest) for manifest in manifests]

    async def append_all(self, chunks: Sequence[AppendMailboxBatch]) -> None:
        for chunk in chunks:
            await self._store.append_batch(chunk)

    async def advance(self, advance: WatermarkAdvance) -> None:
        await self._store.advance_watermark(advance)

    async def lane_watermarks(self, shard: int) -> list[LaneWatermark]:
        return await self._store.lane_watermarks(shard)


async def apply_stepwise(
    store: Steps,
    fence: Fence,
    deliveries: Sequence[Delivery],
    lanes: Sequence[int] | None,
    patience: float | None,
) -> ApplyResult:
    """`apply_dispatches` in steps: begin each dispatch, then finish the lanes side by side."""
    mask = lane_mask(lanes)
    if patience is not None:
        patience = checks.seconds("patience", patience)
    seqs: list[int] = []
    behind: dict[int, QimError] = {}
    for start in range(0, len(deliveries), _SLICE):
        part = deliveries[start : start + _SLICE]
        chunks: defaultdict[int, list[AppendMailboxBatch]] = defaultdict(list)
        began_s = monotonic()
        seqs += await _begin(store, fence, part, chunks)
        if patience is not None:  # a store that is slow for all lanes has none that stalls
            patience = max(patience, _WRITES_OF_A_LANE * (monotonic() - began_s))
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
    deliveries: Sequence[Delivery],
    chunks: defaultdict[int, list[AppendMailboxBatch]],
) -> list[int]:
    """Begin dispatches, and add their pending chunks to their lanes."""
    splits = [
        dict(routing.split_by_lane(delivery.tenant_id, users.normalize(delivery.recipients)))
        for delivery in deliveries
    ]
    receipts = await store.begin_all(fence, list(map(_manifest, deliveries, splits)))
    for delivery, by_lane, receipt in zip(deliveries, splits, receipts, strict=True):
        for progress in receipt.pending:
            recipients = array("Q", by_lane.get(progress.lane, b""))
            chunks[progress.lane] += _chunks(fence.shard, delivery, progress, recipients)
    return [receipt.mailbox_seq for receipt in receipts]


def _manifest(delivery: Delivery, by_lane: dict[int, bytes]) -> DispatchManifest:
    counts = {
        lane: -(-users.count(packed) // CHUNK_MAX_RECIPIENTS) for lane, packed in by_lane.items()
    }
    return DispatchManifest(delivery.dispatch_id, delivery.digest, delivery.log_offset, counts)


def _chunks(
    shard: int, delivery: Delivery, progress: DispatchProgress, recipients: "array[int]"
) -> list[AppendMailboxBatch]:
    # The stored chunk count decides the split, so every owner of the shard makes the same one.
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
    await store.append_all(chunks)
    await store.advance(advance)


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
            outcome = Unavailable(f"the lane made no headway for {patience:.2g} s")
        if outcome is None:
            continue
        if isinstance(outcome, _WHOLE_SHARD_ERRORS) or not isinstance(outcome, QimError):
            raise outcome
        behind |= dict.fromkeys(lanes, outcome)
    return behind
