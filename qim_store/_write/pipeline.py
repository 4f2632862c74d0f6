"""Builds the stages of the write path for one handle, and starts and stops them.

`Pipeline.commit` queues a command for the committer. What that doesn't deliver inline is left to
background jobs, which may run in this handle or in any other that has the store open.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from time import monotonic

from msgspec.structs import replace

from qim_store._base.errors import CorruptEntry, OutcomeUnknown, QimError, StoreClosed, Unavailable
from qim_store._base.results import CORRUPT_ENTRY, JOB_STOPPED, WRITE_FAILED, HandleStats
from qim_store._rules.clock import Timekeeper
from qim_store._rules.commands import Command, Outcome, in_doubt
from qim_store._rules.retention import RetentionOptions
from qim_store._runtime.tasks import Pulse, for_each
from qim_store._storage.membership import Rosters
from qim_store._storage.old_cursors import MigrationHistory
from qim_store._storage.stores import Stores, registry_of
from qim_store._storage.timekeeping import IdSource, Timekeeping
from qim_store._write import jobs, lags
from qim_store._write.archiver import HistoryArchiver
from qim_store._write.batcher import Batcher, CallOrder
from qim_store._write.committer import CommitGuard, Committer
from qim_store._write.fanout import Fanout
from qim_store._write.file_collector import FileCollector
from qim_store._write.health import DeliveryHealth, reason_of
from qim_store._write.inline import InlineWriter
from qim_store._write.jobs import IDENTITY_BYTES
from qim_store._write.materializer import MailboxMaterializer, replay_from
from qim_store._write.meters import Meter, ShardsMeter
from qim_store._write.old_replies import OldReplies
from qim_store._write.personal import PersonalWriter
from qim_store._write.reach import Reach
from qim_store._write.set_aside import for_each_partition
from qim_store._write.shard_worker import SessionProjection, ShardWorker
from qim_store._write.signals import DeliveryListener, MailboxWatchers
from qim_store._write.supervisor import Job, Supervisor
from qim_store._write.trimming import Trimmer
from qim_store._write.unfinished import UnfinishedWork
from qim_store._write.uploads import Uploads
from qim_store.contracts import Entries, Lease, unbroken

HOUSEKEEPING_EVERY_S = 1.0
CATCH_UP_AT_OPEN_S = 5.0
FINISH_AT_CLOSE_S = 30.0
_DRAIN_TIMEOUT_S = 10.0
_OLD_REPLIES_S = 1.0  # at a time


class Pipeline:
    def __init__(
        self,
        stores: Stores,
        *,
        secret: bytes,
        time: Timekeeper,
        options: RetentionOptions,
        guard: CommitGuard | None = None,
        region: int = 0,
    ) -> None:
        self.identity = owner = os.urandom(IDENTITY_BYTES)
        self.stores = stores
        self._shards = range(stores.mailboxes.shards)
        self._progress = Pulse()
        self._ready: set[str] = set()
        self._closed = False
        self.has_workers = False
        self.handover_until_s = 0.0  # see `may_hand_over`
        self.time = Timekeeping(time, stores.registry)
        self.ids = IdSource(stores.registry, owner, self.time, region)
        self.trimmer = Trimmer(stores, time, options)
        self.rosters = Rosters(stores.messages)
        self.watchers = MailboxWatchers()
        self.listener: DeliveryListener | None = None
        fanning = Meter()
        self.fanouts = [
            Fanout(own, stores, self.rosters, fanning, self._progress, self._wake_everyone)
            for own in for_each_partition(jobs.FANOUT, stores.registry, stores.log)
        ]
        self.materializer = MailboxMaterializer(stores.mailboxes, stores.log, secret=secret)
        self.migration_history = MigrationHistory(stores.mailboxes.backend)
        self._committer = Committer(stores, self.ids, self.rosters, time, options, guard)
        self.wait_for_policy_change = self._committer.wait_for_policy_change
        self.commands = Batcher(self._committer.commit, in_doubt, self._committer)
        self.call_order = CallOrder()
        self.personal = PersonalWriter(stores, self.ids)
        self.files = FileCollector(stores, time, self.commit)
        self.unfinished = UnfinishedWork(stores, time, self.commit, self.files)
        self.uploads = Uploads(stores, time, options, self.files)
        self._committer.files_changed = self.files.collect_soon
        self._projection = SessionProjection(stores.sessions, stores.log, self._progress)
        self._delivery = ShardsMeter()
        self._meters = {
            "commit": self._committer.meter,
            "fanout": fanning,
            "mailbox": self._delivery,
            "sessions": self._projection.meter,
        }
        readers: list[Fanout | HistoryArchiver] = [*self.fanouts]
        if (tiers := stores.archiving) is not None:
            meter = self._meters["archiver"] = Meter()
            readers += (
                HistoryArchiver(own, tiers, stores.log, meter, time, options)
                for own in for_each_partition(jobs.ARCHIVER, tiers.hot_facts, stores.log)
            )
        self._set_aside = [reader.set_aside for reader in readers]
        runners = self._jobs(readers)
        self.job_names = list(runners)
        self._supervisor = Supervisor(
            stores.registry, owner, runners, self._wake_everyone, Reach(stores)
        )
        self.health = DeliveryHealth(
            stores, self._supervisor, [own.set_aside for own in self.fanouts], self._wake_everyone
        )

    def commit(self, command: Command, size: int = 0) -> Awaitable[Outcome]:
        """Commit one command, together with any others that are waiting. `size` is in bytes."""
        if command.conversation in self.call_order.last:
            return self._commit_in_turn(command, size)
        return self.commands.submit(command, size)

    async def _commit_in_turn(self, command: Command, size: int) -> Outcome:
        with self.call_order.join([command.conversation]) as place:
            await place.wait()
        return await self.commands.submit(command, size)

    def limit_fanout(self, batch_size: int) -> None:
        """Set how many events fanout takes at a time."""
        for fanout in self.fanouts:
            fanout.batch_size = batch_size

    def specialize(self, kinds: Collection[str]) -> None:
        """Run only these kinds of job. Call it before `start_workers`."""
        self._supervisor.specialize(kinds)

    async def start_workers(self) -> None:
        """Start the jobs, and wait a few seconds at most for their shards to replay their logs."""
        # Check before fanout starts, since its appends would hide that a log was rolled back.
        await for_each(self._check_log, self._shards)
        with suppress(Unavailable, CorruptEntry):  # housekeeping tries again
            await self._committer.recover()
        self._enable_delivery()
        await self._supervisor.start()
        with suppress(TimeoutError, Unavailable, OutcomeUnknown):
            async with asyncio.timeout(CATCH_UP_AT_OPEN_S):
                await self.stores.mailboxes.barrier()  # raises on a full disk, so we don't wait
                await self.replayed()
        with suppress(TimeoutError, QimError), unbroken():  # housekeeping does the rest
            async with asyncio.timeout(CATCH_UP_AT_OPEN_S):
                await OldReplies(self.stores, self.commit).list_for(_OLD_REPLIES_S)

    async def stop_workers(self) -> None:
        """From here on it only commits, until `start_workers` is called again."""
        self.has_workers, self._committer.inline, self.personal.inline = False, None, None
        await self._supervisor.stop()
        self._ready.clear()
        self._wake_everyone()

    async def replayed(self) -> None:
        """Wait until each shard that this handle delivers has replayed its log, or has stopped."""
        own = {jobs.mailbox(shard) for shard in self._shards if self._delivers(shard)}
        while any(map(self._supervisor.runs, own - self._ready - self._supervisor.stopped.keys())):
            await self._progress.after(self._progress.count, lags.POLL_S)

    def start_workers_soon(self) -> None:
        """Start the jobs in a forked child. Its parent has made the checks of `start_workers`."""
        self._enable_delivery()
        self._supervisor.start_soon()

    def _enable_delivery(self) -> None:
        """A handle without workers delivers nothing, not even inline."""
        self.has_workers = True
        if (store := self.stores.inline()) is not None:
            writer = InlineWriter(store, self.rosters, self.stores.mailboxes.shards)
            self._committer.inline = self.personal.inline = writer

    async def close(self) -> None:
        self._closed = True
        self._wake_everyone()
        await self.files.close()
        await self.unfinished.batcher.close(FINISH_AT_CLOSE_S)
        await self.commands.close(FINISH_AT_CLOSE_S)
        await self.personal.batcher.close(FINISH_AT_CLOSE_S)
        await self._supervisor.stop()
        with suppress(QimError):  # the next writer then skips the whole window of ids
            await self.ids.close()

    def stats(self) -> HandleStats:
        supervisor, engine = self._supervisor, Counter[str]()
        for backend in self.stores.backends():
            engine.update(backend.figures())
        damage = self._committer.damage_met + supervisor.damage_met + engine.pop(CORRUPT_ENTRY, 0)
        damage += sum(own.damage_met for own in self._set_aside)
        return HandleStats(
            stages={name: meter.read() for name, meter in self._meters.items()},
            invariants={
                CORRUPT_ENTRY: damage,
                JOB_STOPPED: len(supervisor.stopped),
                WRITE_FAILED: engine.pop(WRITE_FAILED, 0),
            },
            waiting_writes=self.commands.waiting + self.personal.batcher.waiting,
            jobs=tuple(supervisor.held()),
            stopped={name: reason_of(cause) for name, cause in supervisor.stopped.items()},
            paused_shards=tuple(sorted(self._delivery.paused)),
            pauses=dict(self._delivery.pauses),
            engine=dict(engine),
        )

    def may_hand_over(self) -> bool:
        """Whether delivery may be passing to another handle, so that callers should wait."""
        return not self.stores.mailboxes.backend.exclusive or monotonic() < self.handover_until_s

    async def gets_wakeups(self, shard: int) -> bool:
        """Whether this handle hears of the shard's new entries, so that a long poll can sleep."""
        followed = await self.stores.mailboxes.follow(shard, self.watchers.hear)
        return followed or self._delivers(shard)

    def _delivers(self, shard: int) -> bool:
        return self._supervisor.runs(jobs.mailbox(shard))

    async def settle(self) -> None:
        """Wait until reads reflect all that is committed, except in set-aside conversations."""
        while not await self._committer.recover():
            self._check_can_settle(())
        await lags.settle(self.stores, self._progress, self._check_can_settle)

    def _check_can_settle(self, stages: Sequence[str]) -> None:
        if self._closed:
            raise StoreClosed("the store was closed before it had settled")
        self.health.check_jobs(stages)
        if not (self.has_workers or self.may_hand_over()):
            raise Unavailable("nothing delivers while this store is open with workers=False")

    async def _check_log(self, shard: int) -> None:
        """Raise ReadinessFailed if the log doesn't hold the offset that the mailboxes reached."""
        # Another handle may be delivering and trimming. So read the log's start before the
        # watermarks and its end after them, or a healthy log could fail the check.
        first = (await self.stores.log.bounds(shard)).first
        marks = await self.stores.mailboxes.lane_watermarks(shard)
        furthest = max(replay_from([mark]) for mark in marks)
        bounds = await self.stores.log.bounds_reaching(shard, furthest)
        replace(bounds, first=first).check(shard, furthest)

    def _jobs(self, readers: Sequence[Fanout | HistoryArchiver]) -> dict[str, Job]:
        runners: dict[str, Job] = {own.set_aside.job: own.run for own in readers}
        runners[jobs.HOUSEKEEPING] = self._keep_house
        for shard in self._shards:
            runners[jobs.mailbox(shard)] = partial(self._deliver, shard)
            runners[jobs.sessions(shard)] = partial(self._projection.run, shard)
        return runners

    async def _deliver(self, shard: int, _: Lease) -> None:
        boxes, log = self.stores.mailboxes, self.stores.log
        worker = ShardWorker(
            shard, self.materializer, boxes, log, self._delivered, self._delivery, self.trimmer
        )
        async with AsyncExitStack() as stack:
            # On a shared store, long polls hear of inline writes through `follow`.
            if (inline := self.stores.inline()) and (self.listener or inline.backend.exclusive):
                await stack.enter_async_context(inline.reporting(shard, partial(self._hear, shard)))
                self.watchers.wake_all()  # inline writes went on while this job waited to restart
            await worker.run(partial(self._shard_is_ready, shard))

    async def trim(self) -> None:
        """Trim the logs and the dispatch progress now, without waiting for housekeeping."""
        await self.trimmer.trim_logs()
        await self.trimmer.forget_progress(self._drain)

    async def _raise_formats_of_parts(self) -> None:
        """A backend raises its format as it grants a lease, but jobs ask only the main one."""
        main = self.stores.registry
        for part in filter(None, map(registry_of, self.stores.backends())):
            is_behind = part.backend is not main.backend and await part.admits_older_versions()
            if not is_behind or await main.admits_older_versions():
                continue
            if lease := await part.acquire("format", self.identity, HOUSEKEEPING_EVERY_S):
                await part.release(lease)

    async def _keep_house(self, _: Lease) -> None:
        chores: list[Callable[[], Awaitable[object]]] = [
            self._committer.recover,
            self.trimmer.trim_logs,
            partial(self.trimmer.forget_progress, self._drain),
            *(backend.tidy for backend in self.stores.backends()),
            self.unfinished.finish,
            self.files.sweep_if_due,
            self._raise_formats_of_parts,
            partial(OldReplies(self.stores, self.commit).list_for, _OLD_REPLIES_S),
        ]
        while True:
            await asyncio.sleep(HOUSEKEEPING_EVERY_S)
            errors = []
            # Run every chore even if one fails, since a later one may free space in a full store.
            for chore in chores:
                try:
                    await chore()
                except QimError as error:
                    errors.append(error)
            if errors:
                raise errors[0]

    async def _drain(self) -> bool:
        """Try to deliver everything that is waiting in any stage. Returns whether that worked."""
        with suppress(TimeoutError, QimError):
            async with asyncio.timeout(_DRAIN_TIMEOUT_S):
                await self.settle()
            await self.health.check_nothing_set_aside()
            return True
        return False

    def _shard_is_ready(self, shard: int) -> None:
        self._ready.add(jobs.mailbox(shard))
        if self.listener is not None:
            self.listener.took_over(shard)
        self._progress.fire()

    def _hear(self, shard: int, entries: Sequence[Entries] | None) -> None:
        if entries is not None:
            self._delivered(entries)
        elif self.listener is not None:
            self.listener.took_over(shard)

    def _delivered(self, entries: Sequence[Entries]) -> None:
        self.watchers.wake(entries)
        if self.listener is not None:
            self.listener.delivered(entries)
        self._progress.fire()

    def _wake_everyone(self) -> None:
        self.watchers.wake_all()
        self._progress.fire()
