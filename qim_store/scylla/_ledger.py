"""The ledger: the id of every dispatch that a shard has taken, kept for ever.

Dispatch progress is forgotten after a while, and a row of it can be lost. The ledger recognizes a
repeat even then. It is ordered by the time in each event's id, which a repeat shares with its
original. So a batch of new events adds one row, and its lookup reads only the newest few.

A row also names the filing that has its dispatches' progress, which spares them a pointer each. So
it is kept twice, in two partitions that each statement names together.

A conversation's highest version would be smaller, but would not do: read and inbox events have no
version, and a restore of the messages hands out the same versions again.
"""

import secrets
from collections.abc import Iterable, Mapping, Sequence

from qim_store import CorruptEntry
from qim_store.contracts import CommitEvent, Delivery
from qim_store.contracts.toolkit import Codec, Record, encode_record
from qim_store.scylla._cql import Cql, Write
from qim_store.scylla._schema import shadow_store
from qim_store.scylla._steps import each, steps_by_key

_ID_TIME_BYTES = 6  # an event's id starts with a count of milliseconds
_PARTITION_BITS = 22  # of that count, so a partition holds 70 minutes
_SLOT_BITS = 12  # no row spans two slots of 4 seconds, so a lookup ends with its slot
_RANDOM_BITS = 63 - _PARTITION_BITS  # they tell apart the rows of one millisecond
_IDS_IN_A_ROW = 4_096

# The tables of dispatch progress drop whole files as they expire, so a lasting row can't be there.
_BOTH = "WHERE store = ? AND tenant = ? AND user IN (?, ?)"
_PUT = f"UPDATE $.mailbox_retention_bucket SET proof = ? {_BOTH} AND bucket = ?"
_GET = f"SELECT proof FROM $.mailbox_retention_bucket {_BOTH} AND bucket >= ? AND bucket <= ?"


class Taken(Record, frozen=True):
    """Dispatches of one batch. They count only if the shard reached `through_seq` in `bucket`."""

    bucket: int
    through_seq: int
    dispatch_ids: list[bytes]
    filing: bytes = b""  # empty for those taken step by step, which get pointers


_TAKEN = Codec(Taken)
_EVENTS = Codec(CommitEvent)


def event_times(deliveries: Iterable[Delivery]) -> dict[bytes, int]:
    """By dispatch id. The contract takes any payload, and one that is no event is left out."""
    times = {}
    for delivery in deliveries:
        try:
            event = _EVENTS.one(delivery.payload)
        except CorruptEntry:
            continue
        times[delivery.dispatch_id] = time_of(event.event_id)
    return times


def time_of(event_id: bytes) -> int:
    return int.from_bytes(event_id[:_ID_TIME_BYTES])


class Ledger:
    def __init__(self, cql: Cql, shard: int) -> None:
        self._cql = cql
        self._shard = shard

    def adding(
        self, times: Mapping[bytes, int], bucket: int, through_seq: int, filing: bytes
    ) -> list[Write]:
        """The writes that record these dispatches. A row is keyed by the latest of its times."""
        writes: list[Write] = []
        for _, names in _by_slot(times):
            latest = max(map(times.__getitem__, names))
            key = _first_key(latest) | secrets.randbits(_RANDOM_BITS)
            row = encode_record(Taken(bucket, through_seq, names, filing))
            writes.append((_PUT, (row, *self._partitions(latest), key)))
        return writes

    async def look_up(self, times: Mapping[bytes, int]) -> list[Taken]:
        """Every row that may have one of these dispatches, including those of failed batches."""

        async def read(names: Sequence[bytes]) -> list[Taken]:
            earliest = min(map(times.__getitem__, names))
            last_key = _first_key(earliest | (1 << _SLOT_BITS) - 1) | (1 << _RANDOM_BITS) - 1
            keys = _first_key(earliest), last_key
            rows = await self._cql.read(_GET, *self._partitions(earliest), *keys)
            return _TAKEN.many({row for (row,) in rows})

        found = await each(read, [names for _, names in _by_slot(times)])
        return [row for rows in found for row in rows]

    def _partitions(self, time: int) -> tuple[int, int, int, int]:
        period = time >> _PARTITION_BITS
        return shadow_store(self._cql), self._shard, period, ~period


def _by_slot(times: Mapping[bytes, int]) -> list[tuple[int, list[bytes]]]:
    return steps_by_key(((time >> _SLOT_BITS, name) for name, time in times.items()), _IDS_IN_A_ROW)


def _first_key(time: int) -> int:
    return time % (1 << _PARTITION_BITS) << _RANDOM_BITS
