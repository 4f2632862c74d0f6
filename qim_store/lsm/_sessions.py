"""SessionStore on the engine."""

import asyncio
from collections.abc import Sequence

from qim_store.contracts import Backend, SessionStore
from qim_store.lsm import _keys
from qim_store.lsm._engine import Engine
from qim_store.lsm._version import Tree

_SESSION_PREFIX_BYTES = len(_keys.SESSION) + 8


def _read_key(conversation: bytes, user: int) -> bytes:
    return _keys.READ_POSITION + conversation + user.to_bytes(8)


def _checkpoint_key(shard: int) -> bytes:
    return _keys.PROJECTION_CHECKPOINT + shard.to_bytes(2)


class LsmSessionStore(SessionStore):
    def __init__(self, backend: Backend, engine: Engine) -> None:
        super().__init__(backend)
        self._engine = engine
        self._lock = asyncio.Lock()
        self._checkpoints: dict[int, int] = {}  # the latest, of the shards that have saved one

    async def update(
        self,
        *,
        joins: Sequence[tuple[bytes, bytes]] = (),
        reads: Sequence[tuple[bytes, int, int]] = (),
        checkpoint: tuple[int, int] | None = None,
    ) -> None:
        wanted: dict[bytes, int] = {}
        for conversation, user, seq in reads:
            key = _read_key(conversation, user)
            wanted[key] = max(seq, wanted.get(key, 0))
        await self._engine.admit()
        async with self._lock:
            stored = await self._numbers(list(wanted), latest=True) if wanted else ()
            rows: list[_keys.Row] = [
                (key, number.to_bytes(8), 0)
                for (key, number), before in zip(wanted.items(), stored, strict=True)
                if number > before
            ]
            if checkpoint is not None:
                shard, offset = checkpoint
                key = _checkpoint_key(shard)
                if shard not in self._checkpoints:
                    (self._checkpoints[shard],) = await self._numbers([key], latest=True)
                if offset > self._checkpoints[shard]:
                    rows.append((key, offset.to_bytes(8), 0))
            ops = [
                _keys.put_each(Tree.MESSAGES, _keys.SESSION, users, conversation, b"")
                for conversation, users in joins
            ]
            if rows or ops:
                self._engine.write(b"".join(ops) + _keys.put(Tree.STATE, rows))
            if checkpoint is not None:
                self._checkpoints[shard] = max(offset, self._checkpoints[shard])

    async def checkpoint(self, shard: int) -> int:
        return (await self._numbers([_checkpoint_key(shard)]))[0]

    async def conversations(
        self, tenant: int, user: int, after: bytes | None, limit: int
    ) -> Sequence[bytes]:
        own = _keys.SESSION + user.to_bytes(8)
        low = own + (tenant.to_bytes(8) if after is None else after + b"\0")
        span = low, own + tenant.to_bytes(8) + _keys.END
        (keys,) = await self._engine.reader.scan(Tree.MESSAGES, [span], limit, keys=True)
        return [key[_SESSION_PREFIX_BYTES:] for key in keys]

    async def read_positions(self, pairs: Sequence[tuple[bytes, int]]) -> Sequence[int]:
        return await self._numbers([_read_key(*pair) for pair in pairs])

    async def _numbers(self, keys: list[bytes], *, latest: bool = False) -> list[int]:
        values = await self._engine.reader.get(Tree.STATE, keys, latest=latest)
        return [0 if value is None else int.from_bytes(value) for value in values]
