"""Runs each job for as long as this handle holds its lease, and restarts it after a failure."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from qim_store._model.errors import Fenced, QimError, ReadinessFailed, StoreClosed
from qim_store._pipeline.signals import Backoff
from qim_store.contracts import Lease, ShardRegistry

logger = logging.getLogger("qim_store")

LEASE_TTL_S = 15.0
RENEW_EVERY_S = 1.0

Job = Callable[[Lease], Awaitable[None]]


class Supervisor:
    """`on_stop` is called when a job stops for good, or its lease is lost."""

    def __init__(
        self,
        registry: ShardRegistry,
        owner: bytes,
        jobs: Mapping[str, Job],
        on_stop: Callable[[], None],
    ) -> None:
        self._registry = registry
        self._owner = owner
        self._jobs = jobs
        self._on_stop = on_stop
        self._held: dict[str, tuple[Lease, asyncio.Task[None]]] = {}
        self._renewing: asyncio.Task[None] | None = None
        self.stopped: dict[str, Exception] = {}  # jobs that must not go on, and why

    def runs(self, name: str) -> bool:
        return name in self._held

    async def start(self) -> None:
        await self._renew()
        self._renewing = asyncio.create_task(self._keep_renewing())

    async def stop(self) -> None:
        tasks = [task for _, task in self._held.values()]
        if self._renewing is not None:
            tasks.append(self._renewing)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        held, self._held = self._held, {}
        with suppress(QimError):  # the leases run out by themselves
            for lease, _ in held.values():
                await self._registry.release(lease)

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(RENEW_EVERY_S)
            try:
                await self._renew()
            except StoreClosed:
                return
            except QimError as error:
                logger.warning("leases were not renewed: %s", error)

    async def _renew(self) -> None:
        for name, job in self._jobs.items():
            lease = await self._registry.acquire(name, self._owner, LEASE_TTL_S)
            if name in self._held:
                held, task = self._held[name]
                if lease == held and (not task.done() or name in self.stopped):
                    continue
                task.cancel()
                await asyncio.wait([task])
                del self._held[name]
                self.stopped.pop(name, None)  # whether it can go on is the next owner's to find out
                self._on_stop()
            if lease is not None:
                task = asyncio.create_task(self._keep_running(job, lease), name=f"qim {name}")
                self._held[name] = lease, task

    async def _keep_running(self, job: Job, lease: Lease) -> None:
        backoff, last = Backoff(), ""
        while True:
            try:
                await job(lease)
            except (Fenced, StoreClosed):
                return  # the next renewal tells whether it is still ours
            except Exception as error:
                # A store or a task group may answer cancellation with an error of its own.
                if (task := asyncio.current_task()) is not None and task.cancelling():
                    return
                passing = isinstance(error, QimError) and error.retryable
                if not passing or isinstance(error, ReadinessFailed):
                    logger.error("%s has stopped: %s", lease.name, error, exc_info=error)
                    self.stopped[lease.name] = error
                    self._on_stop()
                    return
                if str(error) != last:
                    last = str(error)
                    backoff.reset()
                    logger.warning("%s will try again: %s", lease.name, error)
            await backoff.pause()
