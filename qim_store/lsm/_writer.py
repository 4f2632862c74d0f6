"""The write path: admission, the live memtable, and group commit.

Invariants:
- A write is in the memtable at once, under the number of the open group. Readers see a group
  only once it is synced, unless they ask for the latest.
- One group is being synced at a time, so a crash keeps a prefix of the groups.
- A memtable holds exactly the groups of its own log, and is flushed only when all are synced.
- When the log finds no room, the groups that are not durable stay in the memtables, unseen, and
  new writes are refused until those are durable. A failed write is repeated. A failed sync never
  is, since it can then report success for data that the kernel has dropped: the engine flushes
  the memtables instead, and starts a new log.
- After any other failure of the log, or a manifest in doubt, nothing more is written.
- Reads always go on.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from qim_store import InvalidArgument, OutcomeUnknown, Overloaded, Unavailable
from qim_store.contracts.toolkit import KIB, MIB, wait_for_event
from qim_store.lsm._catalog import Catalog
from qim_store.lsm._disk import Workers, lacks_room
from qim_store.lsm._maintenance import Maintenance
from qim_store.lsm._version import Memtable
from qim_store.lsm._wal import WalWriter

logger = logging.getLogger("qim_store")

_MAX_MEMTABLES = 3
_GATHER_TURNS_MAX = 8
_GATHER_ENOUGH_BYTES = 32 * KIB
_GROUP_MAX_BYTES = 16 * MIB
_SLOWDOWN_S = 0.001


class Pending(NamedTuple):
    """One store's part of a write that several share."""

    ops: bytes
    on_written: Callable[[], None] | None = None
    on_durable: Callable[[], None] | None = None


class _Group:
    __slots__ = ("callbacks", "frozen", "next_wal", "number", "ops", "size", "waiters")

    def __init__(self, number: int) -> None:
        self.number = number
        self.ops: list[bytes] = []
        self.size = 0
        self.callbacks: list[Callable[[], None]] = []
        self.waiters: list[asyncio.Future[None]] = []
        self.frozen: Memtable | None = None  # the memtable that this group ends
        self.next_wal = 0


class Writer:
    def __init__(self, catalog: Catalog, maintenance: Maintenance, wal_thread: Workers) -> None:
        self.memtable = Memtable()
        self.failure: BaseException | None = None  # permanent
        self.no_room: Exception | None = None  # until there is room again
        self.filled_a_memtable = False
        self.stalls = 0
        self._settings = catalog.settings
        self._enough_bytes = min(_GATHER_ENOUGH_BYTES, catalog.settings.memtable_size // 16)
        self._reader = catalog.reader
        self._catalog = catalog
        self._maintenance = maintenance
        self._wal_thread = wal_thread
        self._loop = asyncio.get_running_loop()
        self._wal: WalWriter | None = None
        self._reader.durable_group = 1  # what the logs held; no client reads before the start
        self._open = _Group(2)
        self._syncing: _Group | None = None
        self._stuck: _Group | None = None  # the group that found no room
        self._is_in_new_log = False  # between `start_new_log` and `resume`
        self._gathering = False
        self._freeze_wanted = False
        self._diverged = False  # the memtable may lack part of a group, so no more is shown
        self._room = asyncio.Event()

    @property
    def is_healthy(self) -> bool:
        return self.failure is None and self.no_room is None

    def repeat_write(self) -> bool:
        """Try the group that found no room again. False if it takes a new log to go on."""
        if (
            self._stuck is None
            or self._wal is None
            or self._wal.has_failed_to_sync
            or self._is_in_new_log
        ):
            return False
        if self._syncing is None:
            self._submit(self._wal, self._stuck, spare=0)
        return True

    async def start_new_log(self) -> None:
        """Begin a log and a memtable after all others. Flush those, and then call `resume`."""
        if self._is_in_new_log:
            return
        catalog = self._catalog
        failed, self._wal = self._wal, None
        if failed is not None:
            with suppress(OSError):
                await self._wal_thread.run(failed.close)
        number = catalog.new_file_number()
        opening = partial(WalWriter, catalog.directory, catalog.manifest.salt, number)
        self._wal = await self._wal_thread.run(opening)
        self._is_in_new_log = True
        for memtable in catalog.version.memtables:
            memtable.next_wal = memtable.next_wal or number
        self.memtable = Memtable()
        self.memtable.wal = number
        catalog.set_memtables([self.memtable, *catalog.version.memtables])

    def resume(self) -> None:
        """All that was ever written is in runs now, so show it and take writes again."""
        self._is_in_new_log = self._freeze_wanted = False
        unseen, self._open = (self._stuck, self._open), _Group(self._open.number + 1)
        for group in filter(None, unseen):
            self._show(group)
        self._found_room()

    def refuse_writes(self, error: Exception) -> None:
        if self.no_room is None:
            path = self._catalog.directory.path
            logger.error("%s takes no writes until there is room: %s", path, error)
        self.no_room = error
        self.room_may_have_come()

    def _found_room(self) -> None:
        if self.no_room is not None:
            logger.warning("%s has room again, and takes writes", self._catalog.directory.path)
        self.no_room = self._stuck = None

    def stop(self) -> WalWriter | None:
        """Gives up the log, for the caller to close."""
        wal, self._wal = self._wal, None
        self.memtable = Memtable()
        return wal

    def freeze(self) -> None:
        """Have the next group end the live memtable, however little it holds."""
        if self.is_healthy:
            self._freeze_wanted = True
            self._commit_soon()

    async def admit(self) -> None:
        """Wait for room to write. Call it before reading what the write depends on."""
        if (
            self.memtable.size >= self._settings.memtable_size
            or self._open.size >= _GROUP_MAX_BYTES
        ):
            await self._wait_for_room()
        elif self._maintenance.crowded:
            await asyncio.sleep(_SLOWDOWN_S)
        self.check_writable()

    def write(
        self, ops: bytes, *on_durable: Callable[[], None], last: bool = False, lazy: bool = False
    ) -> None:
        """Atomic, and durable after the next barrier. `on_durable` are called before that returns.

        `last` says that the caller's next step is that barrier, so the sync may start at once.
        `lazy` says that another write or a barrier will follow, and leaves it to that to start one.
        """
        self.check_writable()
        group, memtable = self._open, self.memtable
        idle = not self._gathering and self._syncing is None
        room = self._settings.memtable_size - memtable.size
        early = last and idle and len(ops) < room
        try:
            if valid := memtable.accepts(ops) if early else memtable.apply(group.number, ops):
                group.ops.append(ops)
                group.size += len(ops)
                group.callbacks += on_durable
                if early:
                    self._commit()
                    memtable.apply(group.number, ops)  # while the disk works
                elif idle and not lazy:
                    self._commit_soon()
        except BaseException as error:  # no memory, or an interrupt: log and memtable may differ
            self._diverged = True
            self.fail(error)
            if isinstance(error, MemoryError):
                raise (self._doubt() if early else self._refusal()) from error
            raise
        if not valid:
            raise InvalidArgument("a key or a value is too large, or is not bytes")

    def write_all(self, parts: Sequence[Pending], *, last: bool = False) -> None:
        """`write`, for parts that change their stores' memory only if it succeeds."""
        on_durable = [part.on_durable for part in parts if part.on_durable is not None]
        self.write(b"".join([part.ops for part in parts]), *on_durable, last=last)
        for part in parts:
            if part.on_written is not None:
                part.on_written()

    async def barrier(self) -> None:
        if self.failure is not None or self._stuck is not None:
            raise self._doubt()
        if self.no_room is not None:  # so that nobody waits for stages that can't write
            raise self._refusal() from self.no_room
        group = self._open if self._open.ops or self._freeze_wanted else self._syncing
        if group is not None:
            self._commit_soon()  # in case the group has only lazy writes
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
        if len(group.ops) != ops_seen and turns_left and group.size < self._enough_bytes:
            self._loop.call_soon(self._gather, len(group.ops), turns_left - 1)
        else:
            self._gathering = False
            self._commit()

    def _commit(self) -> None:
        if self.failure is not None or self.no_room is not None or self._wal is None:
            return
        group, self._open = self._open, _Group(self._open.number + 1)
        spare = 0
        full = self.memtable.size >= self._settings.memtable_size
        memtables = self._catalog.version.memtables
        if (full or self._freeze_wanted) and len(memtables) < _MAX_MEMTABLES:
            group.frozen, self.memtable = self.memtable, Memtable()
            self.memtable.wal = group.next_wal = self._catalog.new_file_number()
            self._catalog.set_memtables([self.memtable, *memtables])
            if full and not self._freeze_wanted:
                spare, self.memtable.wal_reuses = self._catalog.take_spare_wal()
                self.memtable.size = int(spare > 0)  # the old bytes must be flushed away too
            self.filled_a_memtable |= full
        self._freeze_wanted = False
        self.room_may_have_come()
        self._submit(self._wal, group, spare)

    def _submit(self, wal: WalWriter, group: _Group, spare: int) -> None:
        self._syncing = group
        committing = partial(wal.commit, group.ops, group.next_wal, spare)
        self._wal_thread.submit(committing, partial(self._synced, group))

    def _synced(self, group: _Group, _: None, error: Exception | None) -> None:
        self._syncing = None
        if error is not None and lacks_room(error):
            self._stuck = group
            self.refuse_writes(error)
            self._answer(self._open, failed=True)
        elif error is not None:
            self.fail(error)
        if error is not None or self._diverged:
            self._answer(group, failed=True)
            return
        if group is self._stuck:
            self._found_room()
        self._show(group)
        self._answer(group, failed=False)
        if group.frozen is not None:
            group.frozen.next_wal = group.next_wal
            self._maintenance.poke()
        if self._open.size >= self._enough_bytes:
            self._commit()
        elif self._open.ops or self._freeze_wanted:
            self._commit_soon()

    def _show(self, group: _Group) -> None:
        self._reader.durable_group = group.number
        for callback in group.callbacks:
            callback()

    def _answer(self, group: _Group, *, failed: bool) -> None:
        for waiter in group.waiters:
            if waiter.done():
                continue
            if failed:
                waiter.set_exception(self._doubt())
            else:
                waiter.set_result(None)

    def fail(self, error: BaseException) -> None:
        if self.failure is None:
            logger.error("%s can't be written any more: %r", self._catalog.directory.path, error)
            self.failure = error
            self._answer(self._open, failed=True)
            self.room_may_have_come()

    def _doubt(self) -> OutcomeUnknown:
        doubt = OutcomeUnknown(str(self._refusal()))
        doubt.__cause__ = self.failure or self.no_room
        return doubt

    def _refusal(self) -> Unavailable:
        path = self._catalog.directory.path
        if self.failure is None:
            return Unavailable(
                f"{path} has no room for writes ({self.no_room}). Nothing acknowledged is lost. "
                "Free some space, and writes will resume by themselves."
            )
        return Unavailable(
            f"writing to {path} failed ({self.failure}). Nothing "
            "acknowledged is lost. Fix the cause, then close the store and open it again "
            f"in process {os.getpid()}, which owns it."
        )

    def check_writable(self) -> None:
        self._reader.check_open()
        if self.failure is not None or self.no_room is not None:
            raise self._refusal() from self.failure or self.no_room

    def room_may_have_come(self) -> None:
        self._room.set()
        self._room.clear()

    async def _wait_for_room(self) -> None:
        deadline = time.monotonic() + self._settings.write_timeout_ms / 1000
        while True:
            self.check_writable()
            full = self.memtable.size >= self._settings.memtable_size
            stuck = full and len(self._catalog.version.memtables) >= _MAX_MEMTABLES
            if not stuck and self._open.size < _GROUP_MAX_BYTES:
                return
            self.stalls += stuck
            cause = self._maintenance.error
            if (stuck and cause is not None) or time.monotonic() >= deadline:
                why = "the disk is not keeping up" if cause is None else f"flushing fails: {cause}"
                raise Overloaded(f"{self._catalog.directory.path} has no room for writes; {why}")
            await wait_for_event(self._room, deadline - time.monotonic())
