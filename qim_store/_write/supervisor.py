"""Runs this handle's share of the jobs while it holds their leases, and restarts any that fail."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from time import monotonic

from msgspec import Struct

from qim_store._base.errors import CorruptEntry, Fenced, QimError, ReadinessFailed, StoreClosed
from qim_store._runtime.tasks import Backoff, for_each
from qim_store._write.jobs import IDENTITY_BYTES, KINDS, attendee, cut_off, kind_of, share_of
from qim_store._write.reach import Reach
from qim_store.contracts import Lease, ShardRegistry, unbroken

logger = logging.getLogger("qim_store")

LEASE_TTL_S = 5.0
RENEW_EVERY_S = 1.0
RETRY_STOPPED_S = 5.0
_RECOVERED_AFTER_S = 1.0
_WARN_EVERY_S = 5.0
_EAGER_SPEEDUP = 10  # renew this much more often while another handle holds part of our share

Job = Callable[[Lease], Awaitable[None]]


class Supervisor(Struct):
    _registry: ShardRegistry
    _owner: bytes
    _jobs: Mapping[str, Job]
    _on_stop: Callable[[], None]  # called when a job stops, or loses its lease
    _reach: Reach | None = None
    _kinds: Collection[str] = KINDS
    _held: dict[str, tuple[Lease, asyncio.Task[None]]] = {}
    _announced: bytes | None = None  # the name under which other handles see this one
    _quiet_until: float = 0.0
    _renewing: asyncio.Task[None] | None = None
    _stable: set[str] = set()  # jobs that have run for a while without failing
    stopped: dict[str, Exception] = {}  # jobs that can't go on, and why
    damage_met: int = 0

    def runs(self, name: str) -> bool:
        return name in self._held

    def is_stable(self, name: str) -> bool:
        """Whether the job runs here, and has run long enough to show that it is not stuck."""
        return name in self._stable

    def held(self) -> list[str]:
        return [name for name in self._jobs if name in self._held]

    def specialize(self, kinds: Collection[str]) -> None:
        """Run only jobs of these kinds. Call it while it is not running."""
        self._owner, self._kinds = attendee(self._owner[:IDENTITY_BYTES], kinds), kinds

    async def start(self) -> None:
        """Take every lease that is free.

        It asks other handles for its share only at the first renewal, so a short-lived handle
        disturbs no other.
        """
        await self._hold(self._own_jobs())
        self._renewing = asyncio.create_task(self._keep_renewing())

    def start_soon(self) -> None:
        async def run() -> None:
            with suppress(QimError):  # the first renewal tries again
                await self._hold(self._own_jobs())
            await self._keep_renewing()

        self._renewing = asyncio.create_task(run())

    async def stop(self) -> None:
        tasks = [task for _, task in self._held.values()]
        if self._renewing is not None:
            tasks.append(self._renewing)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        held, self._held, self.stopped = self._held, {}, {}
        if self._reach is not None:
            await self._reach.stop()
        with suppress(QimError):  # the leases run out by themselves
            await self._withdraw()
            await for_each(self._registry.release, [lease for lease, _ in held.values()])

    def _own_jobs(self) -> list[str]:
        return [name for name in self._jobs if kind_of(name) in self._kinds]

    async def _keep_renewing(self) -> None:
        eager = False
        while True:
            await asyncio.sleep(RENEW_EVERY_S / (_EAGER_SPEEDUP if eager else 1))
            try:
                eager = not all(map(self.runs, await self._renew()))
            except StoreClosed:
                return
            except QimError as error:
                eager = False
                self._warn("leases were not renewed", error)

    async def _renew(self) -> list[str]:
        """Returns the jobs that other handles are to leave to this one."""
        # With a store out of reach, it could renew its leases for ever and do nothing with them.
        lost = set() if self._reach is None else self._reach.kinds_cut_off(self._kinds)
        if (announced := cut_off(self._owner, lost)) != self._announced:
            await self._withdraw()
            self._announced = announced
        owners = await self._registry.attend(announced, LEASE_TTL_S)
        share = share_of(self._owner, owners, self._own_jobs())
        given_up = [await self._drop(name) for name in self._held.keys() - share]
        await for_each(self._registry.release, given_up)
        await self._hold(share)
        return [name for name in share if kind_of(name) not in lost]

    async def _withdraw(self) -> None:
        if self._announced is not None:
            await self._registry.attend(self._announced, 0)
            self._announced = None

    async def _hold(self, names: Sequence[str]) -> None:
        leases = await self._registry.acquire_many(names, self._owner, LEASE_TTL_S)
        for name, lease in zip(names, leases, strict=True):
            if name in self._held:
                held, task = self._held[name]
                if lease == held and not task.done():
                    continue
                await self._drop(name)
            if lease is not None:
                running = self._keep_running(self._jobs[name], lease)
                self._held[name] = lease, asyncio.create_task(running, name=f"qim {name}")

    async def _drop(self, name: str) -> Lease:
        lease, task = self._held[name]
        task.cancel()
        await asyncio.wait([task])
        del self._held[name]
        self.stopped.pop(name, None)  # the next owner will find out whether the job can go on
        self._on_stop()
        return lease

    async def _keep_running(self, job: Job, lease: Lease) -> None:
        backoff, last, name = Backoff(), "", lease.name
        while True:
            try:
                await self._run(job, lease)
            except (Fenced, StoreClosed):
                return  # the next renewal shows whether we still hold the lease
            except Exception as error:
                # A store or a task group may answer cancellation with an error of its own.
                if (task := asyncio.current_task()) is not None and task.cancelling():
                    return
                self.damage_met += isinstance(error, CorruptEntry)
                repeated, last = str(error) == last, str(error)
                if _stops(error, repeated=repeated):
                    if last not in map(str, self.stopped.values()):
                        logger.error("%s has stopped: %s", name, error, exc_info=error)
                    self.stopped[name] = error
                    self._on_stop()
                    await asyncio.sleep(RETRY_STOPPED_S)  # the cause may get fixed
                elif not repeated:
                    backoff.reset()
                    self._warn(f"{name} will try again", error)
            await backoff.pause()

    async def _run(self, job: Job, lease: Lease) -> None:
        """Run the job once. If it had stopped, it counts as recovered after running for a while."""

        def recovered() -> None:
            self.stopped.pop(lease.name, None)
            self._stable.add(lease.name)

        recovery = asyncio.get_running_loop().call_later(_RECOVERED_AFTER_S, recovered)
        try:
            with unbroken():
                await job(lease)
        finally:
            recovery.cancel()
            self._stable.discard(lease.name)

    def _warn(self, what: str, error: Exception) -> None:
        """Log one warning every few seconds at most, since an outage fails all jobs at once."""
        quiet = monotonic() < self._quiet_until
        logger.log(logging.DEBUG if quiet else logging.WARNING, "%s: %s", what, error)
        if not quiet:
            self._quiet_until = monotonic() + _WARN_EVERY_S


def _stops(error: Exception, *, repeated: bool) -> bool:
    """Whether the error means that the job can't go on, so that readers must be told."""
    # An earlier owner may have kept working, and let the log be trimmed past our position. A
    # restart from the stored position fixes that, so only a repeat means that data is lost.
    if isinstance(error, ReadinessFailed):
        return repeated
    return not (isinstance(error, QimError) and error.retryable)
