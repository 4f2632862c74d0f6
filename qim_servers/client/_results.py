"""What the SDK returns and yields, besides the library's own results."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from qim_store import ConversationId, Event, QimError


class ConnectionState(StrEnum):
    OFFLINE = "offline"  # and trying to connect
    SYNCING = "syncing"  # logged in, and catching up
    ONLINE = "online"
    STOPPED = "stopped"  # kicked or refused: only the local store still works
    CLOSED = "closed"


class PendingSend(Struct, frozen=True):
    """A send that the server has not confirmed. With an `error`, it has failed."""

    client_message_id: str
    conversation_id: ConversationId
    body: bytes
    text: str | None
    queued_at: datetime
    error: QimError | None


class StateChanged(Struct, frozen=True):
    state: ConnectionState
    error: QimError | None = None


class Kicked(Struct, frozen=True):
    """The server ended this login, and the client won't reconnect."""

    reason: str


class StoreReset(Struct, frozen=True):
    """The local store was rebuilt. No events come for the gap, so read the store again."""


class SendFailed(Struct, frozen=True):
    client_message_id: str
    conversation_id: ConversationId
    error: QimError


class Typing(Struct, frozen=True):
    conversation_id: ConversationId
    user: int


class RoomMessage(Struct, frozen=True):
    room: str
    room_seq: int
    sender: int
    body: bytes
    text: str | None
    created_at: datetime


class UpdatesDropped(Struct, frozen=True):
    """The reader fell behind, and lost this many updates. The local store lost nothing."""

    count: int


Update = (
    Event | StateChanged | Kicked | StoreReset | SendFailed | Typing | RoomMessage | UpdatesDropped
)
