"""One mailbox shard's state in the engine: the latest, what readers may see, and its expiry."""

import asyncio
import struct
from functools import partial

from msgspec.structs import replace

from qim_store._model import ids
from qim_store._model.records import encode
from qim_store._model.shard_state import ShardState
from qim_store.lsm import _keys
from qim_store.lsm._engine import Engine
from qim_store.lsm._version import Tree

_ARRIVAL = struct.Struct(">QQ")  # a time, and the last mailbox_seq begun by then


def state_key(shard: int) -> bytes:
    return _keys.SHARD_STATE + shard.to_bytes(2)


class Shard:
    def __init__(self, engine: Engine, number: int, state: ShardState) -> None:
        self.number = number
        self.lock = asyncio.Lock()  # held from reading a dispatch's progress to writing it
        self.latest = state
        self.next_expiry_ms = 0  # nothing unexpired arrived before this
        self._engine = engine
        self._expired_seq = state.expired_seq
        self._arrivals = _keys.ARRIVAL_PARTITIONS + number
        self._retired = (0, 0)
        self._visible: tuple[list[int], int] | None = None
        self._show(state)

    def write(self, state: ShardState, ops: bytes = b"") -> None:
        """Store the state together with `ops`. Readers get it once it is durable."""
        if state.expired_seq != self._expired_seq:
            state = replace(state, expired_seq=self._expired_seq)
        ops += _keys.put(Tree.STATE, [(state_key(self.number), encode(state), 0)])
        if state.begun_offset > self.latest.begun_offset:
            seq = ids.mailbox_seq(state.shard_epoch, state.begun_offset)
            key = _keys.numbered(self._arrivals, state.arrived_ms)
            ops += _keys.put(Tree.LOGS, [(key, _ARRIVAL.pack(state.arrived_ms, seq), seq)])
            self.next_expiry_ms = min(self.next_expiry_ms, state.arrived_ms)
        self._engine.write(ops, partial(self._show, state), last=True)
        self.latest = state

    def visible(self) -> tuple[list[int], int]:
        """By lane, the position that readers may see through; and the expiry horizon."""
        if self._visible is None:
            seqs = self.durable.visible_seqs()
            self._visible = seqs, min(self._expired_seq, *seqs)
        return self._visible

    async def expire(self, cutoff_ms: int, now_ms: int) -> None:
        """Move the horizon over all that arrived by the cutoff."""
        scan = partial(self._engine.reader.scan, Tree.LOGS, limit=1, latest=True)
        edge = _keys.numbered(self._arrivals, cutoff_ms + 1)
        (expired,) = await scan([(edge[:2], edge)], backward=True)
        (kept,) = await scan([(edge, edge[:2] + _keys.END)])
        self.next_expiry_ms = _ARRIVAL.unpack(kept[0])[0] if kept else now_ms
        if expired:
            self._expired_seq = max(self._expired_seq, _ARRIVAL.unpack(expired[0])[1])
            self._visible = None

    def store_horizon(self) -> None:
        """Merges may drop entries only once no reopening, on any clock, could show them again."""
        if self._expired_seq > self.latest.expired_seq:
            self.write(self.latest)

    def _show(self, state: ShardState) -> None:
        self.durable = state
        self._visible = None
        if (state.expired_seq, state.forgotten_seq) != self._retired:
            horizon, retire = state.horizon(), self._engine.catalog.retire_stamps
            retire(Tree.POSTINGS, self.number, horizon)
            retire(Tree.PAYLOADS, self.number, horizon)
            retire(Tree.LOGS, self._arrivals, horizon)
            retire(Tree.PROGRESS, self.number, state.forgotten_seq)
            self._retired = horizon, state.forgotten_seq
