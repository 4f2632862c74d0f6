"""The engine's life cycle: starting, tidying when quiet, and closing."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from qim_store._model.errors import (
    OutcomeUnknown,
    QimError,
    StoreClosed,
    StoreLocked,
    Unavailable,
)
from qim_store._model.stats import WRITE_FAILED
from qim_store._native import lib
from qim_store.contracts import BackendOptions
from qim_store.lsm._catalog import Catalog, ManifestInDoubt
from qim_store.lsm._directory import Directory
from qim_store.lsm._disk import Workers
from qim_store.lsm._maintenance import Maintenance
from qim_store.lsm._reader import Reader
from qim_store.lsm._recovery import Found
from qim_store.lsm._settings import Settings
from qim_store.lsm._version import Tree, Version, owned
from qim_store.lsm._writer import Writer

logger = logging.getLogger("qim_store")

_TICK_S = 1.0
_POLL_S = 0.005

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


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
        self.maintenance = Maintenance(self.catalog, flusher, merger, settings.max_open_files)
        self.writer = writer = Writer(
            settings, self.reader, self.catalog, self.maintenance, wal_thread, self.check_open
        )
        self.admit, self.write = writer.admit, writer.write
        self.catalog.on_change = writer.room_may_have_come
        self.maintenance.on_fatal = writer.fail
        self.on_tick: list[Callable[[], Awaitable[None]]] = []

        self._purging = asyncio.Lock()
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
        await self.writer.start()
        catalog.set_memtables([self.writer.memtable, found.unflushed])
        await self.maintenance.flush(found.unflushed, self.writer.memtable.wal)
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

    def figures(self) -> dict[str, int]:
        version = self.catalog.version
        return self.maintenance.figures() | {
            "runs": len(version.runs),
            "run_bytes": sum(run.info.size for run in version.runs.values()),
            "memtable_bytes": sum(memtable.size for memtable in version.memtables),
            "write_stalls_total": self.writer.stalls,
            WRITE_FAILED: int(self.writer.failure is not None),
        }

    async def barrier(self) -> None:
        self.check_open()
        await self.writer.barrier()

    async def flush_written(self) -> None:
        """Move every write so far into runs. It waits for no merge: under load, those never end."""
        await self.admit()
        writer = self.writer
        written = [table for table in self.catalog.version.memtables if table.size]
        while any(table in self.catalog.version.memtables for table in written):
            if writer.memtable in written:  # again and again, while too many wait to be flushed
                writer.freeze()
                await writer.barrier()
            self._check_flushing()
            await asyncio.sleep(_POLL_S)

    async def flush(self) -> None:
        """For tests: `flush_written`, and then the merges that follow."""
        await self.flush_written()
        await self.maintenance.idle()
        self._check_flushing()

    async def purge(self) -> None:
        """Leave no log from before now, and no message that a newer row hides."""
        async with self._purging:
            self.catalog.keeps_spare_wal = False
            try:
                await self.catalog.drop_spare_wal()
                await self.flush_written()
                await self.maintenance.flushed()  # its log is removed after it leaves the version
                await self.maintenance.rewrite(Tree.MESSAGES)
            except (OSError, ManifestInDoubt) as error:
                raise Unavailable(f"the store could not be purged: {error}") from error
            finally:
                self.catalog.keeps_spare_wal = True

    async def tidy(self) -> None:
        """For tests: give back now all the space that a quiet store would in time."""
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

    def _check_flushing(self) -> None:
        self.writer.check_writable()
        if (error := self.maintenance.error) is not None:
            raise Unavailable(f"the store could not be flushed: {error}") from error

    async def _keep_ticking(self) -> None:
        interval_s = self._settings.tidy_interval_ms / 1000
        tidied = time.monotonic()
        while self.writer.failure is None:
            await asyncio.sleep(min(_TICK_S, interval_s))
            try:
                for hook in self.on_tick:
                    await hook()
            except QimError as error:
                logger.warning("expiry in %s must wait: %s", self.catalog.directory.path, error)
            self.maintenance.retry()
            if time.monotonic() - tidied >= interval_s:
                if not self.writer.filled_a_memtable:
                    # A quiet store: its log, and what that has overwritten, would stay for ever.
                    if self.writer.memtable.size:
                        self.writer.freeze()
                    self.maintenance.poke(quiet=True)
                    with suppress(OSError):
                        await self.catalog.drop_spare_wal()
                tidied, self.writer.filled_a_memtable = time.monotonic(), False

    async def _close(self) -> None:
        self.writer.room_may_have_come()
        try:
            if self._ticking is not None:
                self._ticking.cancel()
                await asyncio.wait([self._ticking])
            with suppress(OutcomeUnknown):
                await self.writer.barrier()
            await self.maintenance.stop()
            if self._ticking is not None and self.writer.failure is None:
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
        wal = self.writer.stop()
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
