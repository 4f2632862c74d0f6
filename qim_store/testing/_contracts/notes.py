"""A MessageStore's notes."""

import asyncio

from qim_store.testing._contracts._drivers import ContractSuite, Storage
from qim_store.testing._contracts.listings import all_pages


class NoteSuite(ContractSuite):
    async def test_each_note_changes_by_compare_and_set(self, storage: Storage) -> None:
        one, other = b"\xff" * 250, b"\0"
        store, large = storage.stores.messages, bytes(1 << 20)
        assert list(await store.swap_notes([(one, None, b""), (other, b"", b"x")])) == [True, False]
        assert list(await store.notes([other, one, one])) == [None, b"", b""]
        swapped = await store.swap_notes([(one, None, b"x"), (other, None, large)])
        assert list(swapped) == [False, True]
        assert list(await store.swap_notes([(one, b"", b"last")])) == [True]
        await storage.restart()
        store = storage.stores.messages
        assert list(await store.notes([one, other])) == [b"last", large]
        assert await all_pages(store.list_notes, 1) == {one, other}

    async def test_adding_notes_keeps_those_that_exist(self, storage: Storage) -> None:
        store = storage.stores.messages
        assert list(await store.add_notes({b"a": b"", b"b": b"1"})) == [b"", b"1"]
        holders = await store.add_notes({b"a": b"2", b"c": b"3", b"b": b"4"})
        assert list(holders) == [b"", b"3", b"1"]
        await store.barrier()
        assert list(await store.notes([b"a", b"b", b"c"])) == [b"", b"1", b"3"]

    async def test_racing_swaps_of_a_note_have_one_winner(self, storage: Storage) -> None:
        store = storage.stores.messages

        async def race(value: bytes) -> tuple[bool, bytes | None]:
            (won,) = await store.swap_notes([(b"key", None, value)])
            return won, (await store.notes([b"key"]))[0]

        outcomes = await asyncio.gather(*(race(bytes([n])) for n in range(6)))
        (winner,) = (n for n, (won, _) in enumerate(outcomes) if won)
        assert {seen for _, seen in outcomes} == {bytes([winner])}
