"""What the SDK's tests share."""

import asyncio
import math
import socket
from contextlib import asynccontextmanager, suppress

from qim_servers import client
from qim_servers._wire.frames import FRAME_HEADER_LEN
from qim_store import Event, EventKind
from tests.stack.processes import token
from tests.stack.raw import eventually

RETURN_S = 60  # after many failures, a client pauses for up to half a minute
UNLIMITED = {"QIM_PER_USER_MSG_RATE": 100_000, "QIM_PER_USER_MSG_RATE_BURST": 100_000}


def connect(server, user, tenant=0, **options):
    return client.connect(server.url, token(user, tenant=tenant), **options)


async def until(chat, wanted):
    """The updates up to the first that `wanted`, a type or a predicate, accepts."""
    seen = []
    async with asyncio.timeout(RETURN_S):
        async for update in chat.updates():
            seen.append(update)
            if isinstance(update, wanted) if isinstance(wanted, type) else wanted(update):
                return seen
    raise AssertionError(f"the updates ended after {seen}")


def says(text):
    return lambda update: isinstance(update, Event) and texts([update]) == [text]


def enters(state):
    return lambda update: isinstance(update, client.StateChanged) and update.state == state


def texts(updates):
    events = [update for update in updates if isinstance(update, Event)]
    return [event.message.text for event in events if event.kind is EventKind.MESSAGE]


async def flushed(chat):
    async def is_flushed():
        return all(send.error for send in await chat.pending())

    await eventually(is_flushed, wait_s=RETURN_S)


async def everything(read, conversation):
    """All the pages of `chat.messages` or `chat.history`."""
    found, after = [], 0
    while after is not None:
        page = await read(conversation, after=after, limit=500)
        found += page.messages
        after = page.next
    return found


async def said(read, conversation):
    return [message.text for message in await everything(read, conversation)]


class Relay:
    """A stretch of network in front of a test's server, which can fail in either direction."""

    def __init__(self, server):
        self.server = server
        self.loses = None  # an opcode
        self.mend()
        self._writers, self._tasks = set(), set()

    def cut(self):
        self.accepts = False
        for writer in self._writers:
            writer.transport.abort()

    def mend(self, replies_left=math.inf):
        self._replies_left = replies_left
        self.accepts = self.carries_replies = True

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        ends = [writer]
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.server.port)
            ends.append(far_writer)
            if self.accepts:
                self._writers.update(ends)
                await asyncio.gather(
                    self._carry(reader, far_writer, False), self._carry(far_reader, writer, True)
                )
        for end in ends:
            end.transport.abort()
        self._writers.difference_update(ends)

    async def _carry(self, reader, writer, is_reply):
        with suppress(OSError, asyncio.IncompleteReadError):
            while True:
                header = await reader.readexactly(FRAME_HEADER_LEN)
                chunk = header + await reader.readexactly(int.from_bytes(header[12:16]))
                self._replies_left -= is_reply
                is_lost = int.from_bytes(header[4:6]) == self.loses
                if self._replies_left < 0:
                    self.cut()
                elif not is_lost and (self.carries_replies or not is_reply):
                    writer.write(chunk)
        writer.close()


@asynccontextmanager
async def relayed(server):
    relay = Relay(server)
    async with await asyncio.start_server(relay._serve, "127.0.0.1", 0) as listener:
        relay.url = f"qim://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        try:
            yield relay
        finally:
            relay.cut()
            listener.close()
            await asyncio.sleep(0.01)  # for a connection that was just accepted
            await asyncio.gather(*relay._tasks)


class Nowhere:
    """A port of our own, where nothing listens."""

    def __enter__(self):
        self._socket = socket.socket()
        self._socket.bind(("127.0.0.1", 0))
        self.url = f"qim://127.0.0.1:{self._socket.getsockname()[1]}"
        return self

    def __exit__(self, *_):
        self._socket.close()
