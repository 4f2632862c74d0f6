"""Reads the blocks that a C read lacks from their files, and puts them in the block cache."""

import struct
from typing import Any

from qim_store._native import ffi, lib
from qim_store.lsm._directory import Directory
from qim_store.lsm._version import Version

_SPAN = struct.Struct("=QQQ")  # a qim_miss: the file's number, the offset and the length


class Fetch:
    """One round of misses. Blocks that lie close together form a *span*, which is one read."""

    def __init__(self, directory: Directory, version: Version, reply: Any) -> None:
        self._directory = directory
        self._version = version
        self._handle = handle = ffi.gc(ffi.new("qim_fetch *"), lib.qim_fetch_release)
        lib.qim_fetch_plan(handle, reply)
        spans = ffi.buffer(handle.spans, _SPAN.size * handle.span_count)
        self._spans: list[tuple[int, int, int]] = list(_SPAN.iter_unpack(spans))  # not yet loaded

    def load_cached(self) -> bool:
        """Load spans that need no wait for the device. Returns whether that was all of them.

        It stops at the first span that needs the device, since most of the rest will too.
        """
        spans, runs = self._spans, self._version.runs
        while spans:
            number, offset, length = spans[-1]
            if (data := runs[number].file.read_cached(offset, length)) is None:
                return False
            self._decode(len(spans) - 1, data)
            spans.pop()
        return True

    def load_the_rest(self) -> None:
        """It blocks. Each span is decoded as it arrives, while the device works on the others."""
        spans, runs = self._spans, self._version.runs
        if len(spans) > 1:
            for number, offset, length in spans:
                runs[number].file.read_ahead(offset, length)
        for index, (number, offset, length) in enumerate(spans):
            self._decode(index, runs[number].file.read_all(offset, length))

    def pin(self) -> list[Any]:
        """Once all are loaded, put the blocks in the cache. Returns them, to be unpinned."""
        if lib.qim_fetch_cache(self._handle, self._version.cache):
            raise AssertionError("a span has not been loaded")
        blocks: list[Any] = ffi.unpack(self._handle.blocks, self._handle.block_count)
        return blocks

    def _decode(self, index: int, data: bytes) -> None:
        run = self._version.runs[self._spans[index][0]]
        if status := lib.qim_fetch_decode(self._handle, index, run.handle, data, len(data)):
            if status == lib.QIM_NO_MEMORY:
                raise MemoryError
            offset = self._handle.failed_offset
            raise self._directory.damaged(run.name, f"is damaged at byte {offset}")
