"""The write path and the engine's life cycle.

Invariants:
- A write is in the memtable at once, under the number of the open group. Readers see a group
  only once it is synced, unless they ask for the latest.
- One group is being synced at a time, so a crash keeps a prefix of the groups.
- A memtable holds exactly the groups of its own log, and is flushed only when all are synced.
- After a failed write or sync of the log, or a manifest in doubt, nothing more is written: a
  retried sync can report success for data that the kernel has dropped. Reads go on.
"""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from qim_store._model.constants import KIB, MIB
from qim_store._model.errors import (
    InvalidArgument,
    OutcomeUnknown,
    Overloaded,
    QimError,
    StoreClosed,
    StoreLocked,
    Unavailable,
)
from qim_store._native import lib
from qim_store.contracts import BackendOptions
from qim_store.lsm._catalog import Catalog, ManifestInDoubt
from qim_store.lsm._directory import Directory
from qim_store.lsm._disk import Workers
from qim_store.lsm._maintenance import Maintenance
from qim_store.lsm._reader import Reader
from qim_store.lsm._recovery import Found
from qim_store.lsm._settings import Settings
from qim_store.lsm._version import Memtable, Version, owned
from qim_store.lsm._wal import WalWriter

logger = logging.getLogger("qim_store")

_MAX_MEMTABLES = 3
_GATHER_TURNS_MAX = 8
_GATHER_ENOUGH_BYTES = 32 * KIB
_GROUP_MAX_BYTES = 16 * MIB
_SLOWDOWN_S = 0.001
_TICK_S = 1.0

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


class _Group:
    __slots__ = ("callbacks", "number", "ops", "size", "waiters")

    def __init__(self, number: int) -> None:
        self.number = number
        self.ops: list[bytes] = []
        self.size = 0
        self.callbacks: list[Callable[[], None]] = []
        self.waiters: list[asyncio.Future[None]] = []


class Engine:
    def __init__(
        self,
        directory: Directory,
        settings: Settings,
        options: BackendOptions,
        found: Found,
        wal_thread: Workers,
    ) -> None:
        self._settings = settings
        self._found: Found | None = found
        self._lock = found.lock
        self._loop = asyncio.get_running_loop()
        self._forks, self._pid = _forks, os.getpid()
        self._wal_thread = wal_thread
        flusher, merger = directory.disk.workers("flush", 1), directory.disk.workers("merge", 1)
        cataloguer, readers = directory.disk.workers("files", 1), directory.disk.workers("read", 4)
        self._threads = wal_thread, flusher, merger, cataloguer, readers

        cache = owned(lib.qim_cache_new(settings.cache_size), lib.qim_cache_free)
        version = Version(cache, [found.unflushed], found.trees)
        self.reader = Reader(directory, readers, version, self.check_open)
        self.catalog = Catalog(
            directory, settings, options, found.manifest, self.reader, cataloguer
        )
        self.catalog.on_change = self._room_may_have_come
        self.maintenance = Maintenance(
            self.catalog, flusher, merger, settings.max_open_files, self._fail
        )
        self.on_tick: list[Callable[[], Awaitable[None]]] = []

        self._memtable = Memtable()
        self._wal: WalWriter | None = None
        self.reader.durable_group = 1  # what the logs held; no client reads before `start`
        self._open = _Group(2)
        self._syncing: _Group | None = None
        self._gathering = False
        self._freeze_wanted = False
        self._filled_a_memtable = False
        self._room = asyncio.Event()
        self._failure: Exception | None = None
        self._ticking: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Move what the logs held into runs, and begin a new log.

        What was read may have come from the page cache alone, after a failed sync. Writing it
        out again is the only way to be sure that what readers now see is on the device.
        """
        found, self._found = self._found, None
        assert found is not None
        catalog, directory = self.catalog, self.catalog.directory
        # Orphans go first: they may be what fills the disk, and each failed open leaves more.
        await self._wal_thread.run(lambda: list(map(directory.discard, found.orphans)))
        self._memtable.wal = number = catalog.new_file_number()
        writer = partial(WalWriter, directory, catalog.manifest.salt, number)
        self._wal = await self._wal_thread.run(writer)
        catalog.set_memtables([self._memtable, found.unflushed])
        await self.maintenance.flush(found.unflushed, number)
        await self._wal_thread.run(lambda: list(map(directory.discard, found.logs)))

    def start_maintenance(self) -> None:
        self._ticking = asyncio.create_task(self._keep_ticking())
        self.maintenance.poke()

    def check_open(self) -> None:
        if self._forks != _forks:
            raise StoreLocked(
                f"{self.catalog.directory.path} is open in process {self._pid}, which this one "
                "was forked from. An lsm:// store serves one process: open it after forking."
            )
        if self._closing is not None:
            raise StoreClosed("this store was closed; open it again")

    async def admit(self) -> None:
        """Wait for room to write. Call it before reading what the write depends on."""
        if (
            self._memtable.size >= self._settings.memtable_size
            or self._open.size >= _GROUP_MAX_BYTES
        ):
            await self._wait_for_room()
        elif self.maintenance.crowded:
            await asyncio.sleep(_SLOWDOWN_S)
        self._check_writable()

    def write(
        self, ops: bytes, on_durable: Callable[[], None] | None = None, *, last: bool = False
    ) -> None:
        """Atomic, and durable after the next barrier. `on_durable` runs before that returns.

        `last` says that the caller's next step is that barrier, so the sync may start at once.
        """
        self._check_writable()
        group, memtable = self._open, self._memtable
        idle = not self._gathering and self._syncing is None
        early = last and idle and len(ops) >= _GATHER_ENOUGH_BYTES
        try:
            if not (memtable.accepts(ops) if early else memtable.apply(group.number, ops)):
                raise InvalidArgument("a key or a value is too large, or is not bytes")
        except MemoryError as error:
            self._fail(error)
            raise self._refusal() from error
        group.ops.append(ops)
        group.size += len(ops)
        if on_durable is not None:
            group.callbacks.append(on_durable)
        if early:
            try:
                self._commit()
                memtable.apply(group.number, ops)  # while the disk works
            except MemoryError as error:
                self._fail(error)
                raise self._doubt() from error
        elif idle:
            self._commit_soon()

    async def barrier(self) -> None:
        self.check_open()
        await self._barrier()

    async def flush(self) -> None:
        """Move every write so far into runs, and let the merges that follow finish."""
        await self.admit()
        while self._memtable.size or len(self.catalog.version.memtables) > 1:
            memtable = self._memtable
            if memtable.size:
                self._freeze_wanted = True
                self._commit_soon()
                await self._barrier()
            await self.maintenance.idle()
            self._check_writable()
            if (error := self.maintenance.error) is not None:
                raise Unavailable(f"the store could not be flushed: {error}") from error
            if memtable not in self.catalog.version.memtables:
                return

    async def tidy(self) -> None:
        """Give back all the space that is worth a merge."""
        for hook in self.on_tick:
            await hook()
        await self.flush()
        await self.catalog.drop_spare_wal()
        self.maintenance.poke(quiet=True)
        await self.maintenance.idle()

    async def close(self) -> None:
        if self._forks == _forks:
            self._closing = self._closing or asyncio.create_task(self._close())
            await asyncio.shield(self._closing)

    async def _barrier(self) -> None:
        if self._failure is not None:
            raise self._doubt()
        group = self._open if self._open.ops or self._freeze_wanted else self._syncing
        if group is not None:
            group.waiters.append(waiter := self._loop.create_future())
            await waiter

    def _commit_soon(self) -> None:
        if not self._gathering and self._syncing is None:
            self._gathering = True
            self._loop.call_soon(self._gather, -1, _GATHER_TURNS_MAX)

    def _gather(self, ops_seen: int, turns_left: int) -> None:
        """Wait until a turn of the loop adds nothing: a send's stages then share one sync.

        A large group goes at once, since its later stages take longer than a sync.
        """
        group = self._open
        if len(group.ops) != ops_seen and turns_left and group.size < _GATHER_ENOUGH_BYTES:
            self._loop.call_soon(self._gather, len(group.ops), turns_left - 1)
        else:
            self._gathering = False
            self._commit()

    def _commit(self) -> None:
        if self._failure is not None or self._wal is None:
            return
        group, self._open = self._open, _Group(self._open.number + 1)
        self._syncing = group
        frozen, next_wal, spare = None, 0, 0
        full = self._memtable.size >= self._settings.memtable_size
        memtables = self.catalog.version.memtables
        if (full or self._freeze_wanted) and len(memtables) < _MAX_MEMTABLES:
            frozen, self._memtable = self._memtable, Memtable()
            self._memtable.wal = next_wal = self.catalog.new_file_number()
            self.catalog.set_memtables([self._memtable, *memtables])
            if full and not self._freeze_wanted:
                spare, self.catalog.spare_wal = self.catalog.spare_wal, 0
                self._memtable.size = int(spare > 0)  # the old bytes must be flushed away too
            self._filled_a_memtable |= full
        self._freeze_wanted = False
        self._room_may_have_come()
        self._wal_thread.submit(
            partial(self._wal.commit, group.ops, next_wal, spare),
            partial(self._synced, group, frozen, next_wal),
        )

    def _synced(
        self,
        group: _Group,
        frozen: Memtable | None,
        next_wal: int,
        _: None,
        error: Exception | None,
    ) -> None:
        self._syncing = None
        if error is not None:
            self._fail(error)
        # After running out of memory, the memtable may hold only part of the group.
        if error is not None or isinstance(self._failure, MemoryError):
            self._answer(group, failed=True)
            return
        self.reader.durable_group = group.number
        for callback in group.callbacks:
            callback()
        self._answer(group, failed=False)
        if frozen is not None:
            frozen.next_wal = next_wal
            self.maintenance.poke()
        if self._open.size >= _GATHER_ENOUGH_BYTES:
            self._commit()
        elif self._open.ops or self._freeze_wanted:
            self._commit_soon()

    def _answer(self, group: _Group, *, failed: bool) -> None:
        for waiter in group.waiters:
            if waiter.done():
                continue
            if failed:
                waiter.set_exception(self._doubt())
            else:
                waiter.set_result(None)

    def _fail(self, error: Exception) -> None:
        if self._failure is None:
            logger.error("%s can't be written any more: %r", self.catalog.directory.path, error)
            self._failure = error
            self._answer(self._open, failed=True)
            self._room_may_have_come()

    def _doubt(self) -> OutcomeUnknown:
        doubt = OutcomeUnknown(str(self._refusal()))
        doubt.__cause__ = self._failure
        return doubt

    def _refusal(self) -> Unavailable:
        return Unavailable(
            f"writing to {self.catalog.directory.path} failed ({self._failure}). Nothing "
            "acknowledged is lost. Fix the cause, then close the store and open it again."
        )

    def _check_writable(self) -> None:
        if self._forks != _forks or self._closing is not None:
            self.check_open()
        if self._failure is not None:
            raise self._refusal() from self._failure

    def _room_may_have_come(self) -> None:
        self._room.set()
        self._room.clear()

    async def _wait_for_room(self) -> None:
        deadline = time.monotonic() + self._settings.write_timeout_ms / 1000
        while True:
            self._check_writable()
            full = self._memtable.size >= self._settings.memtable_size
            stuck = full and len(self.catalog.version.memtables) >= _MAX_MEMTABLES
            if not stuck and self._open.size < _GROUP_MAX_BYTES:
                return
            cause = self.maintenance.error
            if (stuck and cause is not None) or time.monotonic() >= deadline:
                why = "the disk is not keeping up" if cause is None else f"flushing fails: {cause}"
                raise Overloaded(f"{self.catalog.directory.path} has no room for writes; {why}")
            with suppress(TimeoutError):
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._room.wait()

    async def _keep_ticking(self) -> None:
        interval_s = self._settings.tidy_interval_ms / 1000
        tidied = time.monotonic()
        while self._failure is None:
            await asyncio.sleep(min(_TICK_S, interval_s))
            try:
                for hook in self.on_tick:
                    await hook()
            except QimError as error:
                logger.warning("expiry in %s must wait: %s", self.catalog.directory.path, error)
            self.maintenance.retry()
            if time.monotonic() - tidied >= interval_s:
                if not self._filled_a_memtable:
                    # A quiet store: its log, and what that has overwritten, would stay for ever.
                    if self._memtable.size:
                        self._freeze_wanted = True
                        self._commit_soon()
                    self.maintenance.poke(quiet=True)
                    with suppress(OSError):
                        await self.catalog.drop_spare_wal()
                tidied, self._filled_a_memtable = time.monotonic(), False

    async def _close(self) -> None:
        self._room_may_have_come()
        try:
            if self._ticking is not None:
                self._ticking.cancel()
                await asyncio.wait([self._ticking])
            with suppress(OutcomeUnknown):
                await self._barrier()
            await self.maintenance.stop()
            if self._ticking is not None and self._failure is None:
                await self._flush_for_close()
        finally:
            await self._release()

    async def _flush_for_close(self) -> None:
        """Leaving no log makes the next open quick, and any damage to the last writes visible."""
        try:
            for memtable in reversed(self.catalog.version.memtables):
                await self.maintenance.flush(memtable, memtable.next_wal)
        except (OSError, QimError, ManifestInDoubt) as error:
            logger.warning("%s keeps its log: %s", self.catalog.directory.path, error)

    async def _release(self) -> None:
        wal, self._wal = self._wal, None
        self._memtable = Memtable()
        try:
            await self.catalog.close()
            if wal is not None:
                with suppress(OSError):
                    await self._wal_thread.run(wal.close)
        finally:
            with suppress(OSError):
                await self._wal_thread.run(self._lock.close)
            for threads in self._threads:
                threads.stop()
