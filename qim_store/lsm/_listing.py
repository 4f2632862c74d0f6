"""Lists the keys of a tree that is kept in order only in its runs."""

import asyncio
from typing import Any

import msgspec

from qim_store._model.errors import Unavailable
from qim_store._native import ffi, lib
from qim_store.contracts._listing import open_token, seal_token
from qim_store.lsm import _keys
from qim_store.lsm._engine import Engine
from qim_store.lsm._version import Tree

_POLL_S = 0.005
_decode = msgspec.msgpack.Decoder(tuple[list[bytes]]).decode


async def page_of_keys(
    engine: Engine, tree: Tree, prefix: bytes, page_token: bytes | None, limit: int
) -> tuple[list[bytes], bytes | None]:
    """For keys that are never deleted."""
    low = max(prefix, open_token(page_token, bytes, prefix))
    if page_token is None:
        await _flush(engine)
    request = msgspec.msgpack.encode([(low, prefix + _keys.END)])
    arguments = request, len(request), limit, False, True
    (keys,) = await engine.reader.call(_scan_runs, tree, False, _decode, *arguments)
    return keys, seal_token(keys[-1] + b"\0") if len(keys) == limit else None


async def _flush(engine: Engine) -> None:
    """Unlike the engine's own, it waits for no merge: under load, those never end."""
    await engine.admit()
    writer = engine.writer
    written = [table for table in engine.catalog.version.memtables if table.size]
    while any(table in engine.catalog.version.memtables for table in written):
        if writer.memtable in written:  # again and again, while too many wait to be flushed
            writer.freeze()
            await writer.barrier()
        writer.check_writable()
        if (error := engine.maintenance.error) is not None:
            raise Unavailable(f"the store can't be listed until it can flush: {error}") from error
        await asyncio.sleep(_POLL_S)


def _scan_runs(view: Any, *arguments: Any) -> int:
    runs_only = ffi.new("qim_view *", view[0])
    runs_only.memtable_count = 0
    return int(lib.qim_scan(runs_only, *arguments))
