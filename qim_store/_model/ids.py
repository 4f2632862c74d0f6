"""Conversation ids, in their public and stored forms, and mailbox sequences.

A conversation's *key* is 24 bytes, big-endian: the tenant, then the 128-bit id. A direct chat's
id is its two users, lower first. Users are below 2**63, so the top bit is free to mark the
other kinds.
"""

import re
import reprlib
import struct
from collections.abc import Collection
from functools import lru_cache
from typing import NewType

from qim_store._model import checks
from qim_store._model.constants import ID_LIMIT, LOG_OFFSET_BITS, LOG_OFFSET_MAX
from qim_store._model.errors import InvalidArgument

ConversationId = NewType("ConversationId", str)
MessageId = NewType("MessageId", str)

_KEY = struct.Struct(">QQQ")
_GROUP = 0x81 << 56
_KEYS_CACHED = 16_384
_NUMBER = "(0|[1-9][0-9]{0,18})"
_match_id = re.compile(f"d_{_NUMBER}_{_NUMBER}|g_{_NUMBER}").fullmatch


def direct(a: int, b: int) -> ConversationId:
    """The chat between two users, in either order. `a == b` is a note to self."""
    checks.identifier("a user id", a)
    checks.identifier("a user id", b)
    return ConversationId(f"d_{a}_{b}" if a <= b else f"d_{b}_{a}")


def group(group_id: int) -> ConversationId:
    """The conversation of a group."""
    return ConversationId(f"g_{checks.identifier('group_id', group_id)}")


def conversation_key(tenant: int, conversation: object) -> bytes:
    """What a MessageStore calls the tenant's conversation."""
    checks.identifier("tenant", tenant)
    if not isinstance(conversation, str):
        expected = "the result of qim_store.direct() or qim_store.group()"
        raise checks.wrong_type("conversation", expected, conversation)
    return parse_conversation(tenant, str.__str__(conversation))  # a subclass may not hash


@lru_cache(maxsize=_KEYS_CACHED)
def parse_conversation(tenant: int, conversation: str) -> bytes:
    """`conversation_key`, for arguments whose types were checked."""
    if match := _match_id(conversation):
        first, second, number = match.groups()
        if number is None:
            low, high = int(first), int(second)
            if low <= high < ID_LIMIT:
                return _KEY.pack(tenant, low, high)
        elif int(number) < ID_LIMIT:
            return _KEY.pack(tenant, _GROUP, int(number))
    raise InvalidArgument(
        f"{reprlib.repr(conversation)} is not a conversation id; "
        "make one with qim_store.direct() or qim_store.group()"
    )


def check_keys(keys: Collection[bytes]) -> None:
    if keys and (set(map(type, keys)) != {bytes} or set(map(len, keys)) != {_KEY.size}):
        raise InvalidArgument(
            "a conversation must be given as its key; make one with "
            "qim_store.contracts.conversation_key(tenant, conversation)"
        )


@lru_cache(maxsize=_KEYS_CACHED)
def conversation_id(key: bytes) -> ConversationId:
    _, first, second = _KEY.unpack(key)
    return ConversationId(f"g_{second}" if first == _GROUP else f"d_{first}_{second}")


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


def packed_participants(key: bytes) -> bytes:
    low, high = key[15:7:-1], key[:15:-1]  # packed users are little-endian
    return low if low == high else low + high


def mailbox_seq(shard_epoch: int, log_offset: int) -> int:
    """For offset -1, the position just before the epoch's first entry."""
    return (shard_epoch << LOG_OFFSET_BITS) + log_offset


def split_mailbox_seq(seq: int) -> tuple[int, int]:
    """(shard_epoch, log_offset)."""
    return seq >> LOG_OFFSET_BITS, seq & LOG_OFFSET_MAX
