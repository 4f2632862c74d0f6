"""The one interface through which the engine touches files and threads.

A simulated disk stands in for it to cut power at any step. Methods raise OSError. All but
`File.read_cached` may block, so the engine calls them on a `Workers`.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
Done = Callable[[Any, Exception | None], None]


class File(ABC):
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """May be short. Empty only at the end of the file."""

    @abstractmethod
    def read_cached(self, offset: int, length: int) -> bytes | None:
        """All of the bytes if they can be had without waiting for the device, else None."""

    @abstractmethod
    def write(self, offset: int, data: memoryview) -> int:
        """May be short."""

    @abstractmethod
    def sync(self) -> None:
        """Make the content and size durable, though not the file's name."""

    @abstractmethod
    def close(self) -> None: ...

    def read_all(self, offset: int, length: int) -> bytes:
        """Short only at the end of the file."""
        data = self.read(offset, length)
        while len(data) < length and (more := self.read(offset + len(data), length - len(data))):
            data += more
        return data

    def write_all(self, offset: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            written = self.write(offset, rest)
            if not written:
                raise OSError("the device accepted no bytes")
            offset, rest = offset + written, rest[written:]


class Workers(ABC):
    @abstractmethod
    def submit(self, job: Callable[[], Any], done: Done) -> None:
        """`done` is called in a later turn of this event loop, with the result or the error."""

    @abstractmethod
    def stop(self) -> None: ...

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        """Cancelling the future does not stop the job."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.submit(job, partial(_answer, future))
        return future


def _answer(future: asyncio.Future[Any], result: object, error: Exception | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


class Disk(ABC):
    @abstractmethod
    def workers(self, name: str, count: int) -> Workers: ...

    @abstractmethod
    def resolve(self, path: str) -> str:
        """Absolute, so that a later change of directory doesn't matter."""

    @abstractmethod
    def make_dirs(self, path: str) -> None: ...

    @abstractmethod
    def list_dir(self, path: str) -> list[str]: ...

    @abstractmethod
    def sync_dir(self, path: str) -> None:
        """Make the directory's names durable."""

    @abstractmethod
    def lock(self, path: str, holder: str) -> File:
        """Held until closed. If it is taken, raises BlockingIOError with the holder as its text."""

    @abstractmethod
    def create(self, path: str) -> File:
        """Empty, for reading and writing."""

    @abstractmethod
    def open(self, path: str, *, writable: bool = False) -> File: ...

    @abstractmethod
    def rename(self, source: str, target: str) -> None: ...

    @abstractmethod
    def remove(self, path: str) -> None:
        """A file that is open can still be read."""
