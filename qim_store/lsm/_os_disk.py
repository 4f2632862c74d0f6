"""The real disk, on POSIX."""

import asyncio
import errno
import fcntl
import os
import queue
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from qim_store.lsm._disk import Disk, File, T, Workers

_NO_WAIT: int | None = getattr(os, "RWF_NOWAIT", None)
_open_files: "weakref.WeakSet[OsFile]" = weakref.WeakSet()


def _sync(descriptor: int, flush: Callable[[int], None]) -> None:
    # On macOS, fsync stops at the drive's own cache.
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise
    flush(descriptor)


class OsFile(File):
    _descriptor = -1

    def __init__(self, path: str, flags: int) -> None:
        self._descriptor = os.open(path, flags, 0o600)
        _open_files.add(self)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, offset)

    def read_cached(self, offset: int, length: int) -> bytes | None:
        if _NO_WAIT is None:
            return None
        data = bytearray(length)
        try:
            whole = os.preadv(self._descriptor, (data,), offset, _NO_WAIT) == length
        except OSError:  # not cached, or not supported here; a plain read tells which
            return None
        return bytes(data) if whole else None

    def write(self, offset: int, data: memoryview) -> int:
        return os.pwrite(self._descriptor, data, offset)

    def sync(self) -> None:
        _sync(self._descriptor, getattr(os, "fdatasync", os.fsync))

    def close(self) -> None:
        self.drop()

    def drop(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def __del__(self) -> None:
        with suppress(OSError):
            self.drop()


class _Lock(OsFile):
    """flock, since an fcntl lock lets the same process in twice and dies with any descriptor."""

    def take(self, holder: str) -> None:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            name = self.read(0, 256).decode(errors="replace").strip()
            self.drop()
            raise BlockingIOError(errno.EAGAIN, name) from None
        with suppress(OSError):  # only a courtesy, which a full disk must not turn into a failure
            self.write_all(0, holder.encode().ljust(256))

    def close(self) -> None:
        # A child that is between fork and exec shares the lock, and would keep it a moment.
        if self._descriptor >= 0:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        self.drop()


def _drop_inherited_files() -> None:
    # Unlocking here would unlock the parent too, and keeping the lock would outlast the parent.
    for file in list(_open_files):
        with suppress(OSError):
            file.drop()


os.register_at_fork(after_in_child=_drop_inherited_files)

_Job = tuple[Callable[[], Any], asyncio.Future[Any]]


class _Threads(Workers):
    """Unlike ThreadPoolExecutor's, these still take work while `atexit` closes a store."""

    def __init__(self, name: str, count: int) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._unstarted = [
            threading.Thread(target=_serve, args=(self._jobs,), name=f"qim-{name}", daemon=True)
            for _ in range(count)
        ]
        self._stop = weakref.finalize(self, self._jobs.put, None)
        self._stop.atexit = False

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        if self._unstarted:
            self._unstarted.pop().start()
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((job, future))
        return future

    def stop(self) -> None:
        self._stop()


def _serve(jobs: "queue.SimpleQueue[_Job | None]") -> None:
    while _serve_one(jobs.get()):
        pass
    jobs.put(None)  # for the next thread


def _serve_one(item: _Job | None) -> bool:
    if item is None:
        return False
    job, future = item
    try:
        result, error = job(), None
    except Exception as raised:
        result, error = None, raised
    with suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(_answer, future, result, error)
    return True


def _answer(future: asyncio.Future[Any], result: object, error: Exception | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


class OsDisk(Disk):
    def workers(self, name: str, count: int) -> Workers:
        return _Threads(name, count)

    def resolve(self, path: str) -> str:
        return os.path.realpath(os.path.expanduser(path))

    def make_dirs(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

    def list_dir(self, path: str) -> list[str]:
        return os.listdir(path)

    def sync_dir(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _sync(descriptor, os.fsync)
        finally:
            os.close(descriptor)

    def lock(self, path: str, holder: str) -> File:
        lock = _Lock(path, os.O_RDWR | os.O_CREAT)
        lock.take(holder)
        return lock

    def create(self, path: str) -> File:
        return OsFile(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC)

    def open(self, path: str) -> File:
        return OsFile(path, os.O_RDONLY)

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)

    def remove(self, path: str) -> None:
        os.unlink(path)
