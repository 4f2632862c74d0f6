"""Where each closed bucket ends. What was written to it beyond that is from a failed batch."""

from collections import OrderedDict
from collections.abc import Iterable

from qim_store.scylla._buckets import Bucket
from qim_store.scylla._cql import STORE, Cql
from qim_store.scylla._schema import RISING
from qim_store.scylla._steps import each, in_steps

_KEPT = 4_096

_SHARD = f"WHERE store = {STORE} AND shard = ? AND bucket"
_PUT = f"UPDATE $.mailbox_bucket {RISING} SET through_seq = ? {_SHARD} = ?"
_GET = f"SELECT bucket, through_seq FROM $.mailbox_bucket {_SHARD} IN ?"


class Cutoffs:
    def __init__(self, cql: Cql, shard: int) -> None:
        self._cql = cql
        self._shard = shard
        self._known: OrderedDict[int, int] = OrderedDict()

    async def put(self, closing: Bucket, begun_seq: int) -> None:
        """Before the swap that closes it. One that loses leaves a lower value, which gives way."""
        await self._cql.write(_PUT, begun_seq, self._shard, closing.number)

    async def of(self, numbers: Iterable[int], open_bucket: Bucket | None) -> dict[int, int]:
        """For those that were closed before `open_bucket`, unless the shard's row was wiped."""
        closed = {number for number in numbers if open_bucket and number < open_bucket.number}
        found = {number: self._known[number] for number in closed if number in self._known}
        steps = in_steps(list(closed - found.keys()))
        for rows in await each(lambda step: self._cql.read(_GET, self._shard, step), steps):
            found.update(rows)
            self._known.update(rows)
        while len(self._known) > _KEPT:
            self._known.popitem(last=False)
        return found
