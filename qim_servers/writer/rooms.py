"""Rooms: the last few messages of each, in memory."""

import secrets
from collections import OrderedDict, deque

from qim_servers.wire import payloads
from qim_servers.wire import qim_pb2 as pb
from qim_store._model import checks
from qim_store._model.constants import CONVERSATION_SEQ_LIMIT, KIB, MIB

RING_MESSAGES = 256
BODY_MAX_BYTES = 4 * KIB
_ALL_ROOMS_MAX_BYTES = 64 * MIB
_ROOM_OVERHEAD_BYTES = 1_024
_MESSAGE_OVERHEAD_BYTES = 48


class _Room:
    __slots__ = ("epoch", "last_seq", "ring", "size")

    def __init__(self) -> None:
        self.epoch = 1 + secrets.randbelow(CONVERSATION_SEQ_LIMIT - 1)
        self.last_seq = 0
        self.size = _ROOM_OVERHEAD_BYTES
        # Each is a RoomBatch of one message. Joined, they are a RoomBatch of them all.
        self.ring: deque[bytes] = deque()


class Rooms:
    """Over `max_bytes`, the room that has been idle longest is forgotten."""

    def __init__(self, max_bytes: int = _ALL_ROOMS_MAX_BYTES) -> None:
        self._rooms: OrderedDict[tuple[int, str], _Room] = OrderedDict()
        self._free_bytes = max_bytes

    def recent(self, tenant: int, request: pb.RoomJoin) -> bytes:
        """A RoomBatch of what the joiner lacks."""
        room = self._room(tenant, request.room)
        seen = request.after_seq if request.room_epoch == room.epoch else 0
        skipped = max(0, len(room.ring) - (room.last_seq - seen))
        return _heading(request.room, room) + b"".join(list(room.ring)[skipped:])

    def append(self, tenant: int, sender: int, request: pb.RoomSend, now_ms: int) -> bytes:
        """A RoomBatch of the new message."""
        body = payloads.unpack_body(request)
        if (size := len(body.encode() if isinstance(body, str) else body)) > BODY_MAX_BYTES:
            fix = "Send it in a conversation."
            raise checks.too_large("a room message", size, BODY_MAX_BYTES, "bytes", fix)
        room, batch = self._room(tenant, request.room), pb.RoomBatch()
        room.last_seq += 1
        message = batch.messages.add(room_seq=room.last_seq, sender=str(sender), created_ms=now_ms)
        payloads.pack_body(message, body)
        room.ring.append(packed := batch.SerializeToString())
        full = len(room.ring) > RING_MESSAGES
        growth = len(packed) + (-len(room.ring.popleft()) if full else _MESSAGE_OVERHEAD_BYTES)
        room.size += growth
        self._take(growth)
        return _heading(request.room, room) + packed

    def _room(self, tenant: int, name: str) -> _Room:
        checks.label("room", name)
        if (room := self._rooms.get(key := (tenant, name))) is None:
            room = self._rooms[key] = _Room()
            self._take(room.size)
        self._rooms.move_to_end(key)
        return room

    def _take(self, size: int) -> None:
        self._free_bytes -= size
        while self._free_bytes < 0 and len(self._rooms) > 1:
            self._free_bytes += self._rooms.popitem(last=False)[1].size


def _heading(name: str, room: _Room) -> bytes:
    return pb.RoomBatch(room=name, room_epoch=room.epoch).SerializeToString()
