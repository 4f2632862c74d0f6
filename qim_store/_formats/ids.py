"""Conversation ids, in their public and stored forms, and mailbox sequences.

A conversation's *key* is 24 bytes, big-endian: the tenant, then the 128-bit id. A direct chat's
id is its two users, lower first. Users are below 2**63, so the top bit is free to mark the
other kinds.
"""

import re
import struct
from collections.abc import Callable, Collection, Sequence
from uuid import UUID

from qim_store._base import checks
from qim_store._base.constants import ID_LIMIT, LOG_OFFSET_BITS, LOG_OFFSET_MAX
from qim_store._base.errors import InvalidArgument
from qim_store._base.id_types import APP, ConversationId, Id, IdRole, QuotedId
from qim_store._formats import id_encoding

_KEY, _ID = struct.Struct(">QQQ"), struct.Struct(">QQ")
KEY_BYTES = _KEY.size
_GROUP = 0x81 << 56
_KEYS_CACHED = 16_384
_IDS_CACHED = 32_768
_NUMBER = "(0|[1-9][0-9]{0,18})"
_match_id = re.compile(f"d_{_NUMBER}_{_NUMBER}|g_{_NUMBER}").fullmatch
# Every send looks here, so it is a plain dictionary: `lru_cache` would build a key for each call.
_stored_ids: dict[str, bytes] = {}


def direct(a: Id, b: Id) -> ConversationId:
    """The chat between two users, in either order. `a == b` is a note to self."""
    if type(a) is int and type(b) is int:
        checks.identifier("a user id", a)
        checks.identifier("a user id", b)
        return ConversationId(f"d_{a}_{b}" if a <= b else f"d_{b}_{a}")
    id_type, other = _id_type("a user id", a), _id_type("a user id", b)
    if id_type is not other:
        raise InvalidArgument(
            f"a user id is {id_encoding.ID_TYPES[id_type]} and the other "
            f"{id_encoding.ID_TYPES[other]}; give both as the type that the store has for ids="
        )
    names = (id_encoding.name_of(id_type, "a user id", user) for user in (a, b))
    return ConversationId(id_encoding.encode(id_type, *names))


def group(group_id: Id) -> ConversationId:
    """The conversation of a group."""
    if type(group_id) is int:
        return ConversationId(f"g_{checks.identifier('group_id', group_id)}")
    id_type = _id_type("group_id", group_id)
    return ConversationId(
        id_encoding.encode(id_type, id_encoding.name_of(id_type, "group_id", group_id))
    )


def number(name: str, value: object) -> int:
    """Check a user's or a group's id, in a store whose ids are ints."""
    if type(value) is int and 0 <= value < ID_LIMIT:
        return value
    if isinstance(value, str | UUID) or value is APP:
        raise checks.wrong_id(name, int, value)
    return checks.identifier(name, value)


def _id_type(name: str, value: object) -> type:
    id_type = id_encoding.type_of(value)
    if id_type is None or (id_type is int and type(value) is not int):
        raise checks.wrong_type(name, "an int, a str or a UUID", value)
    return id_type


def conversation_key(tenant: int, conversation: object) -> bytes:
    """The 24-byte key under which a MessageStore keeps the tenant's conversation."""
    checks.identifier("tenant", tenant)
    if type(conversation) is not str:
        conversation = id_encoding.conversation_text(conversation)
    return parse_conversation(tenant, conversation)


def parse_conversation(tenant: int, conversation: str) -> bytes:
    """Like `conversation_key`, for arguments whose types have been checked."""
    if (stored_id := _stored_ids.get(conversation)) is None:
        if len(_stored_ids) >= _IDS_CACHED:
            _stored_ids.clear()
        stored_id = _stored_ids[conversation] = _stored_id(conversation)
    return tenant.to_bytes(8) + stored_id


def _stored_id(conversation: str) -> bytes:
    if match := _match_id(conversation):
        first, second, group_id = match.groups()
        if group_id is None:
            low, high = int(first), int(second)
            if low <= high < ID_LIMIT:
                return _ID.pack(low, high)
        elif int(group_id) < ID_LIMIT:
            return _ID.pack(_GROUP, int(group_id))
    raise id_encoding.wrong_conversation(int, conversation)


def key_of(tenant: int, numbers: Sequence[int]) -> bytes:
    """The key of a group, from its one number, or of a direct chat, from two."""
    return _KEY.pack(tenant, *((_GROUP, *numbers) if len(numbers) == 1 else sorted(numbers)))


def check_keys(keys: Collection[bytes]) -> None:
    if keys and (set(map(type, keys)) != {bytes} or set(map(len, keys)) != {_KEY.size}):
        raise InvalidArgument(
            "a conversation must be given as its key; make one with "
            "qim_store.contracts.conversation_key(tenant, conversation)"
        )


class _PublicIds(dict[bytes, ConversationId]):
    """It is emptied when full. Evicting one id at a time would cost more than making the id."""

    def __missing__(self, key: bytes) -> ConversationId:
        if len(self) >= _KEYS_CACHED:
            self.clear()
        _, first, second = _KEY.unpack(key)
        text = f"g_{second}" if first == _GROUP else f"d_{first}_{second}"
        name = self[key] = ConversationId(text)
        return name


conversation_id: Callable[[bytes], ConversationId] = _PublicIds().__getitem__


def quoted(key: bytes) -> QuotedId:
    return QuotedId(IdRole.CONVERSATION, conversation_id(key))


def quoted_group(key: bytes) -> QuotedId:
    return QuotedId(IdRole.GROUP, group_id_of(key))


def quoted_user(user: int) -> QuotedId:
    return QuotedId(IdRole.USER, user)


def tenant_of(key: bytes) -> int:
    tenant: int = _KEY.unpack(key)[0]
    return tenant


def is_group(key: bytes) -> bool:
    return key[8] >= 0x80


def group_id_of(key: bytes) -> int:
    return int.from_bytes(key[16:])


def participants(key: bytes) -> tuple[int, ...]:
    """The users of a direct chat, ascending: one for a note to self."""
    _, low, high = _KEY.unpack(key)
    return (low,) if low == high else (low, high)


def numbers_in_key(key: bytes) -> tuple[int, ...]:
    """The numbers that `key_of` was given, with no repeat."""
    return (group_id_of(key),) if is_group(key) else participants(key)


def peer_of(key: bytes, user: int) -> int:
    _, low, high = _KEY.unpack(key)
    peer: int = high if low == user else low
    return peer


def packed_participants(key: bytes) -> bytes:
    low, high = key[15:7:-1], key[:15:-1]  # packed users are little-endian
    return low if low == high else low + high


def mailbox_seq(shard_epoch: int, log_offset: int) -> int:
    """A position in a mailbox. Offset -1 gives the position just before the epoch's first entry."""
    return (shard_epoch << LOG_OFFSET_BITS) + log_offset


def split_mailbox_seq(seq: int) -> tuple[int, int]:
    """Return the shard epoch and the log offset."""
    return seq >> LOG_OFFSET_BITS, seq & LOG_OFFSET_MAX
