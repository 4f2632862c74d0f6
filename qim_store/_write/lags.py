"""Reports how far each stage is behind its log, and waits for the stages to catch up."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from qim_store._base.results import HandleStats, ShardStats, Stats
from qim_store._runtime.tasks import Backoff, Pulse, for_each
from qim_store._storage.stores import Stores
from qim_store._storage.tiers import watermark_of
from qim_store._write import jobs
from qim_store._write.materializer import replay_from
from qim_store.contracts import unbroken

_FIRST_POLL_S, POLL_S = 0.004, 0.05  # for stages that another process runs


async def with_lags(handle: HandleStats, stores: Stores) -> Stats:
    """Each position is read before the log's end, so a lag may be too high but never too low."""
    partitions = range(stores.log.outbox_partitions)
    archived = await for_each(partial(watermark_of, stores.message_facts()), partitions)
    outbox = await stores.log.outbox_bounds()
    shards = await for_each(partial(_shard, stores), range(stores.mailboxes.shards))
    lag = {
        "fanout": sum(max(0, own.end - own.checkpoint) for own in outbox),
        "mailbox": sum(shard.mailbox_lag for shard in shards),
        "sessions": sum(shard.sessions_lag for shard in shards),
    }
    for point, own in zip(archived, outbox, strict=True):
        if point is not None:
            waiting = max(0, own.end - max(point.offset, own.first))
            lag["archiver"] = lag.get("archiver", 0) + waiting
    return Stats(handle, lag, tuple(shards))


async def _shard(stores: Stores, shard: int) -> ShardStats:
    marks = await stores.mailboxes.lane_watermarks(shard)
    projected = await stores.sessions.checkpoint(shard)
    end = (await stores.log.bounds(shard)).end
    reached = [replay_from([mark]) for mark in marks]
    return ShardStats(
        shard,
        end,
        tuple(mark.log_offset for mark in marks),
        len(reached) - reached.count(max(reached)),
        max(0, end - min(reached)),
        max(0, end - projected),
    )


async def settle(stores: Stores, progress: Pulse, check: Callable[[Sequence[str]], None]) -> None:
    """Wait until every stage has handled all that is in the outbox, in whichever process it runs.

    It polls the stages' stored positions, and looks again at once whenever `progress` fires.
    `check` is given the names of the jobs that are awaited, and raises if they can't finish.
    """
    log, sessions = stores.log, stores.sessions

    async def until(done: Callable[[], Awaitable[bool]], names: Sequence[str]) -> None:
        polls = Backoff(_FIRST_POLL_S, POLL_S)
        while True:
            seen = progress.count
            if await done():
                return
            check(names)
            await log.barrier()  # also raises if a store can't write any more
            await sessions.barrier()
            if await done():
                return
            await progress.after(seen, polls.next_s())

    async def fanned_out() -> bool:
        pairs = zip(await log.outbox_bounds(), outbox, strict=True)
        return all(now.checkpoint >= then.end for now, then in pairs)

    async def look(shard: int) -> None:
        marks, end = await stores.mailboxes.lane_watermarks(shard), behind[shard]
        if replay_from(marks) >= end and await sessions.checkpoint(shard) >= end:
            del behind[shard]

    async def all_delivered() -> bool:
        """It waits for one shard at a time, so that its polls don't compete with the delivery."""
        for shard in list(behind):
            await look(shard)
            if shard in behind:
                return False
        return True

    if await _is_idle(stores):
        return
    with unbroken():  # after a rollback, the logs might never reach these ends again
        outbox = await log.outbox_bounds()
        await until(fanned_out, jobs.of_outbox(jobs.FANOUT, len(outbox)))
        bounds = await for_each(log.bounds, range(stores.mailboxes.shards))
        behind = {shard: own.end for shard, own in enumerate(bounds) if own.end}
        names = [name(shard) for shard in behind for name in (jobs.mailbox, jobs.sessions)]
        if len(behind) > 1:
            await for_each(look, list(behind))
        await until(all_delivered, names)


async def _is_idle(stores: Stores) -> bool:
    """One round trip shows that in the usual store on a server. False proves nothing."""
    backend = stores.sessions.backend
    if backend.exclusive or backend.shards > 1 or backend is not stores.log.backend:
        return False
    if (backlog := await stores.sessions.backlog(0)) is None:
        return False
    # A shard's log is emptied only once both of its readers have finished it.
    outbox, shard = backlog.outbox, backlog.shard
    return outbox.checkpoint >= outbox.end and shard.first == shard.end
