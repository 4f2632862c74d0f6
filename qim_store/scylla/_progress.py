"""The progress of finished dispatches, filed a batch at a time.

A batch's progress is one row, and each dispatch id points to it. Ids are looked up, and pointers
written, a hundred to a statement.
"""

import os
from collections.abc import Mapping, Sequence

from qim_store._model.constants import DISPATCH_PROGRESS_RETENTION_MILLIS
from qim_store._model.records import Codec, Record, encode
from qim_store._model.shard_state import Progress
from qim_store.scylla._cql import STORE, Cql, Write, each, in_steps

# Progress is forgotten after one or two replay windows, unless nothing runs for as long again.
TTL_S = 3 * DISPATCH_PROGRESS_RETENTION_MILLIS // 1000

_IDS = f"WHERE store = {STORE} AND shard = ? AND dispatch_id IN ?"
_POINT = f"UPDATE $.dispatch_progress USING TTL {TTL_S} SET filed = true {_IDS} AND filing = ?"
_POINTERS = f"SELECT filing FROM $.dispatch_progress {_IDS}"
_BATCH = f"WHERE store = {STORE} AND filing = ?"
_PUT = f"UPDATE $.dispatch_batch USING TTL {TTL_S} SET progress = ? {_BATCH}"
_GET = f"SELECT progress FROM $.dispatch_batch {_BATCH}"


class Filed(Record, frozen=True):
    progress: Mapping[bytes, Progress]


_FILED = Codec(Filed)


def filing(shard: int, progress: Mapping[bytes, Progress]) -> list[Write]:
    if not progress:
        return []
    batch = os.urandom(12)
    pointers = [(_POINT, (shard, step, batch)) for step in in_steps(list(progress))]
    return [(_PUT, (encode(Filed(progress)), batch)), *pointers]


async def look_up(
    cql: Cql, shard: int, names: Sequence[bytes], begun_seq: int
) -> dict[bytes, Progress]:
    """Progress beyond `begun_seq` is from a batch that never landed, and does not count."""
    wanted = set(names)
    pointers = await each(lambda step: cql.read(_POINTERS, shard, step), in_steps(list(wanted)))
    batches = await each(lambda row: cql.read(_GET, *row), {r for rows in pointers for r in rows})
    found: dict[bytes, Progress] = {}
    for filed in _FILED.many(row[0] for rows in batches for row in rows):
        for name in wanted & filed.progress.keys():
            latest = found[name].observed_seq if name in found else 0
            if latest < filed.progress[name].observed_seq <= begun_seq:
                found[name] = filed.progress[name]
    return found
