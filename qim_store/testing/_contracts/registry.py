"""The ShardRegistry contract. Leases run on real time, so only the shortest is waited for."""

import asyncio

from qim_store.contracts import Lease, ShardRegistry
from qim_store.testing._contracts._drivers import ContractSuite, Storage

_LONG_S = 3_600.0
_SHORT_S = 0.01


async def _take(registry: ShardRegistry, owner: bytes, ttl_s: float = _LONG_S) -> Lease:
    lease = await registry.acquire("job", owner, ttl_s)
    assert lease is not None
    assert (lease.name, lease.owner) == ("job", owner)
    return lease


async def _outwait(registry: ShardRegistry, name: str, owner: bytes) -> Lease:
    while (lease := await registry.acquire(name, owner, _LONG_S)) is None:
        await asyncio.sleep(_SHORT_S)
    return lease


class RegistrySuite(ContractSuite):
    async def test_a_lease_has_one_owner(self, storage: Storage) -> None:
        registry = storage.stores.registry
        tries = (registry.acquire("job", bytes([owner]), _LONG_S) for owner in range(8))
        (lease,) = filter(None, await asyncio.gather(*tries))
        assert await _take(registry, lease.owner) == lease
        assert await registry.acquire("job/1", b"other", _LONG_S) is not None

    async def test_a_lease_runs_out(self, storage: Storage) -> None:
        registry = storage.stores.registry
        first = await _take(registry, b"a", _SHORT_S)
        second = await _outwait(registry, "job", b"b")
        assert second.epoch > first.epoch
        await registry.release(first)
        assert await registry.acquire("job", b"a", _LONG_S) is None

    async def test_a_lease_is_shown_only_while_it_is_held(self, storage: Storage) -> None:
        registry = storage.stores.registry
        lease = await _take(registry, b"a")
        await registry.acquire("brief/40", b"a", _SHORT_S)
        while list(await registry.leases(["brief/40", "job", "never"])) != [None, lease, None]:
            await asyncio.sleep(_SHORT_S)
        await registry.release(lease)
        assert list(await registry.leases(["job"])) == [None]

    async def test_renewing_a_lease_extends_it(self, storage: Storage) -> None:
        registry = storage.stores.registry
        await _take(registry, b"a", _SHORT_S)
        await registry.acquire("timer", b"a", _SHORT_S)
        await _take(registry, b"a")
        await _outwait(registry, "timer", b"b")
        assert await registry.acquire("job", b"b", _LONG_S) is None

    async def test_an_owners_earlier_lease_releases_nothing(self, storage: Storage) -> None:
        registry = storage.stores.registry
        await registry.release(earlier := await _take(registry, b"a"))
        await registry.release(await _take(registry, b"b"))
        await _take(registry, b"a")
        await registry.release(earlier)
        assert await registry.acquire("job", b"b", _LONG_S) is None

    async def test_lease_epochs_rise_over_restarts(self, storage: Storage) -> None:
        epochs = []
        for owner in range(6):
            lease = await _take(storage.stores.registry, bytes([owner]))
            epochs.append(lease.epoch)
            await storage.stores.registry.release(lease)
            if owner % 2:
                await storage.restart()
        assert epochs == sorted(set(epochs))

    async def test_many_leases_are_taken_as_each_would_be(self, storage: Storage) -> None:
        registry = storage.stores.registry
        own, _ = await _take(registry, b"a"), await registry.acquire("theirs", b"b", _LONG_S)
        kept, refused, new = await registry.acquire_many(["job", "theirs", "new"], b"a", _LONG_S)
        assert (kept, refused) == (own, None)
        assert new == await registry.acquire("new", b"a", _LONG_S)

    async def test_an_owner_attends_until_it_leaves_or_falls_silent(self, storage: Storage) -> None:
        registry = storage.stores.registry
        assert b"a" in await registry.attend(b"a", _LONG_S)
        await registry.attend(b"b", _SHORT_S)
        assert b"a" not in await registry.attend(b"a", 0)
        while list(await registry.attend(b"c", _LONG_S)) != [b"c"]:
            await asyncio.sleep(_SHORT_S)

    async def test_a_fact_changes_by_compare_and_set(self, storage: Storage) -> None:
        current = None
        for value in b"one", b"", b"\0\xff":
            registry = storage.stores.registry
            assert await registry.fact("fact") == current
            for wrong in {None, b"", b"other"} - {current}:
                assert not await registry.swap_fact("fact", wrong, b"lost")
            assert await registry.swap_fact("fact", current, value)
            current = value
            await storage.restart()
        assert await storage.stores.registry.fact("fact") == current
        assert await storage.stores.registry.fact("fac") is None

    async def test_racing_swaps_have_one_winner(self, storage: Storage) -> None:
        registry = storage.stores.registry
        won = await asyncio.gather(*(registry.swap_fact("f", None, bytes([n])) for n in range(8)))
        assert sum(won) == 1
        assert await registry.fact("f") == bytes([won.index(True)])

    async def test_a_fixed_fact_is_the_same_for_everyone(self, storage: Storage) -> None:
        registry = storage.stores.registry
        (value,) = set(await asyncio.gather(*(registry.fix_fact("f", b"%d" % n) for n in range(8))))
        await storage.restart()
        assert await storage.stores.registry.fix_fact("f", b"late") == value
