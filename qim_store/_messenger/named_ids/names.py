"""The numbers that stand for str and UUID ids in storage.

An id's *name* is its bytes, and a note maps each number to its name. To find a name's number, hash
the name with attempts 0, 1, 2... until that number's note holds the name, or is free. If it is
free, the name *borrows* the number until a write *registers* it by storing the note. A note is
stored only if absent and never changes, so all handles agree without a counter or a lock.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Container, Iterable, Mapping
from itertools import islice
from typing import Any, Self, TypeVar
from uuid import UUID

from blake3 import blake3

from qim_store._base import checks
from qim_store._base.errors import (
    ConfigError,
    CorruptEntry,
    OutcomeUnknown,
    ReadinessFailed,
    Unavailable,
)
from qim_store._formats import id_encoding, notes
from qim_store._formats.ids import is_group, numbers_in_key, tenant_of
from qim_store._formats.notes import IdKind
from qim_store._storage.walking import has_any
from qim_store.contracts import MessageStore, unbroken

T = TypeVar("T")
Subject = tuple[bytes, int | None]  # a conversation, and maybe a user

_STEP = 8_192  # names in one call of the store, and between two yields to other tasks
_CACHED = 65_536
_NUMBER_BYTES = 8
# The note that fixes a store's type of id holds a format byte and a letter for the type. For str
# and UUID ids, the key with which names are hashed follows.
_HEADS: dict[type, bytes] = {int: notes.INT_IDS, str: b"\x01s", UUID: b"\x01u"}
_INT_IDS = _HEADS[int]
_HASH_KEY_BYTES = 32


class NumberTaken(Unavailable):
    """Another name has the number that a call had borrowed. Nothing was written."""

    def __init__(self, message: str = "another id took this one's place; try again") -> None:
        super().__init__(message)


class Names:
    """Looks up and caches names and numbers. In a store with int ids, each id is its own number."""

    def __init__(self, store: MessageStore, note: bytes | None) -> None:
        self._store = store
        self._note = note or _INT_IDS
        self._is_fixed = note is not None
        self.id_type, self._hash_key = _decode_type(self._note)
        self._numbers: dict[bytes, int] = {}  # by scope and name
        self._names: dict[bytes, bytes] = {}  # by the note's key
        # Another object each time that the cache is emptied, which a rollback may have caused.
        self.cache_token = object()

    @classmethod
    async def open(cls, store: MessageStore, id_type: type | None = None) -> Self:
        """Give an empty store `id_type`. Raises ConfigError if the store has another type.

        With None, an empty store is taken to have int ids, but only a write makes that permanent.
        """
        if id_type is not None:
            return cls(store, await fix_id_type(store, id_type))
        (note,) = await store.notes([notes.ID_TYPE])
        return cls(store, note)

    async def fix_type(self) -> None:
        """Store that the ids are ints, if no type is stored yet. Call it before a write."""
        if not self._is_fixed:
            await self.check_type()
            try:
                await fix_id_type(self._store, int)
            except OutcomeUnknown as error:  # the caller's own write has not begun
                raise Unavailable(
                    f"the type of id could not be stored; try again: {error}"
                ) from error
            self._is_fixed = True

    async def check_type(self) -> None:
        """Raise if another handle has fixed a type other than the int that this one assumed."""
        if not self._is_fixed:
            (note,) = await self._store.notes([notes.ID_TYPE])
            if note not in (None, _INT_IDS):
                raise ConfigError(
                    "this handle was opened while the store was empty, and another has since "
                    "given the store str or UUID ids; open it again"
                )
            self._is_fixed = note is not None

    async def numbers(
        self, tenant: int, kind: IdKind, ids: Iterable[object], *, register: bool
    ) -> list[int]:
        """Return the ids' numbers, in order. An unregistered id gets a borrowed number.

        To store them, do so in the same `unbroken` block as this call, or call `confirm` first.
        """
        label = f"a {kind} id"
        if self.id_type is int:
            return [checks.identifier(label, given) for given in ids]
        scope, numbers = notes.name_scope(tenant, kind), list[int]()
        async for step in steps(ids):
            names = [id_encoding.name_of(self.id_type, label, given) for given in step]
            found = await self.resolve(scope, names, register=register)
            numbers += map(found.__getitem__, names)
        return numbers

    async def ids(self, tenant: int, kind: IdKind, numbers: Iterable[int]) -> list[Any]:
        """Return the numbers' ids, in order. Raises CorruptEntry if one has no name."""
        if self.id_type is int:
            return list(numbers)
        wanted = list(numbers)
        found = await self.look_up(notes.name_scope(tenant, kind), wanted)
        return [id_encoding.id_of(self.id_type, found[number]) for number in wanted]

    async def resolve(
        self, scope: bytes, names: Iterable[bytes], *, register: bool
    ) -> dict[bytes, int]:
        """Find each name's number. Different names get different numbers, registered or not."""
        found: dict[bytes, int] = {}
        taken: set[int] = set()
        async for step in steps(dict.fromkeys(names)):
            waiting, attempt = [], 0
            for name in step:
                if (number := self._numbers.get(scope + name)) is None:
                    waiting.append(name)
                else:
                    found[name] = number
            while waiting:
                with unbroken():
                    found |= await self._probe(scope, waiting, attempt, taken, register)
                waiting, attempt = [name for name in waiting if name not in found], attempt + 1
        return found

    async def look_up(self, scope: bytes, numbers: Iterable[int]) -> dict[int, bytes]:
        found: dict[int, bytes] = {}
        async for step in steps(set(numbers)):
            missing = []
            for number in step:
                if (name := self._names.get(note_key(scope, number))) is None:
                    missing.append(number)
                else:
                    found[number] = name
            keys = [note_key(scope, number) for number in missing]
            for number, key, name in zip(missing, keys, await self._read(keys), strict=True):
                if name is None:
                    raise CorruptEntry(
                        "the id of a user or group is missing from the message store; "
                        "restore it from a backup"
                    )
                found[number] = name
                self._remember(key, name)
        return found

    async def unnamed(self, pairs: Iterable[Subject]) -> set[Subject]:
        """Those in which the conversation or the user has no name, as after a restore."""
        if self.id_type is int:
            return set()
        needs = {pair: _name_keys(*pair) for pair in pairs}
        missing = set[bytes]()
        async for keys in steps(set().union(*needs.values())):
            names = zip(keys, await self._read(keys), strict=True)
            missing.update(key for key, name in names if name is None)
        return {pair for pair, keys in needs.items() if not missing.isdisjoint(keys)}

    def cached_number(self, scope: bytes, name: bytes) -> int | None:
        """The name's number, if the cache shows it as registered."""
        return self._numbers.get(scope + name)

    def guess(self, scope: bytes, name: bytes) -> tuple[int, bool]:
        """The name's number and True if the cache has it, or else its first hash and False."""
        number = self._numbers.get(scope + name)
        return (self._hash(scope, name, 0), False) if number is None else (number, True)

    def are_registered(self, scope: bytes, numbers: Mapping[bytes, int]) -> bool:
        """Whether the cache shows all of these as registered. It may have forgotten some."""
        return all(self._numbers.get(scope + name) == number for name, number in numbers.items())

    async def confirm(
        self, expected: Mapping[bytes, bytes], stored: Container[bytes], *, sync: bool = True
    ) -> None:
        """Before a write, check that no other name has these notes, and register the `stored` ones.

        It trusts the cache only for an exclusive backend, since a server may have rolled back.
        Where one backend holds everything, a crash can't keep a later write and lose these notes.
        They need no `sync` of their own there.
        """
        await self.fix_type()
        if self.id_type is int:
            return
        if is_exclusive := self._store.backend.exclusive:
            to_check = [pair for pair in expected.items() if self._names.get(pair[0]) != pair[1]]
        else:
            to_check = [(notes.ID_TYPE, self._note), *expected.items()]
        async for step in steps(to_check):
            wanted = dict(step)
            # With no sync to save, adding a note that may exist costs no more than reading it.
            read = [key for key in wanted if sync or not is_exclusive or key not in stored]
            holders: dict[bytes, bytes | None] = dict.fromkeys(wanted)
            holders.update(zip(read, await self._read(read), strict=True))
            free = [key for key, holder in holders.items() if holder is None]
            if any(key in self._names for key in free):  # a server has lost its last writes
                self._forget()
            holders |= await self._put(
                {key: wanted[key] for key in free if key in stored or key == notes.ID_TYPE},
                sync=sync,
            )
            if holders.pop(notes.ID_TYPE, self._note) != self._note:
                raise ReadinessFailed(
                    "the store was created anew since it was opened; open it again"
                )
            for key, holder in holders.items():
                if holder == wanted[key]:
                    self._remember(key, holder)
                elif holder is not None:
                    self._forget()
                    raise NumberTaken

    async def _probe(
        self, scope: bytes, names: list[bytes], attempt: int, taken: set[int], register: bool
    ) -> dict[bytes, int]:
        """Try one hash of each name, and return the names that have found their numbers.

        `taken` has the numbers that unregistered names have borrowed so far.
        """
        numbers = [self._hash(scope, name, attempt) for name in names]
        keys = [note_key(scope, number) for number in numbers]
        holders = dict(zip(keys, await self._read(keys), strict=True))
        if register:
            free = {k: name for k, name in zip(keys, names, strict=True) if holders[k] is None}
            holders |= await self._put(free)
        found = {}
        for name, number, key in zip(names, numbers, keys, strict=True):
            if holders[key] == name:
                found[name] = number
                self._remember(key, name)
            elif holders[key] is None and number not in taken:
                found[name] = number
                taken.add(number)
        return found

    async def _read(self, keys: list[bytes]) -> list[bytes | None]:
        return list(await self._store.notes(keys)) if keys else []

    async def _put(
        self, values: dict[bytes, bytes], *, sync: bool = True
    ) -> dict[bytes, bytes | None]:
        """Store each note if it is absent. Returns what the notes hold afterwards."""
        if not values:
            return {}
        try:
            holders = await self._store.add_notes(values)
            if sync:
                await self._store.barrier()
        except OutcomeUnknown as error:  # the caller's own write has not begun
            raise Unavailable(f"an id could not be registered; try again: {error}") from error
        return dict(zip(values, holders, strict=True))

    def _hash(self, scope: bytes, name: bytes, attempt: int) -> int:
        digest = blake3(scope + attempt.to_bytes(4) + name, key=self._hash_key).digest(8)
        return int.from_bytes(digest) >> 1

    def _remember(self, key: bytes, name: bytes) -> None:
        if len(self._names) >= _CACHED:
            self._forget()
        self._names[key] = name
        self._numbers[key[:-_NUMBER_BYTES] + name] = int.from_bytes(key[-_NUMBER_BYTES:])

    def _forget(self) -> None:
        self._numbers, self._names, self.cache_token = {}, {}, object()


async def stored_id_type(store: MessageStore) -> type | None:
    """The store's type of id, or None if it is still empty. It writes nothing."""
    with unbroken():
        has_data = await _has_data(store)  # read this first, since the note is written before data
        (note,) = await store.notes([notes.ID_TYPE])
    return _decode_type(note)[0] if note is not None else int if has_data else None


async def fix_id_type(store: MessageStore, wanted: type) -> bytes:
    """Give the store this type of id, or raise if it has another. Returns the note."""
    with unbroken():
        (note,) = await store.notes([notes.ID_TYPE])
        while note is None:
            if wanted is int or await _has_data(store):
                note = _HEADS[int]
            else:
                note = _HEADS[wanted] + os.urandom(_HASH_KEY_BYTES)
            if not (await store.swap_notes([(notes.ID_TYPE, None, note)]))[0]:
                (note,) = await store.notes([notes.ID_TYPE])
    found, _ = _decode_type(note)
    if wanted is not found:
        raise ConfigError(
            f"this store was created with ids={found.__name__}, which can't change; "
            f"leave out ids=, or create another store for ids={wanted.__name__}"
        )
    return note


def _decode_type(note: bytes) -> tuple[type, bytes]:
    """Return the note's type of id, and its key for hashing names."""
    for id_type, head in _HEADS.items():
        key = note[len(head) :]
        if note.startswith(head) and len(key) == (0 if id_type is int else _HASH_KEY_BYTES):
            return id_type, key
    raise CorruptEntry("the store's type of id is damaged, or was written by a later version")


async def _has_data(store: MessageStore) -> bool:
    return await has_any(store.list_notes, store.list_conversations)


def note_key(scope: bytes, number: int) -> bytes:
    return scope + number.to_bytes(_NUMBER_BYTES)


def _name_keys(conversation: bytes, user: int | None) -> list[bytes]:
    tenant = tenant_of(conversation)
    scope = notes.name_scope(tenant, "group" if is_group(conversation) else "user")
    keys = [note_key(scope, number) for number in numbers_in_key(conversation)]
    return keys if user is None else [*keys, note_key(notes.name_scope(tenant, "user"), user)]


async def steps(items: Iterable[T]) -> AsyncIterator[list[T]]:
    """Yield the items a few thousand at a time, and let other tasks run in between."""
    rest = iter(items)
    while step := list(islice(rest, _STEP)):
        yield step
        if len(step) == _STEP:
            await asyncio.sleep(0)
