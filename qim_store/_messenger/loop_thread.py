"""An event loop in a thread of its own, which any other thread may hand calls to."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from qim_store._messenger.messenger import Messenger
from qim_store._model.errors import StoreClosed, StoreLocked

T = TypeVar("T")

_LAST_CALLS_S = 1.0  # for calls under way to end by themselves, once the store has closed


class LoopThread:
    def __init__(self) -> None:
        self.survives_fork = False
        self._stopping = False
        self._fork_locks: dict[int, threading.Lock] = {}  # by process: a copied one may be held
        self._start()

    def _start(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._lock = threading.Lock()  # no call may slip in after the loop was told to stop
        self._thread = threading.Thread(target=self._run, name="qim-store", daemon=True)
        self._thread.start()
        self._pid = os.getpid()

    def _start_in_child(self) -> None:
        if not self.survives_fork:
            raise StoreLocked(
                f"this store was opened by process {self._pid}, before a fork; "
                "open it after forking, in one process"
            )
        with self._fork_locks.setdefault(os.getpid(), threading.Lock()):
            if self._stopping:
                raise StoreClosed("this store was closed; open it again")
            if os.getpid() != self._pid:
                self._start()

    def call(self, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if os.getpid() != self._pid:
            self._start_in_child()
        with self._lock:
            if self._stopping:
                raise StoreClosed("this store was closed; open it again")
            future = asyncio.run_coroutine_threadsafe(function(), self._loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise StoreClosed("the store was closed during this call") from None
        except BaseException:
            future.cancel()  # after Ctrl-C, don't leave a long poll running
            raise

    def stop(self, messenger: Messenger | None) -> None:
        if os.getpid() != self._pid:
            self._stopping = True
            return
        closed = None
        with self._lock:
            if not self._stopping:
                self._stopping = True
                closed = asyncio.run_coroutine_threadsafe(self._close(messenger), self._loop)
                closed.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        # The collector can call this on the loop's own thread, which must not wait for itself.
        if threading.current_thread() is not self._thread:
            self._thread.join()
            if closed is not None:
                closed.result()

    async def _close(self, messenger: Messenger | None) -> None:
        try:
            if messenger is not None:
                await messenger.close()
        finally:
            if calls := asyncio.all_tasks() - {asyncio.current_task()}:
                _, late = await asyncio.wait(calls, timeout=_LAST_CALLS_S)
                for task in late:
                    task.cancel()
                await asyncio.gather(*late, return_exceptions=True)

    def _run(self) -> None:
        try:
            self._loop.run_forever()
        finally:
            self._loop.close()
