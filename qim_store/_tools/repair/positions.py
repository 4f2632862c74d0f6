"""Fits each shard's log and its two readers together again, so that delivery can go on.

A position never goes back. So a reader that is below the log's start skips to it, and a log that
ends below a reader is filled up to it with dispatches that reach nobody. If the log has lost a
dispatch that a lane has yet to finish, the lane goes on without its entries. The audit then finds
the mailboxes that lack them.
"""

import os
from array import array
from itertools import compress

from qim_store._base.errors import ReadinessFailed
from qim_store._formats.records import DISPATCHES, encode
from qim_store._rules.dispatching import for_nobody
from qim_store._rules.fencing import stand_in
from qim_store._runtime.tasks import for_each
from qim_store._storage.walking import AT_ONCE, STEP
from qim_store._tools.repair.job import Job
from qim_store._write.materializer import replay_from
from qim_store.contracts import AppendMailboxBatch, Delivery, WatermarkAdvance

FILLERS_MAX = 10_000_000  # for one shard
_FILLERS_IN_A_STEP = 4_096


async def fit_logs(job: Job) -> None:
    stores = job.stores

    async def pass_lost(shard: int) -> bool:
        unpassed = await stores.mailboxes.unpassed_dispatches(shard)
        if is_lost := not await _log_has(job, shard, unpassed):
            await job.rebase()
            await _pass_over(job, shard, unpassed)
        return is_lost

    async def misfit(shard: int) -> tuple[int, int, int] | None:
        bounds = await stores.log.bounds(shard)
        lanes = [replay_from([mark]) for mark in await stores.mailboxes.lane_watermarks(shard)]
        projected = await stores.sessions.checkpoint(shard)
        # An inline write moves the log's checkpoint, and the projection goes on from there.
        slowest = min(*lanes, max(projected, bounds.checkpoint))
        furthest = max(*lanes, projected)
        end = (await stores.log.bounds_reaching(shard, furthest)).end
        fits = bounds.first <= slowest and furthest <= end
        return None if fits else (shard, min(lanes), furthest)

    shards = range(stores.mailboxes.shards)
    mended = set(compress(shards, await for_each(pass_lost, shards, at_once=AT_ONCE)))
    found = await for_each(misfit, shards, at_once=AT_ONCE)
    for shard, slowest_lane, furthest in filter(None, found):
        await job.rebase()
        await _fill_log(job, shard, furthest)
        await _skip_to_start(job, shard, slowest_lane)
        mended.add(shard)
    job.report.shards = len(mended)


async def _log_has(job: Job, shard: int, dispatch_ids: dict[int, bytes]) -> bool:
    """Whether a replay would bring each of these again, at its offset."""
    if not dispatch_ids:
        return True
    log, lacking = job.stores.log, dict(dispatch_ids)
    start, last = min(lacking), max(lacking)
    bounds = await log.bounds_reaching(shard, last + 1)
    while bounds.first <= start <= last < bounds.end:
        batch = await log.read(shard, start, STEP)
        for offset, own in zip(batch.offsets, DISPATCHES.many(batch.records), strict=True):
            if lacking.get(offset) in (own.dispatch_id, stand_in(own, offset).dispatch_id):
                del lacking[offset]
        start = batch.offsets[-1] + 1
    return not lacking


async def _pass_over(job: Job, shard: int, unpassed: dict[int, bytes]) -> None:
    """Store each pending chunk with no recipients, and move every lane past the last offset."""
    mailboxes, payload = job.stores.mailboxes, for_nobody(shard, os.urandom(16)).payload
    fence = await mailboxes.claim_shard(shard)
    for name in unpassed.values():
        for own in await mailboxes.dispatch_progress(shard, name):
            for chunk_id in own.pending_chunks:
                chunk = shard, name, own.lane, chunk_id, own.mailbox_seq
                await mailboxes.append_batch(AppendMailboxBatch(*chunk, 0, array("Q"), payload))
    for lane, mark in enumerate(await mailboxes.lane_watermarks(shard)):
        advance = WatermarkAdvance(fence, [lane], mark.log_offset, max(unpassed))
        await mailboxes.advance_watermark(advance)


async def _fill_log(job: Job, shard: int, end: int) -> None:
    log, filler = job.stores.log, encode(for_nobody(shard, os.urandom(16)))
    if (await log.bounds(shard)).end < end:
        await log.append({shard: [filler]})  # one is enough for a log that skips what it has lost
    while (lacking := end - (await log.bounds(shard)).end) > 0:
        if lacking > FILLERS_MAX:
            raise ReadinessFailed(
                f"shard {shard}'s log is {lacking:,} offsets behind its mailboxes, which is too "
                "far to make up. Restore a later copy of the log. If the messages are in a store "
                "of their own, you can instead empty the main store, and repair with --wiped."
            )
        await log.append({shard: [filler] * min(lacking, _FILLERS_IN_A_STEP)})
        await log.barrier()
    await log.barrier()


async def _skip_to_start(job: Job, shard: int, slowest_lane: int) -> None:
    stores = job.stores
    first = (await stores.log.bounds(shard)).first
    if slowest_lane < first:
        own = for_nobody(shard, os.urandom(16))
        step = Delivery(own.dispatch_id, own.digest, first - 1, 0, array("Q"), own.payload)
        fence = await stores.mailboxes.claim_shard(shard)
        for error in (await stores.mailboxes.apply_dispatches(fence, [step])).behind.values():
            raise error
    await stores.sessions.update(checkpoint=(shard, first))
    await stores.sessions.barrier()
