"""A guest's end of its connection to one owner."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from msgspec import Raw

from qim_store._base.errors import StoreClosed
from qim_store._messenger.sharing import protocol
from qim_store._messenger.sharing.channel import Channel, Socket
from qim_store._messenger.sharing.pending import Pending
from qim_store._messenger.sharing.protocol import (
    JOIN,
    Answer,
    Call,
    Delivered,
    Failure,
    FromOwner,
    Greeting,
    Ping,
    Terms,
    TookOver,
    decoder,
    encode,
)

T = TypeVar("T")

_decode = decoder(FromOwner)


def decoded(decode: Callable[[Raw], T], data: Raw, holder: str) -> T:
    try:
        return decode(data)
    except ValueError as error:
        raise protocol.differs(holder, f"whose answer can't be read: {error}") from error


class Link:
    def __init__(
        self,
        socket: Socket,
        pending: Pending,
        report: Callable[[Delivered | TookOver], None],
        ended: Callable[[], None],
    ) -> None:
        self._pending = pending
        self._report = report
        self._on_end = ended
        # The greeting's frame, then the reply to JOIN. None follows when the link ends.
        self._handshake = asyncio.Queue[bytes | Answer | Failure | None]()
        self._is_greeted = self.has_ended = False
        self.channel = Channel(socket, self._receive, self._ended)

    async def greeting(self) -> Greeting | None:
        """None if the link ends first. Raises ConfigError if the owner has another protocol."""
        if not isinstance(frame := await self._handshake.get(), bytes):
            return None
        known = decoded(decoder(protocol.Version), Raw(frame), "another process")
        if known.version != protocol.VERSION:
            raise protocol.differs(known.holder, "which can't share it with this one")
        greeting: Greeting = decoded(decoder(Greeting), Raw(frame), known.holder)
        return greeting

    async def join(self, terms: Terms) -> bool:
        """False if the owner is leaving. Raises if it refuses the terms."""
        self.channel.send(encode(Call(0, JOIN, Raw(encode(terms)))))
        if isinstance(reply := await self._handshake.get(), Failure):
            if isinstance(error := protocol.error_from(reply.error), StoreClosed):
                return False
            raise error
        return not self.has_ended

    def is_silent(self) -> bool:
        """Whether nothing has come since the last call. If so, it asks for a sign of life."""
        has_heard, self.channel.has_heard = self.channel.has_heard, False
        if not has_heard and self._is_greeted:
            self.channel.send(encode(Ping()))
        return not has_heard

    def _receive(self, frames: list[bytes]) -> None:
        if not self._is_greeted:
            self._is_greeted = True
            self._handshake.put_nowait(frames.pop(0))
        for message in map(_decode, frames):
            if isinstance(message, Answer | Failure) and not message.number:
                self._handshake.put_nowait(message)
            elif isinstance(message, Delivered | TookOver):
                self._report(message)
            elif not isinstance(message, Ping):
                self._pending.hear(message)

    def _ended(self) -> None:
        self.has_ended = True
        self._handshake.put_nowait(None)
        self._on_end()
