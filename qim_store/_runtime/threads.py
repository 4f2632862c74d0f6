"""Real threads, which work under gevent and eventlet and while the interpreter exits.

`ThreadPoolExecutor` won't do: it refuses work as soon as the main thread has ended, which is before
other threads end and before `atexit` handlers run.
"""

import asyncio
import threading
from _queue import SimpleQueue  # monkey-patching replaces the one in `queue`
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from qim_store._base.errors import Unavailable
from qim_store._runtime import green

T = TypeVar("T")
Job = Callable[[], object]

real_lock: Callable[[], threading.Lock] = green.unpatched("allocate_lock")
real_thread_id: Callable[[], int] = green.unpatched("get_ident")
_start_real_thread = green.unpatched("start_new_thread")


class _Here(green.unpatched("_local")):  # type: ignore[misc]
    # The LoopThread that this thread works for. It is None on the application's own threads.
    owner: object = None


here = _Here()


def start_thread(target: Job, name: str) -> threading.Thread | None:
    """Start a daemon thread that inherits `here.owner`. Raises RuntimeError if it can't.

    It returns the thread, for joining. In a monkey-patched process it returns None, since
    `threading` then knows nothing of real threads.
    """
    main = partial(_run_thread, target, here.owner)
    if green.patched_by():
        _start_real_thread(main, ())
        return None
    thread = _Thread(target=main, name=name, daemon=True)
    thread.start()
    return thread


def refused_for_exit(error: RuntimeError) -> bool:
    """Whether no thread could be started because the interpreter is shutting down."""
    return "interpreter shutdown" in str(error)


def _run_thread(target: Job, owner: object) -> None:
    here.owner = owner
    try:
        target()
    finally:
        green.release_hub()


class _Thread(threading.Thread):
    def _delete(self) -> None:
        # If the application has patched since this thread began, `threading` looks up the wrong id.
        with suppress(KeyError):
            super()._delete()  # type: ignore[misc]


class Flag:
    """A `threading.Event` for one waiter, which is safe between real threads."""

    def __init__(self) -> None:
        self._is_set = False
        self._gate = real_lock()
        self._gate.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        with suppress(RuntimeError):  # it is open already
            self._gate.release()

    def clear(self) -> None:
        self._is_set = False
        self._gate.acquire(False)

    def wait(self, timeout_s: float) -> bool:
        if not self._is_set:
            self._gate.acquire(True, timeout_s)
        return self._is_set


class Pool(Executor):
    """Runs jobs in the order given, on up to `count` threads that start as jobs arrive."""

    def __init__(self, name: str, count: int) -> None:
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._name = name
        self._count = count
        self._started = 0

    def put(self, job: Job) -> None:
        """Queue a job, which must not raise. Raises RuntimeError if no thread can be started."""
        if self._started < self._count:
            try:
                start_thread(partial(_serve, self._jobs), self._name)
                self._started += 1
            except RuntimeError as error:
                if not self._started:
                    if not refused_for_exit(error):
                        raise
                    job()  # Python 3.12.0 to 3.12.2 start no thread once the main one has ended
                    return
        self._jobs.put(job)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self.put(partial(_complete, future, partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Let the threads end after the jobs that were given. It never waits for them."""
        self._jobs.put(None)

    def __del__(self) -> None:
        self.shutdown()


def _complete(future: Future[T], job: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)


def _serve(jobs: "SimpleQueue[Job | None]") -> None:
    while (job := jobs.get()) is not None:
        job()
        del job  # an idle thread must not keep its store alive
    jobs.put(None)  # for the next thread


def run_and_report(job: Job, done: Callable[[Any, Exception | None], None], loop: Any) -> None:
    """Run a job on this thread, and have an event loop call `done` with its result or error."""
    try:
        result, error = job(), None
    except Exception as raised:
        result, error = None, raised
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(done, result, error)


async def in_thread(job: Callable[[], T], undo: Callable[[T], object] = id) -> T:
    """Run one job that blocks. If the caller is cancelled, it waits, and `undo` gets the result."""
    pool = Pool("qim-files", 1)
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    def done(result: T, error: Exception | None) -> None:
        future.set_result(result) if error is None else future.set_exception(error)

    try:
        pool.put(partial(run_and_report, job, done, future.get_loop()))
    except RuntimeError as error:
        raise Unavailable(f"a thread could not be started: {error}") from error
    pool.shutdown()
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        with suppress(Exception):
            undo(await future)
        raise
