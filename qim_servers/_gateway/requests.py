"""What is done with each request of a client that has logged in.

Messages and changes to groups go to a writer, through moderation if there is any, and are refused
over the user's rate. The other requests are serial: each connection's are served one at a time, and
over the rate they wait.
"""

import asyncio
from collections import deque
from functools import partial
from operator import attrgetter
from time import monotonic
from typing import Any

from qim_servers._cluster.presence import Login
from qim_servers._gateway.connection import Connection
from qim_servers._gateway.reads import READS, Reader
from qim_servers._gateway.writes import Writes
from qim_servers._hooks.moderation import ModerationQueue, Moderator
from qim_servers._tasks import Tasks, as_qim_error
from qim_servers._wire import frames, payloads
from qim_servers._wire import qim_pb2 as pb
from qim_servers._wire.errors import ProtocolViolation
from qim_servers._writer.calls import DONE, WRITES, Answer, Call, Reply, refusal
from qim_servers._writer.rooms import RING_MESSAGES
from qim_store import (
    InvalidArgument,
    Overloaded,
    PayloadTooLarge,
    PermissionDenied,
    QimError,
    Unavailable,
)
from qim_store.hosting import checks
from qim_store.hosting.limits import BODY_MAX_BYTES, GROUP_MAX_MEMBERS, MENTIONS_MAX

UNANSWERED_MAX = 1_024
_SMALL_MAX_BYTES = 8 << 10

_KINDS = {**WRITES, **READS, pb.ROOM_LEAVE: pb.RoomLeave}
_SERIAL = {*READS, pb.MARK_READ, pb.ROOM_JOIN, pb.ROOM_LEAVE}
_WITH_BODY_BYTES = BODY_MAX_BYTES + (256 << 10)
_WITH_MEMBERS_BYTES = 22 * GROUP_MAX_MEMBERS
# The size of a request that may be large, and its list of users with the most that it may have.
_LARGE: dict[int, tuple[int, str, int]] = {
    pb.SEND_MESSAGE: (_WITH_BODY_BYTES, "mentions", MENTIONS_MAX),
    pb.EDIT_MESSAGE: (_WITH_BODY_BYTES, "mentions.users", MENTIONS_MAX),
    pb.CREATE_GROUP: (_WITH_MEMBERS_BYTES, "members", GROUP_MAX_MEMBERS),
    pb.ADD_MEMBERS: (_WITH_MEMBERS_BYTES, "users", GROUP_MAX_MEMBERS),
    pb.REMOVE_MEMBERS: (_WITH_MEMBERS_BYTES, "users", GROUP_MAX_MEMBERS),
}
ROOMS_PER_CONNECTION = 32

_Held = deque[frames.Encoded] | None  # messages that wait until a join has been answered


class RoomSubscribers:
    """Which of this gateway's connections are in which room."""

    def __init__(self, writes: Writes) -> None:
        self._writes = writes
        self._rooms: dict[tuple[int, str], dict[Connection, _Held]] = {}

    async def join(self, connection: Connection, call: Call, answer: Answer) -> None:
        """Subscribes before the writer is asked, so that no message falls between the two."""
        checks.label("room", room := call.request.room)
        joined = connection.rooms = connection.rooms or set()
        if (is_new := room not in joined) and len(joined) >= ROOMS_PER_CONNECTION:
            raise PayloadTooLarge(f"a connection may be in {ROOMS_PER_CONNECTION} rooms; leave one")
        joined.add(room)
        subscribers = self._rooms.setdefault((call.tenant, room), {})
        held: deque[frames.Encoded] = deque(maxlen=RING_MESSAGES)
        subscribers[connection] = held
        has_joined = False
        try:
            replies: asyncio.Queue[Reply] = asyncio.Queue(1)
            self._writes.submit(call, lambda *reply: replies.put_nowait(reply))
            opcode, payload = await replies.get()
            has_joined = opcode != pb.ERROR
            answer(opcode, payload)
        finally:
            if is_new and not has_joined:
                self.leave(connection, call.tenant, room)
            if connection in subscribers:
                subscribers[connection] = None
                for encoded in held:
                    connection.write(encoded)

    def leave(self, connection: Connection, tenant: int, room: str) -> None:
        if connection.rooms and room in connection.rooms:
            connection.rooms.remove(room)
            del (subscribers := self._rooms[tenant, room])[connection]
            if not subscribers:
                del self._rooms[tenant, room]

    def tell(self, tenant: int, room: str, payload: bytes) -> None:
        if subscribers := self._rooms.get((tenant, room)):
            encoded = frames.encode(pb.ROOM_BATCH, 0, payload)
            for connection, held in subscribers.items():
                if held is None:
                    connection.write(encoded)
                else:
                    held.append(encoded)


class Requests:
    def __init__(
        self, reader: Reader, writes: Writes, work: Tasks, moderator: Moderator | None
    ) -> None:
        self._reader = reader
        self._writes = writes
        self._work = work
        self._moderation = ModerationQueue(moderator, writes.submit, work) if moderator else None
        self.rooms = RoomSubscribers(writes)
        self.are_refused = False

    def take(
        self, connection: Connection, login: Login, opcode: int, request_id: int, payload: bytes
    ) -> None:
        answer = partial(connection.answer, request_id)
        connection.unanswered += 1
        try:
            if opcode not in _KINDS:
                raise InvalidArgument(f"opcode {opcode:#06x} is not a request of this server's")
            if self.are_refused:
                raise Unavailable("the server is shutting down; connect again")
            if connection.unanswered > UNANSWERED_MAX:
                raise Overloaded(f"{UNANSWERED_MAX:,} requests are unanswered; wait for some")
            if opcode not in _SERIAL:
                connection.rate_limiter.spend_message(monotonic())
            request = _parse(opcode, payload)
            call = Call(login.tenant, login.user, opcode, request, len(payload), 0, connection)
            if opcode in _SERIAL:
                if connection.serial_requests is None:
                    self._work.spawn(self._run_serially(connection))
                request = partial(self._run, connection, login, call, answer)
                connection.queue_serial(request, call.size)
                return
            if opcode == pb.ROOM_SEND and request.room not in (connection.rooms or ()):
                raise PermissionDenied("join the room before sending to it")
            self._write(connection, call, answer)
        except ProtocolViolation:
            raise
        except QimError as error:
            answer(*refusal(error))

    def _write(self, connection: Connection, call: Call, answer: Answer) -> None:
        if self._moderation is None:
            self._writes.submit(call, answer)
        else:
            self._moderation.submit(connection, call, answer)

    async def _run_serially(self, connection: Connection) -> None:
        while connection.serial_requests and connection.is_open:
            await connection.drained()  # a client must read one page before it gets the next
            if wait_s := connection.rate_limiter.light.take(monotonic()):
                await asyncio.sleep(wait_s)
            elif connection.is_open:
                await connection.next_serial()()
                if connection.serial_requests:
                    await asyncio.sleep(0)  # a cached read never waits
        connection.serial_requests = None

    async def _run(self, connection: Connection, login: Login, call: Call, answer: Answer) -> None:
        try:
            if call.opcode in READS:
                cost = await self._reader.read(login, call.opcode, call.request, answer)
                connection.rate_limiter.light.charge(max(0, cost - 1), monotonic())
            elif call.opcode == pb.ROOM_JOIN:
                await self.rooms.join(connection, call, answer)
            elif call.opcode == pb.ROOM_LEAVE:
                self.rooms.leave(connection, call.tenant, call.request.room)
                answer(*DONE)
            else:
                self._write(connection, call, answer)
        except Exception as error:
            answer(*refusal(as_qim_error(error)))


def _parse(opcode: int, payload: bytes) -> Any:
    """Checks sizes before queueing, since a list of empty ids parses to twenty times its size."""
    kind = _KINDS[opcode]
    if len(payload) <= _SMALL_MAX_BYTES:
        return payloads.parse(kind, payload)
    most_bytes, field, most_users = _LARGE.get(opcode, (_SMALL_MAX_BYTES, "", 0))
    if len(payload) > most_bytes:
        raise checks.too_large(kind.__name__, len(payload), most_bytes, "bytes", "Send less.")
    request: Any = payloads.parse(kind, payload)
    if field and (count := len(attrgetter(field)(request))) > most_users:
        raise checks.too_large(field, count, most_users, "users", "List fewer.")
    return request
