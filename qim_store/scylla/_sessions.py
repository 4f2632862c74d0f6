"""SessionStore on CQL, with plain writes only.

Each row is kept twice. Sets and numbers here only grow, so a read takes the union of two sets, or
the higher of two numbers. That also serves for a row that version 0.1.0 wrote only once.
"""

from collections.abc import Sequence
from functools import partial

from qim_store.contracts import SessionStore
from qim_store.contracts.toolkit import tenant_of, unpack_users
from qim_store.scylla._cql import Row, ScyllaStore, Write
from qim_store.scylla._schema import RISING, both_stores
from qim_store.scylla._steps import each, in_steps, steps_by_key, together

_USERS_IN_A_STEP = 50  # ScyllaDB takes a hundred partitions in one statement
_FEW = 4  # users, who are not worth a request of their own

_JOIN = (
    "UPDATE $.user_conversation_state SET listed = true "
    "WHERE store {0} AND tenant = ? AND user {0} AND conversation = ?"
)
_JOIN_ONE, _JOIN_MANY = _JOIN.format("= ?"), _JOIN.format("IN ?")
_LIST = (
    "SELECT conversation FROM $.user_conversation_state "
    "WHERE store IN ? AND tenant = ? AND user = ? AND conversation > ? PER PARTITION LIMIT ?"
)
_POSITION = "WHERE store IN ? AND user = ? AND conversation"
_READ = f"UPDATE $.read_position {RISING} SET seq = ? {_POSITION} = ?"
_READS = f"SELECT conversation, seq FROM $.read_position {_POSITION} IN ?"
_SHARD = "WHERE store IN ? AND shard = ?"
_SAVE = f"UPDATE $.session_checkpoint {RISING} SET log_offset = ? {_SHARD}"
_CHECKPOINT = f"SELECT log_offset FROM $.session_checkpoint {_SHARD}"


class ScyllaSessionStore(ScyllaStore, SessionStore):
    async def update(
        self,
        *,
        joins: Sequence[tuple[bytes, bytes]] = (),
        reads: Sequence[tuple[bytes, int, int]] = (),
        checkpoint: tuple[int, int] | None = None,
    ) -> None:
        self.backend.check_open()
        stores = both_stores(self._cql)
        writes: list[Write] = [(_READ, (seq, stores, user, key)) for key, user, seq in reads]
        few: list[Row] = []
        for key, packed in joins:
            tenant, users = tenant_of(key), unpack_users(packed)
            if len(users) <= _FEW:
                few += [(store, tenant, user, key) for user in users for store in stores]
            else:
                steps = in_steps(users, _USERS_IN_A_STEP)
                writes += [(_JOIN_MANY, (stores, tenant, step, key)) for step in steps]
        await together(
            partial(self._cql.write_all, writes), partial(self._cql.write_small, _JOIN_ONE, few)
        )
        if checkpoint is not None:
            await self._cql.write(_SAVE, checkpoint[1], stores, checkpoint[0])

    async def checkpoint(self, shard: int) -> int:
        self.backend.check_open()
        rows = await self._cql.read(_CHECKPOINT, both_stores(self._cql), shard)
        return max((offset for (offset,) in rows), default=0)

    async def conversations(
        self, tenant: int, user: int, after: bytes | None, limit: int
    ) -> Sequence[bytes]:
        self.backend.check_open()
        stores = both_stores(self._cql)
        rows = await self._cql.read(_LIST, stores, tenant, user, after or b"\0", limit)
        return sorted({key for (key,) in rows})[:limit]

    async def read_positions(self, pairs: Sequence[tuple[bytes, int]]) -> Sequence[int]:
        self.backend.check_open()
        asks = steps_by_key((user, conversation) for conversation, user in set(pairs))
        answers = await each(lambda ask: self._cql.read(_READS, both_stores(self._cql), *ask), asks)
        found = {
            (conversation, user): seq
            for (user, _), rows in zip(asks, answers, strict=True)
            for conversation, seq in sorted(rows)  # the higher copy comes last
        }
        return [found.get(pair, 0) for pair in pairs]
