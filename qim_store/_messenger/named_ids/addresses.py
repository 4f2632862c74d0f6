"""Finds the numbers for a send's sender and conversation without waiting for the store.

A name that is not known to be registered gets its first hash, which is nearly always right. The
send carries the notes that must then hold, and `NameGuard` checks them before it is stored.
"""

from typing import Any

from qim_store._formats import id_encoding, ids
from qim_store._messenger.named_ids.known import TenantIds
from qim_store._messenger.named_ids.names import Names, note_key

Notes = tuple[tuple[bytes, bytes], ...]  # the keys of notes, and the names that they must hold


class Addresses:
    def __init__(self, names: Names, *, is_exclusive: bool) -> None:
        self._names = names
        self._is_exclusive = is_exclusive  # any other store may roll back, and lose names
        self._has_clashed = False

    def of(
        self, known: TenantIds, sender: Any, conversation: object
    ) -> tuple[bytes, int, Notes] | None:
        """The conversation's key, the sender's number, and the notes. None if it can't tell."""
        id_type: Any = self._names.id_type
        if type(sender) is not id_type or type(conversation) is not str or self._has_clashed:
            return None
        key = number = None
        if self._is_exclusive:
            key, number = known.keys.get(conversation), known.user_numbers.get(sender)
            if key is not None and number is not None:
                return key, number, ()
        unsure: dict[bytes, bytes] = {}
        if number is None:
            name = id_encoding.name_of(id_type, "sender", sender)
            number = self._number(known.scopes["user"], name, unsure)
            if not unsure:
                known.keep_user(sender, number)
        if key is None:
            names = id_encoding.decode(id_type, conversation)
            scope = known.scopes["group" if len(names) == 1 else "user"]
            key = ids.key_of(known.tenant, [self._number(scope, name, unsure) for name in names])
            if not unsure:
                known.keep_key(conversation, key)
        return None if self._has_clashed else (key, number, tuple(unsure.items()))

    def note_stored(
        self, known: TenantIds, sender: Any, conversation: str, key: bytes, number: int
    ) -> None:
        """A send with this address has been stored, so its names are registered."""
        if self._is_exclusive:
            known.keep_user(sender, number)
            known.keep_key(conversation, key)

    def note_clash(self) -> None:
        """Two names have had the same hash, so from here on every send looks its names up."""
        self._has_clashed = True

    def _number(self, scope: bytes, name: bytes, unsure: dict[bytes, bytes]) -> int:
        number, is_registered = self._names.guess(scope, name)
        if not (is_registered and self._is_exclusive):
            self._has_clashed |= unsure.setdefault(note_key(scope, number), name) != name
        return number
