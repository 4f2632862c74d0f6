"""An outbox with several partitions: who reads each, and what stays in order."""

import asyncio
from collections import Counter
from datetime import timedelta
from functools import partial
from itertools import count

import pytest
from msgspec.structs import replace

from qim_store import CorruptEntry, CursorExpired, Outgoing, Overloaded, direct, group
from qim_store._formats import ids, routing
from qim_store._formats.records import DISPATCHES, encode
from qim_store._read import feed, notifications
from qim_store._write import jobs, set_aside, supervisor
from qim_store.contracts import OUTBOX, MailboxStore
from qim_store.testing._harness import Suite
from qim_store.testing._messenger.support import to_shards
from tests.pipeline.support import arrival, settled_texts, take_lease_from, texts

PARTITIONS = 4


def partition_of(conversation):
    return routing.outbox_partition(ids.conversation_key(0, conversation), PARTITIONS)


def first_in(partition, make):
    return next(number for number in count(2) if partition_of(make(number)) == partition)


CHATS = [direct(1, first_in(at, lambda user: direct(1, user))) for at in range(PARTITIONS)]
GROUPS = [first_in(at, group) for at in range(PARTITIONS)]


@pytest.mark.parametrize("owners", [2, 3, 8, 9])
def test_the_partitions_are_dealt_out_evenly(owners):
    names = jobs.of_outbox(jobs.FANOUT, 8)
    for seed in range(20):
        live = [bytes([seed, number]) * 8 for number in range(owners)]
        shares = [jobs.share_of(owner, live, names) for owner in live]
        assert Counter(name for share in shares for name in share) == Counter(names)
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
        # Version 0.1.0 must agree on who has the only partition.
        assert names[0] in shares[live.index(routing.first_choice(b"fanout", live))]


def test_a_conversations_partition_is_part_of_the_format():
    keys = [ids.conversation_key(7, group(number)) for number in range(8)]
    assert [routing.outbox_partition(key, 64) for key in keys] == [7, 54, 21, 29, 15, 47, 27, 43]


class TestPartitions(Suite):
    url = "memory://?outbox_partitions=4"

    @pytest.fixture
    def renewals(self, timers, monkeypatch):
        monkeypatch.setattr(supervisor, "RENEW_EVERY_S", 0.01)

    async def test_a_partition_that_stalls_holds_up_no_other(self, harness, im):
        stall = harness.hold(harness.stores(im).log, "append", when=to_shards, times=1)
        await im.send(1, CHATS[3], "slow")
        await stall.reached()
        await im.send(1, CHATS[3], "behind it")
        await im.send(1, CHATS[0], "quick")
        assert await arrival(im, 1, 1) == ["quick"]
        assert (await im.stats()).lag["fanout"] == 2
        assert len((await im.conversations(1)).items) == 1
        settling = harness.spawn(im.settle())
        await asyncio.wait([settling], timeout=0.05)
        assert not settling.done()
        stall.release()
        await settling
        assert await texts(im, 1) == ["quick", "slow", "behind it"]

    @pytest.mark.parametrize("limit", [1, 7, 1_000])
    async def test_one_cursor_pages_through_every_partition_in_order(self, im, limit):
        sent = [f"{number}" for number in range(400)]
        for number, text in enumerate(sent):
            await im.send(1, CHATS[number * number // 50 % PARTITIONS], text)
        shown, page = [], None
        while page is None or page.has_more:
            page = await im.changes(page and page.cursor, limit=limit)
            shown += (event.message.text for event in page.events)
        assert shown == sent
        assert (await im.changes(page.cursor)).events == []

    async def test_a_wait_for_changes_hears_of_each_partition(self, harness, im):
        cursor = (await im.changes(from_now=True)).cursor
        for chat in CHATS:
            waiting = harness.spawn(im.changes(cursor, wait=60))
            await asyncio.sleep(0.01)
            await im.send(1, chat, chat)
            page = await waiting
            assert [event.message.text for event in page.events] == [chat]
            cursor = page.cursor

    async def test_a_trim_of_one_partition_expires_the_cursor_and_repeats_no_other(
        self, harness, im
    ):
        await im.send(1, CHATS[0], "read")
        cursor = (await im.changes()).cursor
        for chat, text in zip(CHATS[1:], ["kept", "trimmed"], strict=False):
            await im.send(1, chat, text)
        await im.settle()
        await harness.stores(im).log.trim(OUTBOX - 2, 1)
        with pytest.raises(CursorExpired) as raised:
            await im.changes(cursor)
        page = await im.changes(raised.value.resume_cursor)
        assert [event.message.text for event in page.events] == ["kept"]

    async def test_a_page_that_ends_inside_a_message_goes_on_with_it(
        self, harness, im, monkeypatch
    ):
        monkeypatch.setattr(notifications, "PAGE_MAX_USERS", 2)
        room = await im.create_group(GROUPS[1], range(6))
        late = harness.hold(harness.stores(im).log, "append", times=1)
        earlier = harness.spawn(im.send(1, CHATS[0], "has a lower id"))
        await late.reached()
        other = await harness.second_writer(im, workers=False)
        harness.clock.advance(timedelta(seconds=1))
        await other.send(0, room, "for five")
        page = await im.notifications()
        told = [own.user for notice in page.notifications for own in notice.recipients]
        late.release()
        await earlier
        while page.has_more:
            page = await im.notifications(page.cursor)
            ours = [own for own in page.notifications if own.message.text == "for five"]
            told += [own.user for notice in ours for own in notice.recipients]
        assert told == [1, 2, 3, 4, 5]

    async def test_a_long_scan_of_other_partitions_repeats_no_notification(self, im, monkeypatch):
        monkeypatch.setattr(notifications, "PAGE_MAX_USERS", 2)
        monkeypatch.setattr(feed, "_SCAN_MAX", 100)
        await im.send(0, await im.create_group(GROUPS[1], range(6)), "for five")
        pages = [await im.notifications()]
        await im.tenant(5).send_many([Outgoing(0, direct(0, user), "x") for user in range(400)])
        while pages[-1].has_more:
            pages.append(await im.notifications(pages[-1].cursor))
        notices = [notice for page in pages for notice in page.notifications]
        assert [own.user for notice in notices for own in notice.recipients] == [1, 2, 3, 4, 5]

    async def test_each_partition_sets_aside_and_keeps_its_own_damage(self, harness, monkeypatch):
        monkeypatch.setattr(set_aside, "RETRY_EVERY_S", 0.01)
        im = await harness.open(changes_retention=timedelta(0))
        rooms = [await im.create_group(number, [1, 10 + number]) for number in GROUPS]
        await im.settle()
        rosters, damaged = im._core.pipeline.rosters, {rooms[1], rooms[2]}
        for_event = rosters.for_event

        async def unless_damaged(event):
            if ids.conversation_id(event.conversation) in damaged:
                raise CorruptEntry("its members can't be read")
            return await for_event(event)

        monkeypatch.setattr(rosters, "for_event", unless_damaged)
        for text in "ab":
            for room in rooms:
                await im.send(1, room, text)
        stores = harness.stores(im)
        while (await im.stats()).lag["fanout"]:
            await asyncio.sleep(0.005)
        await im._core.pipeline.trimmer.trim_logs()
        kept = [own.end - own.first for own in await stores.log.outbox_bounds()]
        assert kept == [0, 2, 2, 0]
        assert await arrival(im, 10 + GROUPS[3], 2) == ["a", "b"]
        for at in 1, 2:
            cursor = (await im.sync(10 + GROUPS[at])).cursor
            with pytest.raises(CorruptEntry, match="not being delivered"):
                await im.sync(10 + GROUPS[at], cursor)
            damaged.remove(rooms[at])
            await harness.until(
                lambda at=at: not im._core.pipeline.fanouts[at].set_aside.conversations
            )
            assert await arrival(im, 10 + GROUPS[at], 2) == ["a", "b"]
        assert await set_aside.set_aside_by(jobs.FANOUT, stores.registry) == {}

    @pytest.mark.parametrize("is_replayed", [False, True])
    async def test_a_former_owners_dispatch_is_dropped_when_nothing_else_remembers_it(
        self, renewals, harness, im, is_replayed
    ):
        stores, pipeline = harness.stores(im), im._core.pipeline
        await im.send(1, CHATS[2], "once")
        await im.settle()
        stale = (await stores.log.read(0, 0, 1)).records
        job = "fanout/2"
        lease, _ = pipeline._supervisor._held[job]
        await take_lease_from(im, job)
        await harness.until(lambda: pipeline._supervisor._held.get(job, [lease])[0] != lease)
        await im.send(1, CHATS[2], "later")
        await im.settle()
        await stores.mailboxes.forget_progress(0, 2)
        if is_replayed:  # its offset is begun, and the lanes must then read it again
            boxes = stores.mailboxes
            boxes.apply_dispatches = partial(MailboxStore.apply_dispatches, boxes)
            harness.fail(boxes, "advance_watermark")
        await stores.log.append({0: stale})
        assert await settled_texts(im, 1) == ["once", "later"]

    async def test_a_lagging_lane_drops_it_too_if_it_gets_there_first(self, harness, im):
        log, boxes = harness.stores(im).log, harness.stores(im).mailboxes
        await im.send(1, CHATS[2], "once")
        await im.settle()
        (stale,) = DISPATCHES.many((await log.read(0, 0, 1)).records)
        await boxes.forget_progress(0, 1)
        lanes_fail = harness.fail(boxes, "append_batch", times=None)
        is_full, refusals = True, []

        async def apply(fence, deliveries, *, lanes, patience):
            is_main_loop = lanes is None or len(lanes) > 2
            if is_full and is_main_loop and deliveries[-1].log_offset == 2:
                refusals.append(lanes)
                raise Overloaded("the shard is too far ahead")
            return await MailboxStore.apply_dispatches(
                boxes, fence, deliveries, lanes=lanes, patience=patience
            )

        boxes.apply_dispatches = apply
        await im.send(1, CHATS[2], "later")
        await lanes_fail.reached()
        await log.append({0: [encode(replace(stale, fencing_epoch=stale.fencing_epoch - 1))]})
        await harness.until(lambda: refusals)
        lanes_fail.release()
        while all(mark.log_offset != 2 for mark in await boxes.lane_watermarks(0)):
            await asyncio.sleep(0.005)
        is_full = False
        assert await settled_texts(im, 1) == ["once", "later"]

    async def test_a_users_inbox_events_share_a_partition(self, harness, im):
        await asyncio.gather(*(im.update_inbox(1, chat, pinned=True) for chat in CHATS))
        ends = [own.end for own in await harness.stores(im).log.outbox_bounds()]
        assert sorted(ends) == [0, 0, 0, PARTITIONS]
