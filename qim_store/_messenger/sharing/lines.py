"""Connections on which a blocking guest's threads read, to save two hops to the store's thread.

A *line* carries one short read at a time. Whatever goes wrong, the caller drops the line and reads
again in the usual way, which deals with it. Writes don't use lines, since they must keep one order.
"""

import select
from collections import deque
from contextlib import suppress

from msgspec import Raw
from msgspec.structs import replace

from qim_store._messenger.sharing import channel
from qim_store._messenger.sharing.protocol import (
    JOIN,
    Answer,
    Call,
    Failure,
    FromOwner,
    Greeting,
    Terms,
    decoder,
    encode,
)

_LINES = 4  # more threads than this share the guest's link, which batches their calls
PATIENCE_MS = 1_000
_READ_BYTES = 32_768

_decode = decoder(FromOwner)


class Lines:
    """Lines to one owner. Any thread may use them, and may be interrupted at any point."""

    def __init__(self, directory: str, greeting: Greeting, terms: Terms) -> None:
        self._directory = directory
        self._greeting = encode(greeting)
        self._join = Call(0, JOIN, Raw(encode(replace(terms, stages=frozenset(), listens=False))))
        self._idle: deque[_Line | None] = deque([None] * _LINES)
        self._is_closed = False

    def call(self, call: Call) -> Answer | Failure | None:
        try:
            line, reply = self._idle.pop(), None
        except IndexError:
            return None
        try:
            if line is None:
                if (line := self._connect()) is None or line.next_frame() != self._greeting:
                    return None
                if not isinstance(line.call(self._join), Answer):
                    return None
            reply = line.call(call)
            return reply
        finally:
            if line is not None and reply is None:
                line.socket.close()
            self._idle.append(None if reply is None else line)
            if self._is_closed:
                self.close()

    def close(self) -> None:
        self._is_closed = True
        with suppress(IndexError):
            while True:
                if (line := self._idle.pop()) is not None:
                    line.socket.close()

    def _connect(self) -> "_Line | None":
        try:
            socket = channel.connect(self._directory)
        except OSError as error:
            if error.errno is None:  # a signal handler's, such as a TimeoutError
                raise
            return None
        return None if socket is None else _Line(socket)


class _Line:
    def __init__(self, socket: channel.Socket) -> None:
        self.socket = socket
        self._input = bytearray()
        self._frames: deque[bytes] = deque()
        self._poll = select.poll()
        self._poll.register(socket, select.POLLIN)

    def call(self, call: Call) -> Answer | Failure | None:
        with suppress(ConnectionError, BlockingIOError):
            data = channel.framed(encode(call))
            if self.socket.send(data, channel.NO_SIGNAL) == len(data) and (
                frame := self.next_frame()
            ):
                return reply if isinstance(reply := _decode(frame), Answer | Failure) else None
        return None

    def next_frame(self) -> bytes | None:
        with suppress(ConnectionError):
            while not self._frames and self._poll.poll(PATIENCE_MS):
                if not (data := self.socket.recv(_READ_BYTES)):
                    break
                self._input += data
                self._frames += channel.take_frames(self._input)
        return self._frames.popleft() if self._frames else None
