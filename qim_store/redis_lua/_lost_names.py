"""Keeps `accept-loss` from accepting a loss of the notes that say who is who."""

from collections.abc import AsyncIterator, Mapping

from qim_store import CorruptEntry
from qim_store.contracts.toolkit import ID_TYPE_NOTE, INT_IDS, NAME_NOTE, numbers_in_key
from qim_store.redis_lua._placement import unit_of
from qim_store.redis_lua._server import Server

_STEP = 512
_LEAST_HASH = 1 << 32  # a name's number is a hash of 63 bits, so it is hardly ever below this

Buckets = Mapping[bytes, Server]  # by how the names of a commit bucket's keys start


async def check_none_lost(root: bytes, buckets: Buckets) -> None:
    """Raise CorruptEntry if notes are missing from a store that may have str or UUID ids."""
    lost = {}
    for start, server in buckets.items():
        count = int(await server.command("HGET", start + b"counts", "notes") or 0)
        lost[start] = max(0, count - await server.command("HLEN", start + b"notes"))
    if not any(lost.values()):
        return
    home = root + unit_of(ID_TYPE_NOTE) + b"/"
    id_type = await buckets[home].command("HGET", home + b"notes", ID_TYPE_NOTE)
    if id_type == INT_IDS or (id_type is None and await _has_int_ids(buckets, sum(lost.values()))):
        return
    has = "may have" if id_type is None else "has"
    raise CorruptEntry(
        f"this store has lost notes, and it {has} str or UUID ids, which are kept in notes. "
        "Without them, users would lose their conversations, so nothing was changed. Restore the "
        "store from a backup"
    )


async def _has_int_ids(buckets: Buckets, lost_notes: int) -> bool:
    """For a store with no note of its type of id. Any other has a name for each of its numbers."""
    async for key in _fields(buckets, b"notes"):
        if key.startswith(NAME_NOTE):
            return False
    numbers = set[int]()
    async for key in _fields(buckets, b"heads"):
        numbers.update(own := numbers_in_key(key))
        if min(own) < _LEAST_HASH or len(numbers) >= lost_notes:  # its type's note is lost too
            return True
    return not numbers


async def _fields(buckets: Buckets, name: bytes) -> AsyncIterator[bytes]:
    for start, server in buckets.items():
        cursor = None
        while cursor != b"0":
            cursor, found = await server.command("HSCAN", start + name, cursor or 0, "COUNT", _STEP)
            for field in found[::2]:
                yield field
