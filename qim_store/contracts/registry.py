"""The ShardRegistry contract: leases on jobs, and *facts*, which are small named values."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from msgspec import Struct

from qim_store.contracts.backend import Backend, Store


class Lease(Struct, frozen=True):
    name: str
    owner: bytes
    epoch: int  # rises whenever the lease changes hands


class ShardRegistry(Store, ABC):
    """A lease only avoids duplicate work. Safety comes from fences and idempotent writes."""

    @abstractmethod
    async def acquire(self, name: str, owner: bytes, ttl_s: float) -> Lease | None:
        """Take or renew a lease. None while another owner's has not run out."""

    @abstractmethod
    async def release(self, lease: Lease) -> None:
        """Does nothing unless the lease is still this one."""

    @abstractmethod
    async def leases(self, names: Sequence[str]) -> Sequence[Lease | None]:
        """Who holds each now: None if it was released, or has run out. Changes nothing."""

    @abstractmethod
    async def fact(self, name: str) -> bytes | None:
        """The latest value of a fact, or None if it is not set."""

    @abstractmethod
    async def swap_fact(self, name: str, expected: bytes | None, value: bytes) -> bool:
        """Compare and set. Durable on return."""

    async def acquire_many(
        self, names: Sequence[str], owner: bytes, ttl_s: float
    ) -> Sequence[Lease | None]:
        """`acquire` for each. After a failure or cancellation, any of them may be held."""
        return [await self.acquire(name, owner, ttl_s) for name in names]

    async def attend(self, owner: bytes, ttl_s: float) -> Sequence[bytes]:
        """A heartbeat: count `owner` as live for so long, or as gone if 0. Returns the live owners.

        The live owners share the leases out between them. With this default each sees only itself,
        so whoever asks for a lease first keeps it.
        """
        self.backend.check_open()
        return [owner] if ttl_s else []

    async def admits_older_versions(self) -> bool:
        """Whether a process of version 0.1.0 could be using the store now.

        That version changes messages without marking conversation lists as outdated. So while
        this is True, they are worked out afresh at every call. Answering False must be cheap.
        """
        return False

    async def fix_fact(self, name: str, value: bytes) -> bytes:
        """Set a fact that never changes, unless it is set. Returns the value that stands."""
        stored = await self.fact(name)
        if stored is None and not await self.swap_fact(name, None, value):
            stored = await self.fact(name)
        return value if stored is None else stored


class LocalRegistry(ShardRegistry, ABC):
    """Leases for a backend that one process has to itself: they end with the process."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._leases: dict[str, tuple[Lease, float]] = {}
        self._epoch = 0
        self._epoch_lock = asyncio.Lock()

    async def acquire(self, name: str, owner: bytes, ttl_s: float) -> Lease | None:
        self.backend.check_open()
        epoch = await self._next_epoch()
        lease, deadline = self._leases.get(name, (None, 0.0))
        if lease is None or lease.owner != owner:
            if time.monotonic() < deadline:
                return None
            lease = Lease(name, owner, epoch)
        self._leases[name] = lease, time.monotonic() + ttl_s
        return lease

    async def release(self, lease: Lease) -> None:
        self.backend.check_open()
        if lease.name in self._leases and self._leases[lease.name][0] == lease:
            del self._leases[lease.name]

    async def leases(self, names: Sequence[str]) -> Sequence[Lease | None]:
        self.backend.check_open()
        held = (self._leases.get(name, (None, 0.0)) for name in names)
        return [lease if time.monotonic() < deadline else None for lease, deadline in held]

    async def _next_epoch(self) -> int:
        # The high bits count the store's opens, so epochs keep rising with no write per lease.
        async with self._epoch_lock:
            if not self._epoch:
                stored = await self.fact("opens")
                opens = int.from_bytes(stored or b"") + 1
                await self.swap_fact("opens", stored, opens.to_bytes(4))
                self._epoch = opens << 32
        self._epoch += 1
        return self._epoch
