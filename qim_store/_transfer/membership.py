"""What follows from a group's changes of members. No I/O."""

from collections.abc import Iterable

from qim_store._bulk.walking import StoredChange
from qim_store._model import ids, users
from qim_store._model.records import Head


def everyone(key: bytes, changes: Iterable[StoredChange]) -> bytes:
    """All who were ever in a conversation, packed."""
    if not ids.is_group(key):
        return ids.packed_participants(key)
    return users.normalize(b"".join(change.users for change in changes))


def is_imported(head: Head, seq: int) -> bool:
    return any(first <= seq <= last for first, last in head.imported_changes)


def after(members: bytes, joined: bool, changed: bytes) -> bytes:
    return (users.union if joined else users.difference)(members, changed)
