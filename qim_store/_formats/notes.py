"""The keys of notes, the small records that a MessageStore keeps beside the messages.

A key starts with one of the letters below, and then its tenant. The comments say what follows.
"""

import struct
from typing import Final, Literal

IdKind = Literal["user", "group"]

POLICY: Final = b"p"
INBOX: Final = b"i"  # user
ERASED: Final = b"e"  # user
CLEARED: Final = b"c"  # the rest of a conversation's key, user
IMPORTED_MARKS: Final = b"m"  # the rest of a conversation's key, user
IMPORTED_HOLD: Final = b"h"  # the rest of a conversation's key, or nothing for the tenant's hold
IMPORTED_BLOCK: Final = b"b"  # the rest of a conversation's key, user
IMPORTED_REACTIONS: Final = b"r"  # the rest of a conversation's key, a digest of what was done
ID_TYPE: Final = b"t"  # nothing, not even a tenant: a store has only one
NAME: Final = b"n"  # b"u" for a user or b"g" for a group, number
SNAPSHOT: Final = b"s"  # user, LIST or BADGE, and for a piece its index
GENERATION: Final = b"g"  # nothing. Changing it makes the tenant's snapshots out of date.
VIEWER: Final = b"v"  # user
BLOCKED: Final = b"k"  # user, bucket
UNFINISHED: Final = b"u"  # a bucket, and no tenant
LOGIN_LIMITS: Final = b"a"  # the user's id as text
LOGIN_CHANGES: Final = b"j"  # nothing, not even a tenant
FILES: Final = b"f"  # uploader, bucket
FILE_SUMS: Final = b"q"  # uploader
UPLOADERS: Final = b"o"  # a bucket, and no tenant
KEYS_SEEN: Final = b"d"  # nothing, not even a tenant
LOST_EVENT: Final = b"x"  # event id. A repair found that history has lost it.
LAST_LOST_EVENT: Final = b"l"  # nothing, not even a tenant. It holds the highest of those ids.

# These are in a key store.
KEYRING: Final = b"y"  # sender
KEPT_KEYS: Final = b"w"  # nothing
KEY_STORE: Final = b"z"  # nothing, not even a tenant
# These change only as part of a commit; see `commit_notes.py`. The rest of its key comes first.
EXTRAS: Final = b"X"  # seq
REACTORS: Final = b"R"  # seq, bucket
THREAD: Final = b"T"  # seq, page
STREAM: Final = b"S"  # seq
STREAM_PIECE: Final = b"P"  # seq, index
HIDDEN: Final = b"H"  # user
BANNED: Final = b"B"  # nothing more
OF_COMMITS: Final = EXTRAS, REACTORS, THREAD, STREAM, STREAM_PIECE, HIDDEN, BANNED

LIST: Final = b"l"
BADGE: Final = b"b"
SNAPSHOT_KINDS: Final = LIST, BADGE
INT_IDS: Final = b"\x01i"  # what ID_TYPE holds in a store that has no names
IMPORTING: Final = b"importing"  # a generation in which no snapshot is kept

_NUMBERS = [struct.Struct(f">{count}Q") for count in range(3)]


def policy_key(tenant: int) -> bytes:
    return POLICY + tenant.to_bytes(8)


def inbox_key(tenant: int, user: int) -> bytes:
    return INBOX + tenant.to_bytes(8) + user.to_bytes(8)


def erased_key(tenant: int, user: int) -> bytes:
    return ERASED + tenant.to_bytes(8) + user.to_bytes(8)


def cleared_key(conversation: bytes, user: int) -> bytes:
    return CLEARED + conversation + user.to_bytes(8)


def imported_marks_key(conversation: bytes, user: int) -> bytes:
    return IMPORTED_MARKS + conversation + user.to_bytes(8)


def imported_hold_key(conversation: bytes) -> bytes:
    return IMPORTED_HOLD + conversation


def imported_block_key(conversation: bytes, user: int) -> bytes:
    return IMPORTED_BLOCK + conversation + user.to_bytes(8)


def imported_reactions_key(conversation: bytes, digest: bytes) -> bytes:
    return IMPORTED_REACTIONS + conversation + digest


def snapshot_key(tenant: int, user: int, kind: bytes) -> bytes:
    return SNAPSHOT + tenant.to_bytes(8) + user.to_bytes(8) + kind


def piece_key(root_key: bytes, index: int) -> bytes:
    return root_key + index.to_bytes(4)


def generation_key(tenant: int) -> bytes:
    return GENERATION + tenant.to_bytes(8)


def viewer_key(tenant: int, user: int) -> bytes:
    return VIEWER + tenant.to_bytes(8) + user.to_bytes(8)


def blocked_key(tenant: int, user: int, bucket: int) -> bytes:
    return BLOCKED + tenant.to_bytes(8) + user.to_bytes(8) + bucket.to_bytes(1)


def login_limits_key(tenant: int, user: str) -> bytes:
    return LOGIN_LIMITS + tenant.to_bytes(8) + user.encode()


def lost_event_key(conversation: bytes, event_id: bytes) -> bytes:
    return LOST_EVENT + conversation[:8] + event_id


def commit_key(letter: bytes, conversation: bytes, *numbers: int) -> bytes:
    return letter + conversation + _NUMBERS[len(numbers)].pack(*numbers)


def bucket_of(user: int, buckets: int) -> int:
    """Spreads users evenly, even if their ids share a pattern. Stored data depends on it."""
    return (user * 0x9E3779B97F4A7C15 % (1 << 64)) * buckets >> 64


def name_scope(tenant: int, kind: IdKind) -> bytes:
    """The start of the keys under which names are stored. `names.note_key` adds the number."""
    return NAME + tenant.to_bytes(8) + (b"u" if kind == "user" else b"g")
