"""Requests to change a conversation, checked and in their stored form."""

import struct
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any
from uuid import UUID

from blake3 import blake3
from msgspec import Struct

from qim_store._model import checks, ids
from qim_store._model.constants import MENTIONS_MAX
from qim_store._model.errors import OutcomeUnknown
from qim_store._model.records import KeyType
from qim_store._model.results import ClientMessageId
from qim_store._model.users import USER_BYTES

_KEY_SCOPE = struct.Struct(">QQ")
_SYSTEM_SENDER = (1 << 64) - 1  # above every user id


class _Addressed(Struct, frozen=True):
    sender: int | None
    conversation: str
    body: str | bytes


class Outgoing(_Addressed, frozen=True, kw_only=True):
    """One message for `send_many`, with the arguments of `send`."""

    client_message_id: ClientMessageId | None = None
    type: str = "text"
    mentions: Iterable[int] = ()
    reply_to: int | None = None
    metadata: Mapping[str, Any] | None = None
    counts_as_unread: bool = True
    retention: timedelta | None = None


class Send(Struct, gc=False):
    conversation: bytes
    sender: int | None
    body: bytes
    is_text: bool
    fingerprint: bytes
    client_message_id: ClientMessageId
    client_key: bytes
    client_key_type: KeyType
    claim_key: bytes
    type: str
    mentions: tuple[int, ...]
    reply_to: int | None
    metadata: bytes | None
    counts_as_unread: bool
    retention_ms: int

    @property
    def size(self) -> int:
        return len(self.body) + len(self.metadata or b"") + USER_BYTES * len(self.mentions)


class Revise(Struct):
    """An edit or, with no body, a recall."""

    conversation: bytes
    user: int
    seq: int
    body: bytes | None = None
    is_text: bool = False
    if_revision: int | None = None


class CreateGroup(Struct):
    conversation: bytes
    users: bytes
    shared_history: bool


class ChangeMembers(Struct):
    conversation: bytes
    users: bytes
    joining: bool


Command = Send | Revise | CreateGroup | ChangeMembers


def in_doubt(command: Command, cause: Exception) -> OutcomeUnknown:
    key = command.client_message_id if isinstance(command, Send) else None
    how = "the call" if key is None else "the send with this error's client_message_id"
    doubt = OutcomeUnknown(
        f"the write may or may not have happened; repeat {how}. The cause: {cause}",
        client_message_id=key,
    )
    doubt.__cause__ = cause
    return doubt


def prepare_send(tenant: int, message: Outgoing, client_message_id: object) -> Send:
    sender = message.sender
    if sender is not None:
        checks.identifier("sender", sender)
    conversation = ids.conversation_key(tenant, message.conversation)
    body = checks.body(message.body)
    if isinstance(client_message_id, str):
        key, key_type = checks.utf8("client_message_id", client_message_id), KeyType.STR
    elif isinstance(client_message_id, bytes):
        key, key_type = bytes(client_message_id), KeyType.BYTES
    elif isinstance(client_message_id, UUID):
        # As text, so that a retry whose key went through JSON is still the same key.
        key, key_type = str(client_message_id).encode(), KeyType.UUID
    else:
        raise checks.wrong_type("client_message_id", "a str, bytes or UUID", client_message_id)
    checks.short_bytes("client_message_id", key)
    kind, mentions = message.type, message.mentions
    reply_to, metadata, retention = message.reply_to, message.metadata, message.retention
    return Send(
        conversation,
        sender,
        body,
        isinstance(message.body, str),
        blake3(body).digest(16),
        client_message_id,
        key,
        key_type,
        _KEY_SCOPE.pack(tenant, _SYSTEM_SENDER if sender is None else sender) + key,
        "text" if kind == "text" else checks.label("type", kind).decode(),
        () if type(mentions) is tuple and not mentions else _mentions(mentions),
        None if reply_to is None else checks.sequence("reply_to (a conversation_seq)", reply_to),
        None if metadata is None else checks.metadata(metadata),
        checks.flag("counts_as_unread", message.counts_as_unread),
        0 if retention is None else checks.duration_ms("retention", retention),
    )


def _mentions(users: object) -> tuple[int, ...]:
    return tuple(dict.fromkeys(checks.user_list("mentions", users, MENTIONS_MAX)))
