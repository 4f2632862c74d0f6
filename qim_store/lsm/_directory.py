"""The store's directory: its files' names, and its lock."""

import errno
import os
import posixpath
import re
import socket
from collections.abc import Sequence
from contextlib import closing, suppress

from qim_store import ConfigError, CorruptEntry, StoreLocked
from qim_store.lsm._disk import Disk, File, Lock, if_there_is_room

LOCK = "LOCK"
MANIFEST = "MANIFEST"
NEXT_MANIFEST = "MANIFEST.next"
SYNCED = "SYNCED"
# A dot file, so that a creation that was cut short leaves nothing in the way of the next.
FIRST_MANIFEST = ".qim-first-manifest"
_NUMBERED = re.compile(r"([0-9]{6,18})\.(run|wal)")
_TORN = re.compile(r"[0-9]{6,18}\.torn")
_TORN_LOGS_MAX = 4
_HOLDER = re.compile(rb"process [0-9]+ on \S*( \(shared\))? *")
_SHARED = " (shared)"  # in the lock file: its holder serves other handles
_NOT_OURS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EINVAL, errno.ENOTSUP)


def run_name(number: int) -> str:
    return f"{number:06}.run"


def wal_name(number: int) -> str:
    return f"{number:06}.wal"


def torn_name(log: str) -> str:
    return log.removesuffix(".wal") + ".torn"


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


class Held(StoreLocked):
    """For an open that would share the store: what the lock file says of its holder."""

    def __init__(self, path: str, announced: str) -> None:
        self.holder = announced.removesuffix(_SHARED) or "another process"
        self.is_alone = bool(announced) and not announced.endswith(_SHARED)
        super().__init__(
            f"{path} is open in {self.holder}, which needs it alone; close it first. Version 0.1.0 "
            "does that, and so do `qim migrate`, `qim restore` and a bare mailbox or message store."
        )


class Directory:
    """Its methods block."""

    def __init__(self, disk: Disk, path: str) -> None:
        self.disk = disk
        self.path = path

    def path_of(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def damaged(self, name: str, what: str) -> CorruptEntry:
        remedy = "restore from an intact backup"
        if name.endswith(".wal"):
            remedy += ", or give up the writes from there on with `qim accept-loss`"
        return CorruptEntry(f"{self.path_of(name)} {what}; {remedy}")

    def make(self) -> None:
        try:
            self.disk.make_dirs(self.path)
        except (FileExistsError, NotADirectoryError):
            raise ConfigError(f"{self.path} is not a directory, or lies inside a file") from None

    def holds_a_store(self) -> bool:
        """Whether the directory holds a store, or any part of one."""
        try:
            return MANIFEST in self.disk.list_dir(self.path) or bool(self.numbered_files())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def check_vacant(self, *own: str) -> None:
        """Refuse to start a store among files that are not `own`, since it might overwrite one."""
        others = [
            name
            for name in sorted(self.disk.list_dir(self.path))
            if not name.startswith(".") and name not in ("lost+found", *own)
        ]
        with suppress(OSError):
            if others == [LOCK] and _HOLDER.fullmatch(self.read(LOCK) or b""):
                return  # only our own lock file is there
        if others:
            raise ConfigError(
                f"{self.path} holds no store, but has other files, such as {others[0]!r}; "
                "choose a new or an empty directory"
            )

    def lock(self, *, to_share: bool = False) -> Lock:
        try:
            return self.disk.lock(self.path_of(LOCK))
        except BlockingIOError as taken:
            held = Held(self.path, taken.strerror or "")
        if to_share:
            raise held
        raise StoreLocked(
            f"{self.path} is open in {held.holder}, and this needs the store alone; close it first"
        )

    def announce(self, lock: Lock, *, is_shared: bool = False) -> None:
        """Name the holder in the lock file, once the directory is known to be a store's."""
        with if_there_is_room():
            lock.announce(this_process() + (_SHARED if is_shared else ""))

    def names_a_lone_holder(self) -> bool:
        """Whether the lock file is from a holder that needed the store alone."""
        return Held(self.path, (self.read(LOCK) or b"").decode(errors="replace").strip()).is_alone

    def numbered_files(self) -> dict[str, int]:
        """The runs and logs, with their numbers. Other files in the directory are never touched."""
        found = {}
        for name in self.disk.list_dir(self.path):
            if match := _NUMBERED.fullmatch(name):
                number = int(match[1])
                if name in (run_name(number), wal_name(number)):
                    found[name] = number
        return found

    def torn_logs(self) -> list[str]:
        """The logs that were set aside, oldest first."""
        names = filter(_TORN.fullmatch, self.disk.list_dir(self.path))
        return sorted(names, key=lambda name: (len(name), name))

    def set_aside(self, logs: Sequence[str]) -> None:
        """Keep torn logs under another name. If that fails, the next open removes them."""
        with suppress(OSError):
            for name in logs:
                self.disk.rename(self.path_of(name), self.path_of(torn_name(name)))
            self.discard(*self.torn_logs()[:-_TORN_LOGS_MAX])

    def create(self, name: str) -> File:
        return self.disk.create(self.path_of(name))

    def reuse(self, old: str, name: str) -> File:
        """Rename a file that nothing refers to, and open it with its old bytes still in it."""
        try:
            self.disk.rename(self.path_of(old), self.path_of(name))
        except FileNotFoundError:
            return self.create(name)
        return self.disk.open(self.path_of(name), writable=True)

    def exists(self, name: str) -> bool:
        return name in self.disk.list_dir(self.path)

    def open(self, name: str) -> File:
        try:
            return self.disk.open(self.path_of(name))
        except FileNotFoundError:
            raise self.damaged(name, "is missing") from None

    def read(self, name: str) -> bytes | None:
        try:
            file = self.disk.open(self.path_of(name))
        except FileNotFoundError:
            return None
        with closing(file):
            return file.read_all(0, file.size())

    def discard(self, *names: str) -> None:
        """Remove files that nothing refers to. If that fails, the next open removes them."""
        for name in names:
            with suppress(OSError):
                self.disk.remove(self.path_of(name))

    def sync(self) -> None:
        self.disk.sync_dir(self.path)

    def sync_ancestors(self) -> None:
        """Sync every parent directory, since this attempt or an earlier one may have made it."""
        path = self.path
        while (parent := posixpath.dirname(path)) != path:
            path = parent
            try:
                self.disk.sync_dir(path)
            except OSError as error:
                if error.errno not in _NOT_OURS:
                    raise
                return  # so neither it nor those above it were made for this store
