"""A proxy on the loopback interface that makes chosen CQL requests go wrong."""

import asyncio
import struct
from contextlib import suppress
from enum import Enum, auto
from urllib.parse import urlsplit, urlunsplit

_HEADER = struct.Struct(">BBhBI")
_ERROR, _PREPARE, _EXECUTE, _BATCH = 0x00, 0x09, 0x0A, 0x0D
_WRITE_TIMEOUT = struct.pack(">iH4sHiiH3s", 0x1100, 4, b"lost", 6, 0, 1, 3, b"CAS")
_LATE_S = 0.02


class Mishap(Enum):
    """The client is told of a timeout at once, unless it is left in SILENCE."""

    LOST_REQUEST = auto()
    LOST_REPLY = auto()
    LATE_REQUEST = auto()
    SILENCE = auto()


class Proxy:
    """`choose` gets the text of each prepared statement that is run, and may return a Mishap."""

    def __init__(self, url, choose=lambda text: None):
        self.choose = choose
        self.mishaps = 0
        self._target = urlsplit(url)
        self._texts = {}
        self._tasks = set()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        login, at, _ = self._target.netloc.rpartition("@")
        place = f"{login}{at}127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        self.url = urlunsplit(self._target._replace(netloc=place))
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, from_client, to_client):
        self._tasks.add(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection(
            self._target.hostname, self._target.port
        )
        open_requests = {}  # by the stream that the server sees: the client's, and what to do
        pumps = [
            asyncio.create_task(self._requests(from_client, to_client, to_server, open_requests)),
            asyncio.create_task(self._replies(from_server, to_client, open_requests)),
        ]
        with suppress(asyncio.CancelledError):
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        for pump in pumps:
            pump.cancel()
        for writer in to_client, to_server:
            writer.transport.abort()
        await asyncio.gather(*pumps, return_exceptions=True)

    async def _requests(self, reader, to_client, to_server, open_requests):
        own = 0
        while True:
            version, flags, stream, opcode, body = await _frame(reader)
            mishap, own = None, (own + 1) % 32_000
            if opcode in (_EXECUTE, _BATCH):
                text = next((text for id_, text in self._texts.items() if id_ in body[:32]), "")
                mishap = self.choose(text)
            self.mishaps += mishap is not None
            open_requests[own] = stream, mishap, body[4:] if opcode == _PREPARE else None
            request = _HEADER.pack(version, flags, own, opcode, len(body)) + body
            if mishap in (Mishap.LOST_REQUEST, Mishap.LATE_REQUEST):
                to_client.write(_timeout(stream))
            if mishap is Mishap.LATE_REQUEST:
                asyncio.get_running_loop().call_later(_LATE_S, to_server.write, request)
            elif mishap is not Mishap.LOST_REQUEST:
                to_server.write(request)

    async def _replies(self, reader, to_client, open_requests):
        while True:
            version, flags, own, opcode, body = await _frame(reader)
            stream, mishap, prepared = open_requests.pop(own, (own, None, None))
            if prepared is not None and opcode != _ERROR:
                self._texts[body[6:22]] = prepared.decode()
            if mishap is None:
                to_client.write(_HEADER.pack(version, flags, stream, opcode, len(body)) + body)
            elif mishap is Mishap.LOST_REPLY:
                to_client.write(_timeout(stream))


async def _frame(reader):
    *fields, size = _HEADER.unpack(await reader.readexactly(_HEADER.size))
    return *fields, await reader.readexactly(size)


def _timeout(stream):
    return _HEADER.pack(0x84, 0, stream, _ERROR, len(_WRITE_TIMEOUT)) + _WRITE_TIMEOUT


def once(mishap, word):
    """For the first write that has this word."""
    left = [mishap]
    return lambda text: left.pop() if left and " SET " in text and word in text else None


class Death:
    """After so many writes have got through, nothing does."""

    def __init__(self, writes):
        self.left = writes
        self.happened = False

    def __call__(self, text):
        if not text.startswith("SELECT"):
            self.happened = self.happened or not self.left
            self.left -= 1
        return Mishap.LOST_REQUEST if self.happened else None
