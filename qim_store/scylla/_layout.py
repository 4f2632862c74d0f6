"""A store's own row, which says what it is, and in which format.

The format is the store's and not the keyspace's, since the stores of one keyspace may be upgraded
at different times. Format 2 has the rows of format 1, and marks a store that version 0.1.0 must
keep out of. `_registry.py` decides when to raise it.
"""

from msgspec.structs import astuple

from qim_store.contracts.toolkit import Codec, Record, encode_record
from qim_store.scylla._cql import Cql
from qim_store.scylla._registers import Registers, TwoVersions


class Layout(Record, frozen=True, tag=2):
    identity: bytes  # its first 8 bytes are the store's number, in every partition key
    shards: int
    datacenter: str  # conditional writes are in order only within one


class FirstLayout(Layout, frozen=True, tag=1):
    """Format 1, which version 0.1.0 may be using too."""


_LAYOUTS: Codec[Layout] = TwoVersions(FirstLayout, Layout)


class StoreRow:
    def __init__(self, cql: Cql) -> None:
        self._rows = Registers(cql, "store", store="0")  # it is found before the store's number is
        self._name = cql.settings.prefix.encode()

    async def read(self) -> Layout | None:
        stored = (await self._rows.read(self._name)).value
        return None if stored is None else _LAYOUTS.one(stored)

    async def create(self, layout: Layout) -> Layout:
        """Returns the layout that stands, which is another process's if that got there first."""
        cell = await self._rows.read(self._name)
        if cell.value is None:
            _, cell = await self._rows.swap(self._name, cell, encode_record(layout))
        return _LAYOUTS.one(cell.value or b"")

    async def raise_format(self) -> None:
        cell = await self._rows.read(self._name)
        if cell.value is not None and isinstance(first := _LAYOUTS.one(cell.value), FirstLayout):
            await self._rows.swap(self._name, cell, encode_record(Layout(*astuple(first))))
