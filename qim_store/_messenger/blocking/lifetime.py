"""Closes a blocking handle's store when its owner doesn't, and restarts it in a forked child.

A store that is never closed by hand closes when its last handle is dropped, or at exit. Either way
it closes as late as possible, since the host's own clean-up may still use it.
"""

import atexit
import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from qim_store._base.errors import StoreClosed, StoreLocked
from qim_store._messenger.blocking.hubs import relay
from qim_store._messenger.blocking.loop_thread import Begin, Function, LoopThread, block
from qim_store._messenger.messenger import Messenger
from qim_store._runtime.forks import after_fork, leave_to_parent, notice_fork
from qim_store._runtime.threads import real_thread_id

logger = logging.getLogger("qim_store")

T = TypeVar("T")

# How long to wait for a dropped store to close. The garbage collector may be running on a thread,
# or under a lock, that closing needs, so an unlimited wait could deadlock.
_DROPPED_WAIT_S = 5.0


class _WhenFreed:
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def __del__(self) -> None:
        self._callback()


class Lifetime:
    """Shared by a handle and its tenant views. It has one loop thread for each process."""

    _closed = True  # for `__del__`, if `__init__` is interrupted

    def __init__(self) -> None:
        notice_fork()
        self._pid = os.getpid()
        self._first = LoopThread()
        self._threads = {self._pid: self._first}
        self._driver_exits = False
        self._closed = False

    def open(self, opening: Function[Messenger]) -> Messenger:
        if sys.is_finalizing():
            raise StoreClosed("no store can be opened while the interpreter is being torn down")
        _close_at_exit(self._first)
        return self._first.open(opening)

    def close_before_its_driver(self) -> None:
        """At exit, close the store before a driver's own `atexit` handler shuts the driver down."""
        self._driver_exits = True
        _close_before_drivers(self._first)

    def call(self, function: Function[T]) -> T:
        return (self._threads.get(os.getpid()) or self._thread_of_child()).call(function)

    def close(self) -> None:
        """In a forked child, this leaves the parent's store open."""
        if thread := self._threads.get(os.getpid()):
            thread.stop()
        self._closed = True

    def _thread_of_child(self) -> LoopThread:
        notice_fork()
        messenger = self._first.messenger
        if messenger is None or not messenger._survives_fork():
            raise StoreLocked(
                f"this store was opened by process {self._pid}, before a fork; "
                "open it after forking, in one process"
            )
        if self._closed or self._first.stopping:
            raise StoreClosed("this store was closed; open it again")
        thread = self._threads.setdefault(os.getpid(), LoopThread(messenger))
        _close_at_exit(thread)
        if self._driver_exits:
            _close_before_drivers(thread)
        return thread

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not (self._closed or is_finalizing()) and (thread := self._threads.get(os.getpid())):
            # In a garbage cycle, an attribute is freed only after every finalizer has run.
            wait = partial(block, timeout_s=_DROPPED_WAIT_S)
            self._closer = _WhenFreed(partial(_stop_and_log, thread, wait))


def _close_at_exit(thread: LoopThread) -> None:
    """Stop the thread after every `atexit` handler, whether registered before or after the open.

    `atexit` can't order a handler last. But it frees the handlers' arguments only when all have
    run, and threads still work at that moment. So the hook is an argument's finalizer. That works
    even if it is registered too late for its handler to be called.
    """
    _running[id(thread)] = thread
    if not _exit_hook:  # multiprocessing also frees it, when it starts a child
        hook = _WhenFreed(partial(_stop_all, _running))
        atexit.register(id, hook)
        _exit_hook[None] = hook


def _close_before_drivers(thread: LoopThread) -> None:
    """Register the handler only once in each process, so later handlers find the store open."""
    _with_drivers[id(thread)] = thread
    if os.getpid() not in _drivers_hooked:
        atexit.register(_stop_all, _with_drivers)
        _drivers_hooked.add(os.getpid())


def _stop_all(threads: WeakValueDictionary[int, LoopThread]) -> None:
    notice_fork()
    for reference in threads.valuerefs():  # a copy, as a daemon thread may be opening a store
        if (thread := reference()) is not None and not thread.ended:
            thread.exiting_thread = real_thread_id()
            _stop_and_log(thread, block)
    relay.flush()


def _stop_and_log(thread: LoopThread, wait: Callable[[Begin], None]) -> None:
    try:
        thread.stop(wait)
    except Exception as error:
        logger.warning("a store that was left open could not be closed cleanly: %s", error)


def _leave_threads_to_parent() -> None:
    for thread in _running.values():
        leave_to_parent(thread)
    _running.clear()
    _with_drivers.clear()


_running: WeakValueDictionary[int, LoopThread] = WeakValueDictionary()
_with_drivers: WeakValueDictionary[int, LoopThread] = WeakValueDictionary()
_exit_hook: WeakValueDictionary[None, _WhenFreed] = WeakValueDictionary()
_drivers_hooked: set[int] = set()
after_fork(_leave_threads_to_parent)
