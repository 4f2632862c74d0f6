"""Processes that each hold one `Client`, and call its methods when the benchmark asks.

Requests go to a worker's stdin and replies come from its stdout, as pickles with a length before
them. A worker ends when its stdin does, so it does not outlast a benchmark that was killed.
"""

import asyncio
import pickle
import signal
import sqlite3
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

from qim_bench.bench.chat.clients import Client, client_for
from qim_bench.bench.job import Job
from qim_store._tools.reporting import CommandError, explain

P = ParamSpec("P")
T = TypeVar("T")
C = TypeVar("C", bound=Client)

_LENGTH_BYTES = 8
_STOP_LOOP = signal.SIGUSR1


class Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    async def call(
        self, method: Callable[Concatenate[C, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call a method of the worker's client. Only one call may be under way."""
        self.tell((method.__name__, args, kwargs))
        replies = self._process.stdout
        assert replies is not None
        try:
            length = int.from_bytes(await replies.readexactly(_LENGTH_BYTES))
            reply: T | CommandError = pickle.loads(await replies.readexactly(length))
        except asyncio.IncompleteReadError:
            raise CommandError(f"a worker ended with status {await self._process.wait()}") from None
        if isinstance(reply, CommandError):
            raise reply
        return reply

    def tell(self, message: object) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(_framed(message))

    def stop_loop(self) -> None:
        """End `send_and_sync` early. A signal does it, so that the loop has nothing to poll."""
        with suppress(ProcessLookupError):
            self._process.send_signal(_STOP_LOOP)

    async def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()


@asynccontextmanager
async def started(job: Job) -> AsyncIterator[Worker]:
    """A worker that has opened nothing yet. It is killed when the block ends."""
    command, pipe = (sys.executable, "-P", "-m", __name__), asyncio.subprocess.PIPE
    worker = Worker(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe))
    try:
        worker.tell(job)
        yield worker
    finally:
        await worker.kill()


def _framed(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(_LENGTH_BYTES) + data


def _next_request() -> Any:
    if not (length := int.from_bytes(sys.stdin.buffer.read(_LENGTH_BYTES))):
        sys.exit()
    return pickle.loads(sys.stdin.buffer.read(length))


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the benchmark gets it too, and kills this
    client = client_for(_next_request())
    signal.signal(_STOP_LOOP, lambda *_: client.stop_loop())
    while True:
        name, args, kwargs = _next_request()
        try:
            reply = getattr(client, name)(*args, **kwargs)
        except sqlite3.Error as error:
            reply = CommandError(str(error))
        except Exception as error:
            if (explanation := explain(error)) is None:
                raise
            reply = CommandError(explanation)
        # Not through `sys.stdout`: if that is unbuffered, a signal cuts its write short.
        with open(sys.stdout.fileno(), "wb", closefd=False) as replies:
            replies.write(_framed(reply))


if __name__ == "__main__":
    _serve()
