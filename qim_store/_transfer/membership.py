"""A group's changes of members, in order."""

from array import array

from msgspec import Struct

from qim_store._model import users
from qim_store._model.records import Head, Transition
from qim_store.contracts import MessageStore

_PAGE = 4_096


class StoredChange(Struct, frozen=True, gc=False):
    transition: Transition
    users: bytes  # packed


async def changes_of(store: MessageStore, group: bytes, through_seq: int) -> list[StoredChange]:
    """Call it within `unbroken`."""
    found: dict[Transition, array[int]] = {}
    token = None
    while True:
        page, token = await store.list_transitions(group, token, _PAGE)
        for user, transitions in page:
            for transition in transitions:
                if transition.seq <= through_seq:
                    found.setdefault(transition, array("Q")).append(user)
        if token is None:
            in_order = sorted(found, key=lambda transition: transition.seq)
            return [StoredChange(one, users.normalize(found[one])) for one in in_order]


def is_imported(head: Head, seq: int) -> bool:
    return any(first <= seq <= last for first, last in head.imported_changes)


def after(members: bytes, joined: bool, changed: bytes) -> bytes:
    return (users.union if joined else users.difference)(members, changed)
