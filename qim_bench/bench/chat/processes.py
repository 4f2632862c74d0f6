"""The chat workloads in which several processes have one store open."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import AsyncExitStack
from time import monotonic
from typing import TypeVar

from qim_bench.bench.chat.clients import Client, Done, StoreClient
from qim_bench.bench.chat.subject import Chat, Seen, User
from qim_bench.bench.chat.traffic import Ledger, Script
from qim_bench.bench.chat.workers import Worker, started
from qim_bench.bench.job import CheckFailed, Job, Outage, Sample
from qim_bench.bench.meter import Meter

T = TypeVar("T")

_PROCESSES = 4

# How full the owner's memtable is at each kill. The fullest comes first, while the survivors have
# never run the engine, and again last, when the store is largest.
_FILL_LEVELS = (0.98, 0, 0.25, 0.5, 0.75, 0.98)
_FILL_SENDS = 256  # at a time, which is under 1% of a default memtable


async def processes(job: Job, meter: Meter) -> list[Sample]:
    """Timed until the first process has taken all its steps, so that all four run throughout."""
    script, users = Script(job), job.scaled(2_000, 20)
    chats = script.pairs(users, count=users)
    warm_up = job.scaled(500, 5)
    each = warm_up + job.scaled(10_000, 10)
    ledger = Ledger(job, script.sends(chats, _PROCESSES * each))
    # A user is synced by only one process, which therefore has the user's last cursor.
    shares = [range(1 + number, 1 + users, _PROCESSES) for number in range(_PROCESSES)]
    async with AsyncExitStack() as cleanup:
        workers = [await cleanup.enter_async_context(started(job)) for _ in shares]
        for number, (worker, share) in enumerate(zip(workers, shares, strict=True)):
            sends = ledger.sends[number * each : (number + 1) * each]
            await worker.call(Client.prepare, [(send, script.rng.choice(share)) for send in sends])
        await workers[0].call(Client.open)  # this creates the store
        await _all(worker.call(Client.open) for worker in workers[1:])

        async def catch_up() -> dict[User, list[Seen]]:
            pairs = zip(workers, shares, strict=True)
            found = await _all(worker.call(Client.catch_up, share) for worker, share in pairs)
            return {user: messages for part in found for user, messages in part.items()}

        async def run(worker: Worker) -> list[Done]:
            done = await worker.call(Client.send_and_sync, range(warm_up, each), job.write_s)
            for other in workers:
                other.stop_loop()
            return done

        warm = await _all(
            w.call(Client.send_and_sync, range(warm_up), job.write_s) for w in workers
        )
        await _all(worker.call(Client.settle) for worker in workers)
        await catch_up()  # so that every timed sync has a cursor
        timed = await _all(map(run, workers))
        with meter.timing():
            await _all(worker.call(Client.settle) for worker in workers)
        synced = await catch_up()
        peaks_mib = await _all(worker.call(Client.peak_mib) for worker in workers)
        await _all(worker.call(Client.close) for worker in workers)

    for number in range(_PROCESSES):
        for first, done in ((0, warm[number]), (warm_up, timed[number])):
            for index, step in enumerate(done, number * each + first):
                ledger.seqs[index] = step.seq
    sample = _while_all_ran(timed, meter)
    sample.share_written, sample.peak_mib = max(map(len, timed)) / (each - warm_up), sum(peaks_mib)
    async with ledger.subject as subject:
        sample.entries_checked = await ledger.check()
        for user in job.users_to_check(range(1, 1 + users)):
            if synced.get(user, []) != await subject.mailbox(user):
                raise CheckFailed(f"the pages that user {user} synced are not the user's mailbox")
    return [sample]


def _while_all_ran(timed: Sequence[Sequence[Done]], meter: Meter) -> Sample:
    """The rate leaves out steps that ended after one process had stopped. Latencies don't."""
    first_s = min(done[0].started_s for done in timed)
    last_s = min(done[-1].ended_s for done in timed)
    steps = [step for done in timed for step in done]
    return meter.sample(
        sum(step.ended_s <= last_s for step in steps),
        [step.ended_s - step.started_s for step in steps],
        last_s - first_s + meter.seconds,
    )


async def takeover(job: Job, meter: Meter) -> list[Sample]:
    """Each kill is of a new process, which is the owner because it opened the store first."""
    script, ledger, outages = Script(job), Ledger(job, []), []
    chats = script.pairs(users=job.scaled(20_000, 20), count=job.scaled(20_000, 20))

    async def send_from(worker: Worker) -> float:
        (send,) = script.sends(chats, 1)
        done = await worker.call(Client.timed_send, send)
        ledger.record([send], [done.seq])
        return done.ended_s

    async with AsyncExitStack() as cleanup:
        guests = [await cleanup.enter_async_context(started(job)) for _ in range(_PROCESSES - 1)]
        for level in _FILL_LEVELS[: job.scaled(len(_FILL_LEVELS), 2)]:
            async with started(job) as owner:
                await owner.call(Client.open)
                await _all(guest.call(Client.open) for guest in guests)
                await _all(map(send_from, guests))
                unflushed = await _fill(owner, level * min(1, job.scale), script, chats, ledger)
                killed_s = monotonic()
                await owner.kill()  # this waits, so no later send can be answered by that process
            back_s = min(await _all(map(send_from, guests)))
            outages.append(Outage(unflushed / 2**20, (back_s - killed_s) * 1e3))
            await _all(guest.call(Client.close) for guest in guests)

    sample = meter.sample_of_calls([outage.ms / 1e3 for outage in outages])
    sample.outages = outages
    async with ledger.subject:
        sample.entries_checked = await ledger.check()
    return [sample]


async def _fill(
    owner: Worker, level: float, script: Script, chats: Sequence[Chat], ledger: Ledger
) -> int:
    """Send until the memtable is that full, or a flush comes first. Gives the unflushed bytes."""
    before, (held, full) = -1, await owner.call(StoreClient.memtables)
    while before < held < level * full:
        sends = script.sends(chats, _FILL_SENDS)
        ledger.record(sends, await owner.call(StoreClient.send_many, sends))
        before, (held, _) = held, await owner.call(StoreClient.memtables)
    return held


async def _all(calls: Iterable[Awaitable[T]]) -> list[T]:
    return await asyncio.gather(*calls)
