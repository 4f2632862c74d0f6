"""Lists the keys of a tree that is kept in order only in its runs."""

from typing import Any

import msgspec

from qim_store._native import ffi, lib
from qim_store.contracts._listing import open_token, seal_token
from qim_store.lsm._engine import Engine
from qim_store.lsm._version import Tree

_PAST_EVERY_KEY = b"\xff" * 251
_decode = msgspec.msgpack.Decoder(tuple[list[bytes]]).decode


async def page_of_keys(
    engine: Engine, tree: Tree, prefix: bytes, page_token: bytes | None, limit: int
) -> tuple[list[bytes], bytes | None]:
    """For keys that are never deleted."""
    low = max(prefix, open_token(page_token, bytes, prefix))
    if page_token is None:
        await engine.flush_written()
    request = msgspec.msgpack.encode([(low, prefix + _PAST_EVERY_KEY)])
    arguments = request, len(request), limit, False, True
    (keys,) = await engine.reader.call(_scan_runs, tree, False, _decode, *arguments)
    return keys, seal_token(keys[-1] + b"\0") if len(keys) == limit else None


def _scan_runs(view: Any, *arguments: Any) -> int:
    runs_only = ffi.new("qim_view *", view[0])
    runs_only.memtable_count = 0
    return int(lib.qim_scan(runs_only, *arguments))
