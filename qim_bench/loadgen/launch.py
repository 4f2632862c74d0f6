"""Runs a trial against given servers or a spawned one, and cleans up after it."""

import asyncio
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import uvloop

from qim_bench.loadgen import report
from qim_bench.loadgen.json_users import SENDS_AT_ONCE
from qim_bench.loadgen.plan import Load, Plan, Protocol
from qim_bench.loadgen.target import Target, spawn_stack
from qim_bench.loadgen.trial import Trial
from qim_servers._net.dialing import Endpoint
from qim_servers._open_files import raise_open_file_limit
from qim_servers._tokens import check_secret
from qim_store._tools.reporting import EXIT_ERROR, EXIT_INTERRUPTED, CommandError, explain

_SPARE_FILES = 256  # for the interpreter, and for a spawned server's store


def against(load: Load, urls: Sequence[str], tenant: int, secret: str | None) -> dict[str, Any]:
    check_secret(secret)
    if load.protocol is not Protocol.BINARY:
        urls = [re.sub("^http", "ws", url) for url in urls]
    target = Target([Endpoint.parse(url) for url in urls], tenant, secret)
    allow_open_files(_sockets(load))
    with terminating_as_interrupt():
        return _measure(load, target)


def spawned(
    load: Load, store: str | None, log: str | None, tenant: int, installed: Path | None = None
) -> dict[str, Any]:
    allow_open_files(_sockets(load))
    with terminating_as_interrupt(), spawn_stack(store, log, installed) as server:
        endpoint = Endpoint.parse(server.urls["url"])
        return _measure(load, Target([endpoint], tenant, server.secret, server.pid))


def _sockets(load: Load) -> int:
    return load.connections * (1 if load.protocol is Protocol.BINARY else 1 + SENDS_AT_ONCE)


def _measure(load: Load, target: Target) -> dict[str, Any]:
    async def perform() -> Trial:
        trial = Trial(plan, target)
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, trial.cut_short)
        with report.showing_progress(trial):
            await trial.perform()
        return trial

    plan = Plan(load)
    return report.as_dict(uvloop.run(perform()))


def allow_open_files(needed: int) -> None:
    """Raise the limit on open files, or fail. A server that is spawned later inherits it."""
    needed += _SPARE_FILES
    if (allowed := raise_open_file_limit()) < needed:
        raise CommandError(
            f"these connections need {needed:,} open files, and the limit is {allowed:,}; "
            "use fewer, or raise the hard limit (ulimit -Hn)"
        )


@contextmanager
def terminating_as_interrupt() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that cleanups run."""

    def interrupt(_number: int, frame: FrameType | None) -> None:
        handler = signal.getsignal(signal.SIGINT)  # asyncio's, while a loop runs
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)

    with ExitStack() as cleanup:
        for number in signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) == signal.SIG_DFL:  # leaves nohup's ignored SIGHUP alone
                cleanup.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


def run_script(main: Callable[[], int]) -> NoReturn:
    """Exit with the status of `main`. An expected error gives its message, and no traceback."""
    try:
        with terminating_as_interrupt():
            sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    except Exception as error:
        if (explanation := explain(error)) is None:
            raise
        print(explanation, file=sys.stderr)
        sys.exit(EXIT_ERROR)
