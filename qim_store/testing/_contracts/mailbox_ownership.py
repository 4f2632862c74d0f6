"""Fences, and moving a shard to another log."""

import pytest
from msgspec.structs import replace

from qim_store import Conflict, Fenced, InvalidArgument
from qim_store.contracts import Fence, MailboxPage
from qim_store.testing._contracts._drivers import (
    EVERY_LANE,
    ContractSuite,
    Shard,
    Storage,
    delivery,
    seq_at,
)


class MailboxOwnershipSuite(ContractSuite):
    async def test_each_claim_gives_a_higher_fence(self, shard: Shard) -> None:
        fences = [shard.fence]
        for step in shard.claim, shard.restart, shard.restart:
            await step()
            assert shard.fence.fencing_epoch > fences[-1].fencing_epoch
            fences.append(shard.fence)
        assert len({fence.nonce for fence in fences}) == 4
        assert {fence.shard_epoch for fence in fences} == {1}

    @pytest.mark.parametrize("restart", [False, True])
    async def test_a_stale_fence_changes_nothing_that_readers_see(
        self, shard: Shard, restart: bool
    ) -> None:
        user = shard.user()
        begun, later = delivery(0, [user]), delivery(1, [user])
        await shard.begin(begun, {0: 1})
        stale = Shard(shard.storage, shard.fence)
        await shard.claim()
        if restart:
            await shard.storage.restart()
        await stale.append(begun, 0, [user])
        for whole in begun, later:
            with pytest.raises(Fenced):
                await stale.begin(whole, {0: 1})
            with pytest.raises(Fenced):
                await stale.deliver(whole)
        with pytest.raises(Fenced):
            await stale.advance(EVERY_LANE, None, 0)
        assert await shard.scan(user) == MailboxPage([], 0, False)
        assert not await shard.knows(later)
        await shard.deliver(begun, later)
        assert await shard.kept(user) == [0, 1]

    async def test_a_fence_needs_both_its_epoch_and_its_nonce(self, shard: Shard) -> None:
        real = shard.fence
        other_nonce = replace(real, nonce=bytes(len(real.nonce)))
        for fence in other_nonce, replace(real, fencing_epoch=real.fencing_epoch + 1):
            with pytest.raises(Fenced):
                await shard.store.apply_dispatches(fence, [delivery(0, [shard.user()])])
        assert await shard.marks() == [None] * 64

    async def test_an_unclaimed_shard_takes_no_fence(self, storage: Storage) -> None:
        with pytest.raises(Fenced):
            await storage.stores.mailboxes.apply_dispatches(Fence(0, 0, b"", 1), [delivery(0, [])])

    async def test_a_claim_leaves_other_shards_alone(self, shard: Shard) -> None:
        for other in range(shard.number):
            await shard.store.claim_shard(other)
        await shard.fill(shard.user(), [5])
        moved = [
            number
            for number in range(shard.store.shards)
            if (await shard.store.lane_watermarks(number))[0].log_offset is not None
        ]
        assert moved == [shard.number]

    @pytest.mark.parametrize("shard_epoch", [2, 32, 0x7FFF])
    async def test_a_shard_moves_to_another_log(self, shard: Shard, shard_epoch: int) -> None:
        user = shard.user()
        await shard.fill(user, [7, 8])
        await shard.claim(shard_epoch)
        await shard.restart()
        assert shard.fence.shard_epoch == shard_epoch
        assert await shard.marks() == [None] * 64
        before = await shard.scan(user)
        assert [entry.mailbox_seq for entry in before.entries] == [seq_at(7), seq_at(8)]

        seqs = await shard.deliver(delivery(0, [user]), delivery(1, [user], repeats=8))
        assert seqs == [seq_at(0, shard_epoch), seq_at(8)]
        await shard.claim(shard_epoch)  # the same log: nothing starts again
        after = await shard.scan(user, before.covered_through_seq)
        assert [entry.mailbox_seq for entry in after.entries] == seqs[:1]
        assert after.covered_through_seq == seq_at(1, shard_epoch)

    async def test_a_shard_cannot_move_while_a_lane_is_behind(self, shard: Shard) -> None:
        whole = delivery(0, [shard.user(63)])
        await shard.deliver(whole, lanes=range(63))
        with pytest.raises(Conflict):
            await shard.claim(2)
        await shard.deliver(whole)
        assert await shard.kept(shard.user(63)) == [0]

    @pytest.mark.parametrize("shard_epoch", [0, 4, 0x8000])
    async def test_a_shard_epoch_only_rises_to_its_limit(
        self, shard: Shard, shard_epoch: int
    ) -> None:
        await shard.claim(5)
        with pytest.raises(InvalidArgument):
            await shard.claim(shard_epoch)
        assert await shard.deliver(delivery(0, [])) == [seq_at(0, 5)]
