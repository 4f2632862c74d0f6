"""One client's socket: its state, and the bounds on what it can cost."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TYPE_CHECKING

from qim_servers._cluster.presence import Login
from qim_servers._gateway.rate_limits import RateLimiter
from qim_servers._net.channel import Channel
from qim_servers._wire import frames
from qim_servers._wire import qim_pb2 as pb
from qim_servers._wire.errors import ProtocolViolation

if TYPE_CHECKING:
    from qim_servers._gateway.gateway import Gateway

UNAUTHENTICATED_MAX_BYTES = 32 << 10
BACKLOG_MAX_BYTES = 16 << 20
_SILENT_INTERVALS_MAX = 2.5
_RECEIVED_MAX_BYTES = 8 << 20  # between two sweeps; then reading pauses until the next
_FRAME_COST_BYTES = 1 << 10
_UNSENT_MAX_BYTES = 1 << 20  # in the transport's buffer, where a WebSocket's pongs can pile up
_CHUNK_COST_BYTES = 48  # a bytes object's header, and its place in a queue
_SERIAL_REQUEST_COST_BYTES = 2 << 10
# Proxies end a WebSocket that has been quiet for 60 s (nginx, AWS) or 30 s (Google Cloud). The
# server pings, since a browser answers that even while it throttles a tab's timers.
_WEBSOCKET_PING_S = 20.0
_HTTP_FIRST_BYTES = b"CDGHOPT"  # of HTTP's methods. A frame starts with Q.

SerialRequest = Callable[[], Awaitable[None]]


class Connection(Channel):
    __slots__ = (
        "_gateway",
        "_heard_s",
        "_opened_s",
        "_pinged_s",
        "_received_bytes",
        "_serial_bytes",
        "expires_at",
        "is_ready",
        "login",
        "rate_limiter",
        "rooms",
        "serial_requests",
        "unanswered",
    )
    rate_limiter: RateLimiter
    expires_at: float

    def __init__(self, gateway: "Gateway") -> None:
        super().__init__(UNAUTHENTICATED_MAX_BYTES)
        self._gateway = gateway
        self._opened_s = self._heard_s = self._pinged_s = monotonic()
        self._received_bytes = self._serial_bytes = 0
        self.login: Login | None = None
        self.is_ready = False  # AUTH_OK has been sent
        self.unanswered = 0
        # Requests that are served one at a time. None while none is being served.
        self.serial_requests: deque[tuple[SerialRequest, int]] | None = None
        self.rooms: set[str] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._gateway.opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._gateway.backlogs.forget(self)
        self._gateway.closed(self)

    def data_received(self, data: bytes) -> None:
        if not self.is_ready:
            if not self._received_bytes and data[0] in _HTTP_FIRST_BYTES:
                self.websocket = self._gateway.upgrade(self)
            self._received_bytes += len(data)
            if self._received_bytes > UNAUTHENTICATED_MAX_BYTES:
                self.close(ProtocolViolation("send AUTH, and wait for AUTH_OK before the rest"))
        super().data_received(data)
        if (
            self.websocket is not None
            and self.transport.get_write_buffer_size() > _UNSENT_MAX_BYTES
        ):
            self.abort()
        if self.is_ready and self.is_open:
            self._heard_s = monotonic()
            messages = 0 if self.websocket is None else self.websocket.messages
            self._charge(len(data) + _FRAME_COST_BYTES * messages)

    def frame_received(self, opcode: int, request_id: int, payload: bytes) -> None:
        if self.is_ready:
            self._charge(_FRAME_COST_BYTES + len(payload))
        self._gateway.handle(self, opcode, request_id, payload)

    def backlog_grew(self, backlog: frames.Backlog) -> None:
        most = self._gateway.settings.backlog_max_chunks
        if backlog.chunks > most or backlog.bytes > BACKLOG_MAX_BYTES:
            self.cut_off()
        else:
            self._report_backlog()

    def pause_writing(self) -> None:
        super().pause_writing()
        # Later, since this is called from inside the transport's write.
        asyncio.get_running_loop().call_soon(self._report_backlog)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._report_backlog()

    def cut_off(self) -> None:
        """The client has left too much unread."""
        self._gateway.slow_consumers += 1
        self._gateway.backlogs.forget(self)
        self.abort()

    def queue_serial(self, request: SerialRequest, size: int) -> None:
        """Requests that wait for the client to read count as its backlog too."""
        if self.serial_requests is None:
            self.serial_requests = deque()
        self.serial_requests.append((request, cost := size + _SERIAL_REQUEST_COST_BYTES))
        self._serial_bytes += cost
        if len(self.serial_requests) > 1:
            self._report_backlog()

    def next_serial(self) -> SerialRequest:
        assert self.serial_requests
        request, cost = self.serial_requests.popleft()
        self._serial_bytes -= cost
        if self.serial_requests:
            self._report_backlog()
        return request

    def spend_on_users(self, users: int, now_s: float) -> None:
        self.rate_limiter.spend_on_users(users, now_s)

    def answer(self, request_id: int, opcode: int, payload: bytes) -> None:
        """Replies to a request that was counted in `unanswered`."""
        self.unanswered -= 1
        if opcode == pb.SEND_ACK:  # the message's push comes in the same turn
            self.write_with(self._gateway.write_batch, frames.encode(opcode, request_id, payload))
            return
        if opcode == pb.ERROR:
            self._gateway.failed(payload)
        self.send(opcode, request_id, payload)

    def sweep(self, now_s: float) -> None:
        settings = self._gateway.settings
        self._report_backlog()  # a transport also holds a little without saying so
        if not self.is_ready:
            if now_s - self._opened_s > settings.unauthenticated_timeout_s:
                self.abort()
        elif now_s - self._heard_s > _SILENT_INTERVALS_MAX * settings.ping_interval_s:
            self.abort()
        else:
            if self._received_bytes > _RECEIVED_MAX_BYTES:
                # In a callback of its own, so that a failing request can't end the sweep.
                asyncio.get_running_loop().call_soon(self.resume_reading)
            self._received_bytes = 0
            ping_after_s = min(_WEBSOCKET_PING_S, settings.ping_interval_s)
            if self.websocket is not None and now_s - self._pinged_s >= ping_after_s:
                self._pinged_s = now_s
                self.websocket.ping()

    def _report_backlog(self) -> None:
        """Once the connection is closing, its last figure stands until the socket is gone."""
        if self.is_open:
            held = self.transport.get_write_buffer_size() + self._serial_bytes
            if (backlog := self._backlog) is not None:
                held += backlog.bytes + _CHUNK_COST_BYTES * backlog.chunks
            self._gateway.backlogs.update(self, held, monotonic())

    def _charge(self, size: int) -> None:
        self._received_bytes += size
        if self._received_bytes > _RECEIVED_MAX_BYTES:
            self.pause_reading()
