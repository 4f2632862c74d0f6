"""Puts ids in place of the numbers in a result, and keeps the ids that it has met for the next.

It finds the numbers by the annotations of `_base/id_types.py`.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, get_args

from msgspec.structs import fields, replace

from qim_store._base.errors import QimError
from qim_store._base.id_types import Id, IdRole
from qim_store._base.results import Result, id_fields
from qim_store._formats import id_encoding, ids, notes
from qim_store._formats.notes import IdKind
from qim_store._messenger.named_ids.names import Names
from qim_store._read.naming import Naming

NamesByKind = Mapping[IdKind, Mapping[int, bytes]]

KINDS: tuple[IdKind, ...] = ("user", "group")
_KEPT_MAX = 65_536  # ids, over all tenants
_TENANT_WEIGHT = 16  # a tenant's empty tables take as much memory as this many ids
_NO_NAMES: NamesByKind = {kind: {} for kind in KINDS}


class _Table:
    """Some ids, each ready to go into a result."""

    def __init__(self) -> None:
        self.ids: dict[IdKind, dict[int, Id]] = {kind: {} for kind in KINDS}
        self.conversations: dict[str, str] = {}  # by the id that has numbers
        users = self.ids["user"]
        self._by_role: dict[IdRole, Callable[[Any], Any]] = {
            IdRole.USER: users.__getitem__,
            IdRole.GROUP: self.ids["group"].__getitem__,
            IdRole.CONVERSATION: self.conversations.__getitem__,
            IdRole.USERS: lambda numbers: type(numbers)(map(users.__getitem__, numbers)),
            IdRole.USER_KEYS: lambda values: {users[own]: value for own, value in values.items()},
        }

    def translated(self, value: Any, role: IdRole | None) -> Any:
        """The value with ids for its numbers. Raises KeyError if one is not here."""
        if role is not None:
            return None if value is None else self._by_role[role](value)
        if isinstance(value, list):
            return [self.translated(item, None) for item in value]
        if not isinstance(value, Result) or not (holders := _fields_with_ids(type(value))):
            return value
        changed = {}
        for name, inner in holders:
            if (own := getattr(value, name)) is not None:
                changed[name] = self._by_role[inner](own) if inner else self.translated(own, None)
        return replace(value, **changed)


class TenantIds(Naming):
    """One tenant's registered ids, as far as calls have needed them."""

    def __init__(self, names: Names, tenant: int, count_kept: Callable[[int], None]) -> None:
        self._names = names
        self.tenant = tenant
        self._count_kept = count_kept
        self.scopes = {kind: notes.name_scope(tenant, kind) for kind in KINDS}
        self._table = _Table()
        self._by_key: dict[bytes, str] = {}
        self.user_numbers: dict[Id, int] = {}  # this and the next are for arguments
        self.keys: dict[str, bytes] = {}  # by conversation
        self.conversation_id = self._by_key.get
        self.user_id = self._table.ids["user"].get

    def numbered(self, arguments: tuple[Any, ...], id_count: int) -> tuple[Any, ...] | None:
        """Arguments that start with a user, and then perhaps a conversation, with their numbers.

        None if one of those is missing, wrong or not registered, or if it takes a read to tell.
        """
        if len(arguments) < id_count or type(arguments[0]) is not self._names.id_type:
            return None
        user: Any = arguments[0]
        number = self.user_numbers.get(user)
        if number is None and (number := self._user_number(user)) is None:
            return None
        if id_count == 1:
            return number, *arguments[1:]
        if type(conversation := arguments[1]) is not str:
            return None
        key = self.keys.get(conversation) or self._key(conversation)
        return None if key is None else (number, ids.conversation_id(key), *arguments[2:])

    def keep_user(self, user: Id, number: int) -> None:
        if user not in self.user_numbers:
            self.user_numbers[user] = number
            self._count_kept(1)

    def keep_key(self, conversation: str, key: bytes) -> None:
        if conversation not in self.keys:
            self.keys[conversation] = key
            self._count_kept(1)

    async def outward(
        self,
        value: Any,
        role: IdRole | None = None,
        given: NamesByKind = _NO_NAMES,
        *,
        are_registered: bool = True,
    ) -> Any:
        """`given` has the names that the call itself brought, which may have borrowed numbers."""
        if are_registered:
            try:
                return self._table.translated(value, role)
            except KeyError:
                pass
        table = await self._table_for(value, role, given)
        if are_registered:
            self._keep(table)
        return table.translated(value, role)

    def _user_number(self, user: Id) -> int | None:
        try:
            name = id_encoding.name_of(self._names.id_type, "user", user)
        except QimError:
            return None
        if (number := self._names.cached_number(self.scopes["user"], name)) is not None:
            self.keep_user(user, number)
        return number

    def _key(self, conversation: str) -> bytes | None:
        try:
            names = id_encoding.decode(self._names.id_type, conversation)
        except QimError:
            return None
        scope = self.scopes["group" if len(names) == 1 else "user"]
        numbers: list[Any] = [self._names.cached_number(scope, name) for name in names]
        if None in numbers:
            return None
        self.keep_key(conversation, key := ids.key_of(self.tenant, numbers))
        return key

    async def _table_for(self, value: Any, role: IdRole | None, given: NamesByKind) -> _Table:
        wanted: dict[IdKind, set[int]] = {kind: set() for kind in KINDS}
        conversations: dict[str, tuple[IdKind, list[int]]] = {}
        for own, own_role in _ids_in(value, role):
            if own_role is IdRole.CONVERSATION:
                conversations[own] = kind, numbers = conversations.get(own) or _parts(own)
                wanted[kind].update(numbers)
            elif own_role is IdRole.USER or own_role is IdRole.GROUP:
                wanted["user" if own_role is IdRole.USER else "group"].add(own)
            else:
                wanted["user"].update(own)
        table, id_type, names = _Table(), self._names.id_type, dict[IdKind, dict[int, bytes]]()
        for kind, own_numbers in wanted.items():
            found = names[kind] = {n: given[kind][n] for n in own_numbers.intersection(given[kind])}
            if missing := own_numbers.difference(found):
                found |= await self._names.look_up(self.scopes[kind], missing)
            table.ids[kind].update((n, id_encoding.id_of(id_type, own)) for n, own in found.items())
        for numbered, (kind, numbers) in conversations.items():
            parts = map(names[kind].__getitem__, numbers)
            table.conversations[numbered] = id_encoding.encode(id_type, *parts)
        return table

    def _keep(self, table: _Table) -> None:
        before = self._size()
        for kind in KINDS:
            self._table.ids[kind].update(table.ids[kind])
        self._table.conversations.update(table.conversations)
        for numbered, conversation in table.conversations.items():
            self._by_key[ids.parse_conversation(self.tenant, numbered)] = conversation
        self._count_kept(self._size() - before)

    def _size(self) -> int:
        return len(self._by_key) + sum(map(len, self._table.ids.values()))


class KnownIds:
    """Each tenant's ids. They are dropped when there are too many, and whenever `names` forgets."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self._start_again()

    def of(self, tenant: int) -> TenantIds:
        if self._cache_token is not self.names.cache_token:
            self._start_again()
        if (own := self._tenants.get(tenant)) is None:
            self._count_kept(_TENANT_WEIGHT)
            own = self._tenants[tenant] = TenantIds(self.names, tenant, self._count_kept)
        return own

    def _count_kept(self, count: int) -> None:
        self._kept += count
        if self._kept > _KEPT_MAX:
            self._start_again()

    def _start_again(self) -> None:
        self._tenants: dict[int, TenantIds] = {}
        self._kept = 0
        self._cache_token = self.names.cache_token


def _ids_in(value: Any, role: IdRole | None) -> Iterator[tuple[Any, IdRole]]:
    """Yield the parts of a value that have a role. A result or a list has none."""
    if value is None:
        return
    if role is not None:
        yield value, role
    elif isinstance(value, list):
        for item in value:
            yield from _ids_in(item, None)
    elif isinstance(value, Result):
        for field, inner in _fields_with_ids(type(value)):
            yield from _ids_in(getattr(value, field), inner)


@cache
def _fields_with_ids(result: type[Result]) -> tuple[tuple[str, IdRole | None], ...]:
    """The fields that have ids. The role is None for a field that holds other results with ids."""
    holders = [(field.name, None) for field in fields(result) if _holds_ids(field.type)]
    return (*id_fields(result).items(), *holders)


def _holds_ids(annotation: Any) -> bool:
    if inner := get_args(annotation):
        return any(map(_holds_ids, inner))
    is_result = isinstance(annotation, type) and issubclass(annotation, Result)
    return is_result and bool(_fields_with_ids(annotation))


def _parts(conversation: str) -> tuple[IdKind, list[int]]:
    letter, *numbers = conversation.split("_")
    return "group" if letter == "g" else "user", list(map(int, numbers))
