"""A channel that sends requests and matches the replies to them."""

import asyncio
from collections.abc import Callable

from qim_servers._net.channel import Channel
from qim_servers._wire import frames, payloads
from qim_servers._wire import qim_pb2 as pb
from qim_servers._wire.errors import unpack_error
from qim_store import OutcomeUnknown, QimError, Unavailable

_LAST_REQUEST_ID = 0xFFFF_FFFF


class Caller(Channel):
    """`on_notice` gets the opcode and payload of each frame that answers no request."""

    __slots__ = ("_last_id", "_on_notice", "_waiting", "cause", "ended")

    def __init__(
        self, on_notice: Callable[[int, bytes], None], limit: int = frames.MAX_FRAME_BYTES
    ) -> None:
        super().__init__(limit)
        self._on_notice = on_notice
        self._waiting: dict[int, asyncio.Future[bytes]] = {}
        self._last_id = 0
        self.ended = asyncio.Event()
        self.cause: QimError | None = None  # why it ended, if either side said

    def request(self, opcode: int, payload: bytes) -> asyncio.Future[bytes]:
        """Sends at once, so requests go out in the order of the calls.

        Raises Unavailable if it can't. The future has the reply's payload, or the server's
        error, or OutcomeUnknown if the connection ends first.
        """
        if not self.is_open:
            raise Unavailable("the connection has ended; connect again")
        request_id = self._last_id = self._last_id % _LAST_REQUEST_ID + 1
        self.send(opcode, request_id, payload)
        reply = self._waiting[request_id] = asyncio.get_running_loop().create_future()
        return reply

    def frame_received(self, opcode: int, request_id: int, payload: bytes) -> None:
        error = unpack_error(payloads.parse(pb.Error, payload)) if opcode == pb.ERROR else None
        if not request_id:
            if error is not None:
                raise error
            self._on_notice(opcode, payload)
        elif (reply := self._waiting.pop(request_id, None)) is not None and not reply.done():
            if error is None:
                reply.set_result(payload)
            else:
                reply.set_exception(error)

    def refuse(self, error: QimError) -> None:
        self.cause = error
        self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        why = self.cause or exc or "it was closed"
        waiting, self._waiting = self._waiting, {}
        for reply in waiting.values():
            if not reply.done():
                reply.set_exception(OutcomeUnknown(f"the connection ended before a reply: {why}"))
        self.ended.set()
