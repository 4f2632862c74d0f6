"""Each client lives on a thread of its own, since making, polling and closing it all block."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress


class ClientThread(ABC):
    def __init__(self, name: str) -> None:
        self._thread = threading.Thread(target=self._main, name=f"qim kafka {name}", daemon=True)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._ended = asyncio.Event()
        self._work = threading.Event()
        self._stopping = False

    @abstractmethod
    def _run(self) -> None:
        """Until `_stopping`; then close the client."""

    def stop(self) -> None:
        self._stopping = True
        self._work.set()

    async def join(self) -> None:
        if self._loop is not None:
            await self._ended.wait()
            self._thread.join()  # it has nothing left to do but return

    def _wake(self) -> None:
        """The first call starts the thread."""
        if self._loop is None and not self._stopping:
            self._loop = asyncio.get_running_loop()
            self._thread.start()
        self._work.set()

    def _post(self, callback: Callable[..., object], *arguments: object) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop is closed, so nobody waits
                self._loop.call_soon_threadsafe(callback, *arguments)

    def _wanted(self) -> bool:
        """A handle that was never closed lets go of its clients when its loop ends."""
        return not (self._stopping or self._loop is None or self._loop.is_closed())

    def _main(self) -> None:
        try:
            self._run()
        finally:
            self._stopping = True
            self._post(self._ended.set)
