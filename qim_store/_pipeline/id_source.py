"""Gives this handle a writer id, and keeps its clock inside a stored window."""

import asyncio
import os
from collections.abc import Callable

from qim_store._model.constants import HLC_WINDOW_MS
from qim_store._model.errors import Unavailable
from qim_store._model.hlc import RANDOM_BYTES, WRITER_ID_LIMIT, HybridClock, writer_name
from qim_store._model.records import CLOCK_WINDOWS, ClockWindow, encode
from qim_store._pipeline.sharing import for_each
from qim_store.contracts import Lease, ShardRegistry

_REGION_ID = 0
_LEASE_TTL_S = 2 * HLC_WINDOW_MS / 1000
_ATTEMPTS = 8
_WRITERS_IN_A_STEP = 16


async def clock_windows(registry: ShardRegistry) -> dict[str, bytes]:
    """Each stored window, by its writer's name."""
    found: dict[str, bytes] = {}
    # Writers take the lowest free id, but one may have died before it stored a window.
    for start in range(0, WRITER_ID_LIMIT, _WRITERS_IN_A_STEP):
        names = list(map(writer_name, range(start, start + _WRITERS_IN_A_STEP)))
        values = await for_each(registry.fact, names)
        if not any(values):
            break
        found |= {name: value for name, value in zip(names, values, strict=True) if value}
    return found


class IdSource:
    """Windows are stored by compare-and-set, so even two holders of one writer id never overlap."""

    def __init__(self, registry: ShardRegistry, owner: bytes, now_ms: Callable[[], int]) -> None:
        self._registry = registry
        self._owner = owner
        self._now_ms = now_ms
        self._lock = asyncio.Lock()
        self._writer: tuple[Lease, HybridClock] | None = None
        self._stored: bytes | None = None

    async def ready(self) -> tuple[int, Callable[[], bytes]]:
        """The time now, and a function that makes ids."""
        if self._writer is not None:
            now_ms, clock = self._now_ms(), self._writer[1]
            clock.observe(now_ms)
            if clock.window_to_store() is None:
                return now_ms, clock.next_id
        async with self._lock:
            for _ in range(_ATTEMPTS):
                lease, clock = self._writer = self._writer or await self._become_writer()
                now_ms = self._now_ms()
                clock.observe(now_ms)
                window = clock.window_to_store()
                if window is None:
                    return now_ms, clock.next_id
                renewed = await self._registry.acquire(lease.name, self._owner, _LEASE_TTL_S)
                if renewed is not None and await self._store(lease, window):
                    clock.stored(window)
                    return now_ms, clock.next_id
                self._writer = None
        raise Unavailable("other writers keep taking this one's id; try again")

    async def forget_wall_time(self) -> None:
        """Accept the clock as it is. Windows keep their ends, so ids still never repeat."""
        for name, stored in (await clock_windows(self._registry)).items():
            window = ClockWindow(CLOCK_WINDOWS.one(stored).end_ms)
            await self._registry.swap_fact(name, stored, encode(window))

    async def close(self) -> None:
        if self._writer is not None:
            (lease, clock), self._writer = self._writer, None
            await self._store(lease, clock.surrender())
            await self._registry.release(lease)

    async def _become_writer(self) -> tuple[Lease, HybridClock]:
        for writer_id in range(WRITER_ID_LIMIT):
            lease = await self._registry.acquire(writer_name(writer_id), self._owner, _LEASE_TTL_S)
            if lease is not None:
                self._stored = await self._registry.fact(lease.name)
                window = CLOCK_WINDOWS.one(self._stored) if self._stored else ClockWindow()
                return lease, HybridClock(_REGION_ID, writer_id, window, os.urandom(RANDOM_BYTES))
        raise Unavailable(f"all {WRITER_ID_LIMIT:,} writer ids are in use; close some handles")

    async def _store(self, lease: Lease, window: ClockWindow) -> bool:
        value = encode(window)
        swapped = await self._registry.swap_fact(lease.name, self._stored, value)
        if swapped:
            self._stored = value
        return swapped
