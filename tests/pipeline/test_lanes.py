"""A slow or failing chunk holds back its own lane, and no other."""

import asyncio
from functools import partial

import pytest

from qim_store import LaneNotReady, Outgoing, Overloaded, Unavailable, direct
from qim_store._write import shard_worker
from qim_store.contracts import MailboxStore, _stepwise, shard_state
from qim_store.testing._contracts._drivers import Storage
from tests.pipeline.support import (
    OnEachLayout,
    arrival,
    one_and_many_shards,
    only_on,
    settled_texts,
    texts,
    user_in,
)

SLOW_LANE = 7


def obstruct(harness, mailboxes, trouble="stalls"):
    def is_slow(batch):
        return (batch.shard, batch.lane) == (0, SLOW_LANE)

    harness.apply_stepwise(mailboxes)
    if trouble == "stalls":
        return harness.hold(mailboxes, "append_batch", when=is_slow)
    after = trouble == "fails after writing"
    return harness.fail(mailboxes, "append_batch", when=is_slow, after=after, times=None)


def numbers(start, stop):
    return [str(number) for number in range(start, stop)]


class Chat:
    """Two users of shard 0, one of them in the slow lane."""

    def __init__(self, shards):
        self.slow, self.fast = user_in(shards, lane=SLOW_LANE), user_in(shards, lane=8)

    async def send(self, im, start, stop):
        for text in numbers(start, stop):
            await im.send(self.fast, direct(self.slow, self.fast), text)


class TestLanes(OnEachLayout):
    @one_and_many_shards
    @pytest.mark.parametrize("trouble", ["stalls", "fails"])
    async def test_other_lanes_run_ahead_and_the_slow_one_skips_nothing(
        self, harness, shards, trouble
    ):
        im, chat = await harness.open(shards=shards), Chat(shards)
        await chat.send(im, 0, 1)
        await im.settle()
        before = await im.sync(chat.slow)
        fault = obstruct(harness, harness.stores(im).mailboxes, trouble)

        await chat.send(im, 1, 2)
        await fault.reached()
        for number in range(2, 6):
            await chat.send(im, number, number + 1)
            assert await arrival(im, chat.fast, number + 1) == numbers(0, number + 1)
            during = await im.sync(chat.slow, before.cursor)
            assert (during.events, during.cursor) == ([], before.cursor)
        with pytest.raises(Unavailable):
            await im.settle(timeout=0.01)

        waiting = harness.spawn(im.sync(chat.slow, before.cursor, wait=3_600))
        fault.release()
        assert (await waiting).events[0].message.text == "1"
        await chat.send(im, 6, 8)
        await im.settle()
        after = await im.sync(chat.slow, before.cursor)
        assert [event.message.text for event in after.events] == numbers(1, 8)
        assert await texts(im, chat.fast) == numbers(0, 8)

    @pytest.mark.parametrize("trouble", ["stalls", "fails"])
    async def test_lanes_that_fall_behind_together_catch_up_together(self, harness, im, trouble):
        mailboxes, members = harness.stores(im).mailboxes, [user_in(1, lane=n) for n in range(20)]
        group = await im.create_group(members[0], members)
        await im.settle()
        stuck = obstruct(harness, mailboxes)
        inject = harness.hold if trouble == "stalls" else partial(harness.fail, times=None)
        everywhere = inject(mailboxes, "append_batch")
        apply, asked = mailboxes.apply_dispatches, []

        async def watched(*args, lanes, **options):
            asked.append(lanes)
            return await apply(*args, lanes=lanes, **options)

        mailboxes.apply_dispatches = watched
        await im.send(members[0], group, "0")
        await harness.until(lambda: len(asked) >= 3)
        assert asked[0] is None
        assert all(set(lanes) >= set(range(20)) for lanes in asked[1:])

        everywhere.release()
        for member in members[:SLOW_LANE] + members[SLOW_LANE + 1 :]:
            assert await arrival(im, member, 1) == ["0"]
        assert await texts(im, members[SLOW_LANE]) == []
        stuck.release()
        assert await settled_texts(im, members[SLOW_LANE]) == ["0"]

    async def test_a_store_that_is_slow_for_all_leaves_no_lane_behind(self, harness, im, caplog):
        mailboxes, chat, chunks = harness.stores(im).mailboxes, Chat(1), []
        harness.apply_stepwise(mailboxes)
        harness.hold(mailboxes, "append_batch", when=chunks.append)

        async def slowly(step, seconds, *args):
            await asyncio.sleep(seconds * shard_worker.LANE_PATIENCE_S)
            return await step(*args)

        mailboxes.begin_dispatch = partial(slowly, mailboxes.begin_dispatch, 8)
        mailboxes.append_batch = partial(slowly, mailboxes.append_batch, 2)
        await chat.send(im, 0, 1)
        assert await settled_texts(im, chat.slow) == ["0"]
        assert len(chunks) == 2
        assert "fell behind" not in caplog.text

    async def test_later_chunks_of_a_lane_stay_hidden_behind_a_stalled_one(self, harness, im):
        chat, mailboxes = Chat(1), harness.stores(im).mailboxes
        harness.apply_stepwise(mailboxes)
        first = harness.hold(
            mailboxes,
            "append_batch",
            when=lambda batch: (batch.lane, batch.mailbox_seq % 2**48) == (SLOW_LANE, 0),
        )
        for number in range(4):
            await chat.send(im, number, number + 1)
            await arrival(im, chat.fast, number + 1)
            assert await texts(im, chat.slow) == []
        first.release()
        assert await settled_texts(im, chat.slow) == numbers(0, 4)

    async def test_a_chunk_of_unknown_outcome_is_delivered_once(self, harness, im):
        chat = Chat(1)
        fault = obstruct(harness, harness.stores(im).mailboxes, "fails after writing")
        await chat.send(im, 0, 3)
        assert await settled_texts(im, chat.slow) == numbers(0, 3)
        assert fault.hits == 3

    @only_on("lsm", "lsm-tiny", "lsm-split")
    @one_and_many_shards
    async def test_the_fused_path_takes_over_after_a_lane_was_left_behind(self, harness, shards):
        im, chat = await harness.open(shards=shards), Chat(shards)
        mailboxes = harness.stores(im).mailboxes
        assert type(mailboxes).apply_dispatches is not MailboxStore.apply_dispatches
        fault = obstruct(harness, mailboxes)
        await chat.send(im, 0, 2)
        await harness.until(lambda: fault.hits >= 2)  # the second is the lane's own task

        del mailboxes.apply_dispatches
        await chat.send(im, 2, 5)
        assert await arrival(im, chat.fast, 5) == numbers(0, 5)
        assert await texts(im, chat.slow) == []
        fault.release()
        await im.settle()

        chunks = []
        harness.hold(mailboxes, "append_batch", when=chunks.append)
        sent = 5
        while sent == 5 or chunks:  # until the lane has rejoined the others
            chunks.clear()
            await chat.send(im, sent, sent := sent + 1)
            await im.settle()
        im = await harness.restart(im)
        assert await texts(im, chat.slow) == await texts(im, chat.fast) == numbers(0, sent)

    async def test_a_full_window_pauses_one_shard_only(self, harness, monkeypatch):
        monkeypatch.setattr(shard_state, "LANE_RUN_AHEAD_MAX", 16)
        monkeypatch.setattr(_stepwise, "_SLICE", 4)
        monkeypatch.setattr(shard_worker, "_BATCH", 4)
        monkeypatch.setattr(shard_worker, "LANE_PATIENCE_S", 0.5)  # a slow sync is no obstruction
        im, chat = await harness.open(shards=64), Chat(64)
        mailboxes = harness.stores(im).mailboxes
        fault = obstruct(harness, mailboxes)
        apply, refused = mailboxes.apply_dispatches, set()

        async def watched(fence, *args, **options):
            try:
                return await apply(fence, *args, **options)
            except Overloaded:
                refused.add(fence.shard)
                raise

        mailboxes.apply_dispatches = watched
        elsewhere = user_in(64, shard=1, lane=SLOW_LANE)
        group = await im.create_group(1, [chat.slow, chat.fast, elsewhere])
        await im.send_many([Outgoing(chat.fast, group, text) for text in numbers(0, 30)])
        await harness.until(lambda: refused)
        await im.send(chat.fast, group, "30")

        assert await arrival(im, elsewhere, 31) == numbers(0, 31)
        ahead = await arrival(im, chat.fast, 12)
        assert ahead == numbers(0, 15)[: len(ahead)]
        assert refused == {0}
        stats = await im.stats()
        assert (stats.handle.paused_shards, stats.shards[0].lanes_behind) == ((0,), 1)
        fault.release()
        await im.settle()
        handle = (await im.stats()).handle
        assert (handle.paused_shards, list(handle.pauses)) == ((), [0])
        assert await texts(im, chat.slow) == await texts(im, chat.fast) == numbers(0, 31)

    @one_and_many_shards
    async def test_after_a_restart_only_the_lane_behind_is_not_ready(self, harness, shards):
        storage, chat = await Storage.open(harness, shards=shards), Chat(shards)
        im = await harness.start(storage.stores)
        await chat.send(im, 0, 1)
        await im.settle()
        cursor = (await im.sync(chat.slow)).cursor
        first = obstruct(harness, storage.stores.mailboxes)
        await chat.send(im, 1, 4)
        await arrival(im, chat.fast, 4)
        await harness.until(lambda: only_the_slow_lane_lags(storage))
        await im.close()
        first.release()

        await storage.restart()
        fault = obstruct(harness, storage.stores.mailboxes)
        im = await harness.start(storage.stores)
        await chat.send(im, 4, 5)
        assert await arrival(im, chat.fast, 5) == numbers(0, 5)
        assert await texts(im, user_in(shards, lane=9)) == []
        for start in None, cursor:
            with pytest.raises(LaneNotReady):
                await im.sync(chat.slow, start)

        listener = im.listen(chat.slow, cursor)
        waiting = harness.spawn(anext(listener))
        fault.release()
        assert (await waiting).events[0].message.text == "1"
        await listener.aclose()
        assert await settled_texts(im, chat.slow) == numbers(0, 5)


async def only_the_slow_lane_lags(storage):
    marks = await storage.stores.mailboxes.lane_watermarks(0)
    return len({mark.log_offset for mark in marks if mark.lane != SLOW_LANE}) == 1
