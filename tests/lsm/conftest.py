import threading

import pytest

from qim_store.lsm._os_disk import OsFile


class Stall:
    """Makes real calls of a method wait, as they would on a disk that has stopped answering."""

    def __init__(self, monkeypatch, owner, method, when):
        self.reached = False
        self._released = threading.Event()
        real = getattr(owner, method)

        def stalled(*arguments):
            if when(*arguments):
                self.reached = True
                self._released.wait(60)
            return real(*arguments)

        monkeypatch.setattr(owner, method, stalled)

    def release(self):
        self._released.set()


@pytest.fixture
def stall(monkeypatch):
    stalls = []

    def start(method, owner=OsFile, when=lambda *_: True):
        stalls.append(Stall(monkeypatch, owner, method, when))
        return stalls[-1]

    yield start
    for each in stalls:
        each.release()


@pytest.fixture
def cold_disk(monkeypatch):
    """Nothing is in the operating system's cache."""
    monkeypatch.setattr(OsFile, "read_cached", lambda *_: None)
