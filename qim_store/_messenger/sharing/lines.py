"""Connections that a blocking guest's threads use themselves, to save two hops to the store's.

A *line* carries one short call at a time, and only one that may be repeated. So whatever goes
wrong, the caller hangs up and makes the call again in the usual way, which deals with it.
"""

import _socket
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from qim_store._messenger.sharing import channel
from qim_store._messenger.sharing.pending import HEARS_ALL_THAT_WAS_TAKEN
from qim_store._messenger.sharing.protocol import (
    JOIN,
    Answer,
    Call,
    Failure,
    FromOwner,
    Greeting,
    Taken,
    Terms,
    decoder,
    encode,
)

_LINES = 4  # more threads than this share the guest's link, which batches their calls
PATIENCE_S = 1.0
_READ_BYTES = 32_768

_decode = decoder(FromOwner)


class Heard(NamedTuple):
    reply: Answer | Failure | None = None
    next_id: bytes | None = None  # from Taken, and None if the call had no effect


class Lines:
    """Lines to one owner. Any thread may use them, and may be interrupted at any point."""

    def __init__(self, directory: str, greeting: Greeting, terms: Terms) -> None:
        self._directory = directory
        self._greeting = encode(greeting)
        self._join = Call(0, JOIN, Raw(encode(replace(terms, stages=frozenset(), listens=False))))
        self._idle: deque[_Line | None] = deque([None] * _LINES)
        self._is_closed = False

    def call(self, call: Call) -> Heard:
        try:
            line = self._idle.pop()
        except IndexError:
            return Heard()
        heard = Heard()
        try:
            if (line := line or self._connect()) is not None:
                heard = line.call(call)
            return heard
        finally:
            if line is not None and heard.reply is None:
                line.socket.close()
                line = None
            self._idle.append(line)
            if self._is_closed:
                self.close()

    def close(self) -> None:
        self._is_closed = True
        with suppress(IndexError):
            while True:
                if (line := self._idle.pop()) is not None:
                    line.socket.close()

    def _connect(self) -> "_Line | None":
        socket = line = None
        try:
            with suppress(OSError):
                if (socket := channel.connect(self._directory)) is not None:
                    new = _Line(socket)
                    is_same_owner = new.next_frame() == self._greeting
                    if is_same_owner and isinstance(new.call(self._join).reply, Answer):
                        line = new
            return line
        finally:
            if socket is not None and line is None:
                socket.close()


class _Line:
    def __init__(self, socket: channel.Socket) -> None:
        self.socket = socket
        self._input = bytearray()
        self._frames: deque[bytes] = deque()
        socket.settimeout(PATIENCE_S)

    def call(self, call: Call) -> Heard:
        next_id = None
        with suppress(OSError):
            self.socket.sendall(channel.framed(encode(call)), channel.NO_SIGNAL)
            while not isinstance(message := _decode(self.next_frame()), Answer | Failure):
                next_id = message.next_id if isinstance(message, Taken) else next_id
            return Heard(message, next_id)
        with suppress(OSError):  # as a link does: hang up, and then hear the rest
            self.socket.shutdown(_socket.SHUT_RDWR)
        with suppress(OSError):
            while next_id is None:
                if isinstance(message := _decode(self.next_frame()), Taken):
                    next_id = message.next_id
        return Heard(None, next_id if HEARS_ALL_THAT_WAS_TAKEN else next_id or b"")

    def next_frame(self) -> bytes:
        while not self._frames:
            if not (data := self.socket.recv(_READ_BYTES)):
                raise ConnectionResetError
            self._input += data
            self._frames += channel.take_frames(self._input)
        return self._frames.popleft()
