"""A dispatch, one step at a time: begin, append, advance."""

import asyncio

import pytest
from msgspec.structs import replace

from qim_store import Conflict, CorruptEntry, InvalidArgument, NotFound
from qim_store.contracts import DispatchProgress, DispatchReceipt, LaneWatermark, MailboxPage
from qim_store.testing._contracts._drivers import EVERY_LANE, ContractSuite, Shard, delivery, seq_at


class MailboxStepSuite(ContractSuite):
    async def test_a_new_shard_has_no_watermarks_and_no_progress(self, shard: Shard) -> None:
        absent = [LaneWatermark(lane, None, None, None) for lane in EVERY_LANE]
        assert await shard.store.lane_watermarks(shard.number) == absent
        assert await shard.store.dispatch_progress(shard.number, bytes(16)) == []
        assert await shard.scan(shard.user()) == MailboxPage([], 0, False)

    async def test_the_first_begin_fixes_the_sequence_and_the_chunks(self, shard: Shard) -> None:
        seq = seq_at(7)
        pending = DispatchProgress(3, seq, 2, (0, 1)), DispatchProgress(9, seq, 1, (0,))
        first = delivery(7, [])
        assert await shard.begin(first, {9: 1, 3: 2}) == DispatchReceipt(seq, True, pending)
        for again in first, delivery(8, [], repeats=7):
            assert await shard.begin(again, {3: 5, 4: 1}) == DispatchReceipt(seq, False, pending)
            await shard.restart()
        by_lane = await shard.store.dispatch_progress(shard.number, first.dispatch_id)
        assert [progress.mailbox_seq for progress in by_lane] == [seq] * 64
        assert (by_lane[3], by_lane[4]) == (pending[0], DispatchProgress(4, seq))

    async def test_concurrent_begins_of_one_dispatch_have_one_winner(self, shard: Shard) -> None:
        begins = (shard.begin(delivery(0, []), {lane: 1}) for lane in range(8))
        receipts = await asyncio.gather(*begins)
        assert sum(receipt.fresh for receipt in receipts) == 1
        assert len({receipt.pending for receipt in receipts}) == 1

    @pytest.mark.parametrize("log_offset", [4, 5])
    async def test_begin_refuses_a_changed_digest(self, shard: Shard, log_offset: int) -> None:
        first = delivery(4, [])
        await shard.begin(first, {1: 1})
        await shard.restart()
        with pytest.raises(CorruptEntry):
            await shard.begin(delivery(log_offset, [], repeats=4, payload=b"other"), {1: 1})
        assert await shard.pending(first) == {1: (0,)}
        assert (await shard.begin(delivery(5, []), {})).fresh

    @pytest.mark.parametrize("log_offset", [3, 4])
    async def test_begin_refuses_a_new_id_at_an_old_offset(
        self, shard: Shard, log_offset: int
    ) -> None:
        await shard.begin(delivery(4, []), {})
        await shard.restart()
        late = delivery(log_offset, [], repeats=99)
        with pytest.raises(Conflict):
            await shard.begin(late, {})
        assert not await shard.knows(late)

    async def test_entries_show_only_once_their_lane_has_advanced(self, shard: Shard) -> None:
        early, late = shard.user(1), shard.user(2)
        whole = delivery(0, [early, late])
        await shard.begin(whole, {1: 1, 2: 1})
        receipt = await shard.store.append_batch(shard.chunk(whole, 1, [early]))
        assert receipt.durability is shard.store.backend.durability
        await shard.append(whole, 2, [late])
        await shard.advance([1], None, 0)
        for _ in range(2):
            assert await shard.kept(early) == [0]
            assert await shard.scan(late) == MailboxPage([], 0, False)
            await shard.restart()
        await shard.advance([2], None, 0)
        assert await shard.scan(late) == await shard.scan(early)

    async def test_a_lane_waits_for_all_its_chunks(self, shard: Shard) -> None:
        users = shard.users(5, 3)
        whole = delivery(2, users)
        await shard.begin(whole, {5: 3})
        for chunk_id, left in (2, (0, 1, 2)), (0, (0, 1)), (1, (1,)):
            assert await shard.pending(whole) == {5: left}
            with pytest.raises(Conflict):
                await shard.advance([5], None, 2)
            await shard.append(whole, 5, [users[chunk_id]], chunk_id)
            await shard.restart()
        assert await shard.pending(whole) == {}
        await shard.advance([5], None, 2)
        assert [await shard.kept(user) for user in users] == [[2]] * 3

    async def test_concurrent_chunks_all_count(self, shard: Shard) -> None:
        chunks = [(lane, *pair) for lane in (0, 63) for pair in enumerate(shard.users(lane, 4))]
        whole = delivery(0, [])
        await shard.begin(whole, {0: 4, 63: 4})
        await asyncio.gather(*(shard.append(whole, lane, [u], n) for lane, n, u in chunks))
        await asyncio.gather(*(shard.advance([lane], None, 0) for lane in EVERY_LANE))
        assert await shard.marks() == [0] * 64
        assert [await shard.kept(user) for _, _, user in chunks] == [[0]] * 8

    async def test_a_lane_cannot_step_over_an_earlier_dispatch(self, shard: Shard) -> None:
        user = shard.user(5)
        first, second, third = (delivery(offset, [user]) for offset in (0, 10, 20))
        for whole in first, second, third:
            await shard.begin(whole, {5: 1})
        await shard.append(third, 5, [user])
        await shard.append(first, 5, [user])
        await shard.restart()
        with pytest.raises(Conflict):
            await shard.advance([5], None, 20)
        await shard.advance([5], None, 0)
        await shard.append(second, 5, [user])
        await shard.advance([5], 0, 20)
        assert await shard.kept(user) == [0, 10, 20]

    async def test_a_lane_cannot_pass_the_repeat_of_an_unfinished_dispatch(
        self, shard: Shard
    ) -> None:
        user = shard.user(5)
        first = delivery(0, [user])
        await shard.begin(first, {5: 1})
        await shard.begin(delivery(1, [user], repeats=0), {5: 1})
        with pytest.raises(Conflict):
            await shard.advance([5], None, 1)
        await shard.append(first, 5, [user])
        await shard.advance([5], None, 1)
        assert await shard.kept(user) == [0]

    async def test_a_finished_chunk_is_not_written_again(self, shard: Shard) -> None:
        user, other = shard.users(5, 2)
        whole = delivery(0, [user], payload=b"first")
        await shard.begin(whole, {5: 2})
        await shard.append(whole, 5, [user])
        await shard.append(replace(whole, payload=b"second"), 5, [user, other])
        await shard.append(whole, 6, [shard.user(6)])
        await shard.append(whole, 5, [], chunk_id=1)
        await shard.advance(EVERY_LANE, None, 0)
        assert [entry.payload for entry in (await shard.scan(user)).entries] == [b"first"]
        assert await shard.kept(other) == await shard.kept(shard.user(6)) == []

    async def test_a_chunk_must_match_a_begun_dispatch(self, shard: Shard) -> None:
        user = shard.user(5)
        whole = delivery(0, [user])
        chunk = shard.chunk(whole, 5, [user])
        with pytest.raises(NotFound):
            await shard.store.append_batch(chunk)
        await shard.begin(whole, {5: 1})
        for wrong in replace(chunk, mailbox_seq=seq_at(1)), replace(chunk, chunk_id=1):
            with pytest.raises(InvalidArgument):
                await shard.store.append_batch(wrong)
        assert await shard.pending(whole) == {5: (0,)}

    async def test_an_advance_moves_all_its_lanes_or_none(self, shard: Shard) -> None:
        await shard.begin(delivery(0, []), {})
        await shard.begin(delivery(1, []), {3: 1})
        await shard.advance([2], None, 0)
        for lanes in [1, 3], [1, 2]:  # one lacks a chunk, and one is not where it is expected
            with pytest.raises(Conflict):
                await shard.advance(lanes, None, 1)
        assert (await shard.marks())[:4] == [None, None, 0, None]

    async def test_an_advance_is_a_compare_and_set(self, shard: Shard) -> None:
        for offset in 2, 4, 6:
            await shard.begin(delivery(offset, []), {})
        await shard.advance([0], None, 4)
        for previous, target in (None, 6), (2, 6), (5, 6), (None, 2), (4, 7):
            with pytest.raises(Conflict):
                await shard.advance([0], previous, target)
        await shard.advance([0, 1], None, 4)  # lane 0 is there already
        await shard.advance([0], 4, 6)
        await shard.restart()
        marks = await shard.store.lane_watermarks(shard.number)
        assert marks[:3] == [
            LaneWatermark(0, 6, 6, 6),
            LaneWatermark(1, 4, 4, 4),
            LaneWatermark(2, None, None, None),
        ]
