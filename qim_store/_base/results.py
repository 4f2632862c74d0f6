"""What the messenger returns: immutable objects with named fields."""

from base64 import b64encode
from collections.abc import Iterable
from datetime import datetime, timedelta
from enum import StrEnum
from functools import cache
from typing import TYPE_CHECKING, Any, Final
from uuid import UUID

from msgspec import Struct
from msgspec.structs import fields

from qim_store._base.id_types import (
    ConversationId,
    IdRole,
    MessageId,
    StoredGroup,
    StoredUser,
    UserList,
    UserTuple,
    mark_of,
)

ClientMessageId = str | bytes | UUID
if TYPE_CHECKING:
    _StoredKey = ClientMessageId
else:  # results pass between processes, and msgspec can't decode into that union
    _StoredKey = Any

_JS_SAFE_LIMIT = 1 << 53


class Durability(StrEnum):
    """What an acknowledged write survives. Weakest first."""

    MEMORY = "memory"  # nothing: the data goes when the handle closes
    VOLATILE = "volatile"  # closing the handle, but no failure of the server
    BUFFERED = "buffered"  # a crash or a power cut, unless it comes within about two seconds
    REPLICATED = "replicated"  # the loss of one server, but not of all its replicas at once
    SYNCED = "synced"  # a crash or a power cut


def weakest(levels: Iterable[Durability]) -> Durability:
    return min(levels, key=list(Durability).index)


class EventKind(StrEnum):
    MESSAGE = "message"
    EDIT = "edit"
    RECALL = "recall"
    MEMBERSHIP = "membership"
    READ = "read"
    INBOX = "inbox"


class MessageState(StrEnum):
    NORMAL = "normal"
    EDITED = "edited"
    RECALLED = "recalled"
    EXPIRED = "expired"
    DELETED = "deleted"


class RetentionClass(StrEnum):
    DEFAULT = "default"  # the tenant's policy, or for ever
    EPHEMERAL_24H = "ephemeral_24h"
    COMPLIANCE_HOLD = "compliance_hold"
    TENANT_CUSTOM = "tenant_custom"


class ConversationKind(StrEnum):
    DIRECT = "direct"
    GROUP = "group"


class Result(Struct, frozen=True, gc=False):
    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON and safe for JavaScript.

        User and group ids become decimal strings, bytes become base64, times ISO 8601 and
        durations seconds.
        """
        ids = id_fields(type(self))
        return {
            name: _plain(getattr(self, name), is_id=name in ids) for name in self.__struct_fields__
        }


@cache
def id_fields(kind: type[Struct]) -> dict[str, IdRole]:
    """The fields whose types mark them as ids."""
    marks = ((field.name, mark_of(field.type)) for field in fields(kind))
    return {name: mark.role for name, mark in marks if mark is not None}


def _plain(value: object, *, is_id: bool = False) -> object:
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, tuple | list):
        return [_plain(item, is_id=is_id) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return b64encode(value).decode()
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds")
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, StrEnum | UUID):
        return str(value)
    if type(value) is int and (is_id or abs(value) >= _JS_SAFE_LIMIT):
        return str(value)
    return value


class SendAck(Result, frozen=True):
    message_id: MessageId
    conversation_id: ConversationId
    conversation_seq: int
    client_message_id: _StoredKey
    duplicate: bool
    durability: Durability


class Message(Result, frozen=True):
    message_id: MessageId
    conversation_id: ConversationId
    conversation_seq: int
    sender: StoredUser | None
    body: bytes
    text: str | None
    type: str
    state: MessageState
    revision: int
    mentions: UserTuple
    reply_to: int | None
    metadata: dict[str, Any] | None
    created_at: datetime
    edited_at: datetime | None
    expires_at: datetime | None
    client_message_id: _StoredKey | None
    counts_as_unread: bool


class InboxState(Result, frozen=True):
    pinned: bool = False
    muted: bool = False
    hidden: bool = False
    marked_unread: bool = False


class Event(Result, frozen=True):
    id: str
    kind: EventKind
    conversation_id: ConversationId
    actor: StoredUser | None
    message: Message | None = None
    mentioned: bool = False
    read_seq: int | None = None
    added: UserTuple = ()
    removed: UserTuple = ()
    inbox: InboxState | None = None


class SyncPage(Result, frozen=True):
    events: list[Event]
    cursor: str
    has_more: bool


class HistoryPage(Result, frozen=True):
    messages: list[Message]
    next: int | None


class Unread(Result, frozen=True):
    count: int
    exact: bool
    mentions: int


class ConversationItem(Result, frozen=True):
    conversation_id: ConversationId
    kind: ConversationKind
    peer: StoredUser | None
    group_id: StoredGroup | None
    last_message: Message | None
    unread: Unread
    read_seq: int
    inbox: InboxState = InboxState()
    delivered_conversation_seq: int | None = None


class ConversationPage(Result, frozen=True):
    items: list[ConversationItem]
    next: str | None
    cursor: str


class MemberPage(Result, frozen=True):
    users: UserList
    next: str | None


class RetentionPolicy(Result, frozen=True):
    default: timedelta | None
    custom: timedelta | None
    held: bool


class Erasure(Result, frozen=True):
    erased: int  # how many messages this call erased
    held: int  # how many a hold has kept


class Remainder(Result, frozen=True):
    """A place where deleted data may still be after a purge."""

    store: str  # a server or a cluster, without credentials
    what: str
    until: datetime | None  # None: no time can be promised, and `what` says what removes it


class Purge(Result, frozen=True):
    remaining: list[Remainder]  # empty if no deleted data remains


# The keys of `HandleStats.invariants`. Each counter is 0 in a healthy store, and neither an outage
# nor anything that a user sends may raise it.
CORRUPT_ENTRY: Final = "corrupt_entry"
JOB_STOPPED: Final = "job_stopped"
WRITE_FAILED: Final = "write_failed"


class StageStats(Result, frozen=True):
    """The batches that this handle has finished in one stage, since it was opened."""

    batches: int
    items: int
    seconds: float
    steps: dict[str, float]  # the seconds in each part of the stage
    histogram: tuple[tuple[float, int], ...]  # seconds, and how many batches took no longer


class HandleStats(Result, frozen=True):
    """What one handle knows without asking the store."""

    stages: dict[str, StageStats]
    invariants: dict[str, int]
    waiting_writes: int
    jobs: tuple[str, ...]  # the jobs whose leases this handle holds
    stopped: dict[str, str]  # the jobs that can't go on, and why
    paused_shards: tuple[int, ...]  # the shards that are waiting for a slow lane
    pauses: dict[int, int]  # how often each shard has paused
    engine: dict[str, int]


class ShardStats(Result, frozen=True):
    shard: int
    log_end: int
    lane_watermarks: tuple[int | None, ...]  # log offsets; None where a lane has passed none
    lanes_behind: int  # how many lanes are behind the fastest one
    mailbox_lag: int
    sessions_lag: int


class Stats(Result, frozen=True):
    """A lag is how many log offsets a stage has yet to pass, whichever process runs it."""

    handle: HandleStats
    lag: dict[str, int]
    shards: tuple[ShardStats, ...]
