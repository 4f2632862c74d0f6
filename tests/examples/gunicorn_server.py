"""Gunicorn with four workers, on a copy of an example, and the faults that a test gives it."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

WORKERS = 4
HANG_AFTER_S = 120


async def until(condition):
    async with asyncio.timeout(HANG_AFTER_S):
        while not (found := condition()):
            await asyncio.sleep(0.01)
    return found


def has_ended(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


class Gunicorn:
    """The test holds the listening socket, as systemd would, so it outlasts a killed master."""

    def __init__(self, directory, arguments, variables):
        self._directory, self._arguments = directory, arguments
        path = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)])
        self._variables = os.environ | variables | {"PYTHONPATH": os.pathsep.join(path)}
        self._variables.pop("CHAT_STORE_URL", None)
        self.store = directory / "chat-data"  # each example's default
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._log = directory / "gunicorn.log"
        self._begun = (directory / "begun").open("a+b", buffering=0)
        self._unread = b""
        self._worker_of, self._workers = {}, set()
        self._masters = []
        self._retired = set()
        self.killed = set()

    def __enter__(self):
        self._start()
        return self

    def __exit__(self, failure, *_):
        for master in self._masters:
            if master.returncode is None:  # until it is waited for, its group's id can't be reused
                with suppress(ProcessLookupError):
                    os.killpg(master.pid, signal.SIGKILL)
                master.wait()
        self._listener.close()
        self._begun.close()
        if failure:
            print(self._log.read_text()[-20_000:])

    def worker_of(self, attempt):
        """None if the request reached no application."""
        self._read_notes()
        return self._worker_of.get(attempt)

    def workers(self):
        """Those that have begun a request, and have not been told to stop."""
        self._read_notes()
        return self._workers - self._retired

    def owner(self):
        """The process that last took the store's lock."""
        named = re.match(r"process (\d+) ", (self.store / "LOCK").read_text())
        return named and int(named[1])

    def processes(self):
        return self.workers() | {self._masters[-1].pid}

    def kill(self, pid):
        """Returns whether it was the master, which is then started again."""
        master = self._masters[-1].pid
        assert os.getpgid(pid) == master
        self.killed.add(pid)
        self._retired |= self.workers() if pid == master else {pid}
        os.kill(pid, signal.SIGKILL)
        if pid == master:
            self._start()
        return pid == master

    def reload(self):
        """Returns the old workers."""
        old = self.workers()
        self._retired |= old
        self._masters[-1].send_signal(signal.SIGHUP)
        return old

    async def stop(self):
        master = self._masters[-1]
        master.terminate()
        await until(lambda: master.poll() is not None)
        log = self._log.read_text()
        assert master.returncode == 0
        assert "Traceback" not in log
        assert set(map(int, re.findall(r"\[ERROR\] Worker \(pid:(\d+)", log))) <= self.killed

    def _start(self):
        descriptor = self._listener.fileno()
        options = f"--workers {WORKERS} --bind fd://{descriptor} --no-control-socket"
        options += f" --timeout {2 * HANG_AFTER_S} --graceful-timeout {2 * HANG_AFTER_S}"
        with self._log.open("a") as log:
            master = subprocess.Popen(
                [sys.executable, "-m", "gunicorn", *options.split(), *self._arguments],
                cwd=self._directory,
                env=self._variables,
                pass_fds=[descriptor],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._masters.append(master)

    def _read_notes(self):
        *lines, self._unread = (self._unread + self._begun.read()).split(b"\n")
        for attempt, pid in (map(int, line.split()) for line in lines):
            self._worker_of[attempt] = pid
            self._workers.add(pid)
