"""The real threads, on which the engine waits for the disk."""

import asyncio
import errno
import queue
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from qim_store.lsm._disk import Done, Workers

_Job = tuple[Callable[[], Any], Done, asyncio.AbstractEventLoop]


class Threads(Workers):
    """Unlike ThreadPoolExecutor's, these still take work while `atexit` closes a store."""

    def __init__(self, name: str, count: int) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._name = f"qim-{name}"
        self._count = count
        self._started = 0
        self._stop = weakref.finalize(self, self._jobs.put, None)
        self._stop.atexit = False

    def submit(self, job: Callable[[], Any], done: Done) -> None:
        loop = asyncio.get_running_loop()
        if self._started < self._count:
            thread = threading.Thread(None, _serve, self._name, (self._jobs,), daemon=True)
            try:
                thread.start()
                self._started += 1
            except RuntimeError as error:
                if not self._started:
                    loop.call_soon(done, None, OSError(errno.EAGAIN, str(error)))
                    return
        self._jobs.put((job, done, loop))

    def stop(self) -> None:
        self._stop()


def _serve(jobs: "queue.SimpleQueue[_Job | None]") -> None:
    while _serve_one(jobs.get()):
        pass
    jobs.put(None)  # for the next thread


def _serve_one(item: _Job | None) -> bool:
    if item is None:
        return False
    job, done, loop = item
    try:
        result, error = job(), None
    except Exception as raised:
        result, error = None, raised
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(done, result, error)
    return True
