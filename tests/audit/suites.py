"""The audit on one backend. A store is slow to make, so each test has several cases."""

import asyncio
import random
from contextlib import AsyncExitStack
from datetime import timedelta

import pytest

from qim_store import CorruptEntry, Outgoing, Unavailable, direct, group
from qim_store._formats import ids, routing
from qim_store._formats.records import EVENTS, Kind
from qim_store._messenger.backends import open_to_inspect
from qim_store._tools.audit import passes
from qim_store._tools.migration.survey import outbox
from qim_store.contracts import OUTBOX
from qim_store.testing._harness import Suite
from tests.audit.support import Scene


def in_order(*defects):
    return sorted(defects, key=repr)


class AuditSuite(Suite):
    async def test_all_that_is_legal_is_clean(self, harness):
        scene = await Scene.open(harness, mailbox_max_entries=6)
        im, chat = scene.im, direct(1, 2)
        for tenant in im, im.tenant(2**63 - 1):
            await tenant.send_many([Outgoing(1, chat, "hi"), Outgoing(3, direct(3, 3), "note")])
        await im.send(None, chat, "a notice")
        await im.send(2, chat, "brief", retention=timedelta(seconds=1))
        await im.edit(1, chat, 1, "edited")
        await im.recall(1, chat, 1)
        await im.mark_read(2, chat, 2)
        for number, history in enumerate(("joined", "shared")):
            room = await im.create_group(number, [4, 5, 6], history=history)
            seq = (await im.send(4, room, "before")).conversation_seq
            await im.add_members(room, [7])
            await im.remove_members(room, [5])
            await im.edit(4, room, seq, "after")
            await im.send(7, room, "hello")
        await im.send(None, await im.create_group(9, []), "to nobody")
        await scene.wait(3_600)
        await scene.stores.messages.backend.tidy()

        report = await scene.audit()
        assert report["examples"] == []
        assert (report["conversations"], report["mailboxes"], report["pending"]) == (7, 10, 0)
        assert report["trimmed"] > report["presumed_trimmed"]

    async def test_holds_erasure_inbox_state_and_mention_only_groups(self, harness):
        scene = await Scene.open(harness)
        im, chat = scene.im, direct(1, 2)
        await im.hold(conversation=direct(8, 9))
        await im.send(1, chat, "brief", retention=timedelta(seconds=1))
        await im.hold(conversation=chat)
        await im.send(1, chat, "brief, and held", retention=timedelta(seconds=1))
        await im.update_inbox(2, chat, pinned=True)
        await im.release_hold(conversation=chat)
        for number, history in enumerate(("joined", "shared")):
            room = await im.create_group(
                number, [4, 5, 6], history=history, delivery="mention_only"
            )
            await im.send(None, room, "to nobody")
            await im.edit(4, room, await scene.say(4, room, mentions=[5, 7]), "edited")
            await im.recall(4, room, await scene.say(4, room, mentions=[5]))
            await im.delete_message(room, await scene.say(5, room, mentions=[4]))
            await scene.say(6, room, mentions=[4])
        await im.erase_user(6)
        await scene.wait(3_600)
        await scene.stores.messages.backend.tidy()
        assert await scene.findings() == []

        ack = await scene.hidden_from([5], im.send(4, room, "lost", mentions=[5]))
        assert await scene.findings() == [("missing_entry", 5, room, ack.conversation_seq)]

    async def test_a_recall_for_those_who_left_shared_history(self, harness):
        scene = await Scene.open(harness)
        im = scene.im
        room = await im.create_group(1, [4, 5], history="shared", delivery="mention_only")
        first, second = await scene.say(4, room), await scene.say(4, room)
        await im.remove_members(room, [5])
        await im.recall(4, room, first)
        await im.settle()
        await scene.hidden_from([5], im.recall(4, room, second))
        assert await scene.findings() == [("missing_entry", 5, room, second)]

    async def test_revisions_in_mention_only_groups(self, harness):
        scene = await Scene.open(harness)
        im = scene.im
        room = await im.create_group(1, [4, 5, 6, 7], delivery="mention_only")
        await im.edit(4, room, await scene.say(4, room, mentions=[5]), "edited", mentions=[6])
        await im.recall(4, room, await scene.say(4, room, mentions=[5]))
        await im.settle()
        # The first release sent a recall only to those who were mentioned.
        seq = await scene.say(4, room, mentions=[5])
        await scene.hidden_from([4, 5, 6, 7], im.recall(4, room, seq))
        recall = EVENTS.one([row async for _, _, row in outbox(scene.stores.log)][-1])
        for user in 4, 5:
            await scene.forge(user, recall, changed=None)
        assert await scene.findings() == []

        seq = await scene.say(4, room, mentions=[5])
        await scene.hidden_from([7], im.recall(4, room, seq))
        assert await scene.findings() == [("missing_entry", 7, room, seq)]

    async def test_a_conversation_that_is_set_aside_is_damage(self, harness):
        im = await harness.open()
        room = await im.create_group(1, [4, 5])
        await im.settle()
        scene = Scene(harness, await harness.restart(im))  # so that the members are not cached
        damage = harness.fail(scene.stores.messages, "members_at", CorruptEntry("lost"), times=None)
        with pytest.raises(CorruptEntry):
            await scene.say(4, room)
        assert await scene.findings() == [("damage", None, room, None)]
        assert "set it aside" in (await scene.audit())["examples"][0]["detail"]
        damage.release()

    async def test_missing_entries_are_found(self, harness):
        scene = await Scene.open(harness)
        im, hidden = scene.im, scene.hidden_from
        await hidden([2], im.send(1, direct(1, 2), "to one who then has no mailbox"))
        await hidden([3, 4], im.send(3, direct(3, 4), "to nobody"))
        await scene.say(5, direct(5, 6))
        await hidden([6], im.edit(5, direct(5, 6), 1, "edited"))
        await scene.say(7, direct(7, 8))
        await hidden([7, 8], im.recall(7, direct(7, 8), 1))
        room = await im.create_group(1, [10, 11, 12])
        await im.settle()
        await hidden([10, 11, 12], im.remove_members(room, [12]))
        await hidden([11], im.send(10, room, "to the rest"))

        assert await scene.findings() == in_order(
            ("missing_entry", 2, "d_1_2", 1),
            ("missing_entry", 3, "d_3_4", 1),
            ("missing_entry", 6, "d_5_6", 1),
            ("missing_entry", 7, "d_7_8", 1),
            ("missing_entry", 12, "g_1", 2),
            ("missing_entry", 11, "g_1", 3),
        )
        assert (await scene.audit())["defects"] == {"missing_entry": 7}

    async def test_entries_that_should_not_be_there_are_found(self, harness):
        scene = await Scene.open(harness)
        im, chat = scene.im, direct(1, 2)
        await scene.hidden_from([2], im.send(1, chat, "late"))
        await scene.say(1, chat)
        await im.mark_read(1, chat, 1)
        room = await im.create_group(1, [1, 3])
        await im.remove_members(room, [3])
        await scene.say(1, room)
        first, second, read, _, left, unseen = await scene.events(1)
        await scene.forge(2, first)
        await scene.forge(1, second)
        await scene.forge(3, unseen)
        await scene.forge(4, first)  # who has no conversation at all
        await scene.forge(5, read)
        await scene.forge(1, first, tenant=9)
        await scene.forge(6, second, event_id=bytes(16))
        await scene.forge(7, unseen, seq=left.seq)
        await scene.forge(8, first, conversation=first.conversation[:-1] + b"\x63")
        await scene.forge(9, left, seq=9, event_id=bytes(16))
        await scene.forge(10, unseen, kind=Kind.EDIT, version=99)
        await scene.forge(11, b"not an event")

        assert await scene.findings() == in_order(
            ("out_of_order", 2, chat, 1),
            ("duplicate_entry", 1, chat, 2),
            ("stray_entry", 3, room, 3),
            ("stray_entry", 4, chat, 1),
            ("stray_entry", 5, chat, 1),
            ("stray_entry", 1, chat, 1),
            ("orphan_entry", 6, chat, 2),
            ("orphan_entry", 7, room, 2),
            ("orphan_entry", 8, "d_1_99", 1),
            ("orphan_entry", 9, room, 9),
            ("orphan_entry", 10, room, 3),
            ("damage", 11, None, None),
        )

    async def test_a_floor_excuses_only_what_is_below_it(self, harness):
        scene = await Scene.open(harness)
        harness.deliver_in_stages(scene.stores.mailboxes.backend)  # which leave dispatch progress
        im, hidden = scene.im, scene.hidden_from
        here, there = scene.users_in(0), scene.users_in(1)
        victim, neighbour, old, holed = (next(here) for _ in range(4))
        remote = next(there)

        def partition_with_remote(user):
            key = ids.conversation_key(0, direct(user, remote))
            return routing.outbox_partition(key, scene.stores.log.outbox_partitions)

        # Only the events of one outbox partition have a common order.
        bridge = next(u for u in here if partition_with_remote(u) == partition_with_remote(victim))
        for peer in old, old, holed:
            await scene.say(peer, direct(victim, peer))
        await scene.trim(victim, 2)
        await scene.trim(old, 2)
        await scene.say(bridge, direct(bridge, remote))  # which ties the two shards' orders
        await hidden([victim, holed], im.send(holed, direct(victim, holed), "after one it has"))
        await hidden([victim], im.send(victim, direct(victim, neighbour), "a neighbour has it"))
        await hidden([victim], im.send(victim, direct(victim, remote), "another shard has it"))
        await hidden([victim], im.send(victim, direct(victim, victim), "it reached no shard"))
        lost = [
            ("missing_entry", victim, direct(victim, peer), seq)
            for peer, seq in ((holed, 2), (neighbour, 1), (remote, 1), (victim, 1))
        ]

        report = await scene.audit()
        assert report["trimmed"] - report["presumed_trimmed"] == 4
        await scene.forget_progress()
        assert await scene.findings() == in_order(*lost[:3])
        report = await scene.audit()
        assert (report["trimmed"], report["presumed_trimmed"]) == (5, 5)

    async def test_work_is_pending_at_first_and_stuck_later(self, harness):
        scene = await Scene.open(harness)
        im, stores = scene.im, scene.stores
        first, second = next(scene.users_in(0)), next(scene.users_in(1))
        boxes = stores.mailboxes
        faults = [
            harness.hold(boxes, "apply_dispatches", when=lambda fence, *_, **__: fence.shard == 0),
            harness.hold(stores.sessions, "update", when=lambda **kw: kw["checkpoint"][0] == 0),
        ]
        await im.send(first, direct(first, second), "one shard has it")
        await harness.until(lambda: scene.events(second))

        async def is_fanned_out():
            bounds = await stores.log.bounds(OUTBOX)
            return bounds.checkpoint == bounds.end and await stores.sessions.checkpoint(1)

        await harness.until(is_fanned_out)
        faults.append(harness.hold(stores.log, "append", when=lambda added: OUTBOX not in added))
        await im.send(first, direct(first, first), "in the outbox")
        faults.append(harness.hold(stores.messages, "hand_over", when=lambda to: to is stores.log))
        await scene.archived()
        sending = harness.spawn(im.send(second, direct(second, second), "not published"))
        await harness.until(lambda: stores.messages.unpublished(1))

        report = await scene.audit()
        assert (report["ok"], report["messages"], report["pending"]) == (True, 3, 3)
        harness.clock.advance(61)
        stuck = [
            (one["kind"], one["detail"].split()[0]) for one in (await scene.audit())["examples"]
        ]
        assert sorted(stuck) == [
            ("stuck_commit", "it"),
            *(("stuck_stage", stage) for stage in ("fanout", "mailbox/0", "sessions/0")),
        ]
        for fault in faults:
            fault.release()
        await sending
        await scene.wait(0)
        assert await scene.findings() == []

    async def test_a_store_in_use_is_clean(self, harness):
        scene = await Scene.open(harness, mailbox_max_entries=5)
        im, chance = scene.im, random.Random(1)
        room = await im.create_group(1, range(6))
        rounds, wanted = 0, 150 if scene.stores.messages.backend.exclusive else 15

        async def chatter(user):
            nonlocal rounds
            while rounds < wanted:
                chat = direct(user, chance.randrange(50))
                ack = await im.send(user, chat, "hello")
                await im.edit(user, chat, ack.conversation_seq, "edited")
                await im.send(user, room, "hello all")
                await (im.add_members, im.remove_members)[rounds % 2](room, [10 + user])
                rounds += 1
                await asyncio.sleep(0.001)

        tasks = [harness.spawn(chatter(user)) for user in range(3)]
        while not all(task.done() for task in tasks):
            assert await scene.findings() == []
        await asyncio.gather(*tasks)

    async def test_no_verdict_is_given_without_a_part(self, harness):
        scene = await Scene.open(harness)
        await scene.say(1, direct(1, 2))
        for store, method in (
            (scene.stores.mailboxes, "range_scan"),
            (scene.stores.messages, "scan"),
        ):
            harness.fail(store, method)
            with pytest.raises(Unavailable):
                await scene.audit()


class DurableSuite(AuditSuite):
    async def test_it_applies_no_retention_of_its_own(self, harness):
        generous = {"mailbox_retention": None, "mailbox_max_entries": 100}
        scene = await Scene.open(harness, **generous)
        await scene.im.send_many([Outgoing(1, direct(1, 2), "hi") for _ in range(5)])
        await scene.wait(400 * 86_400)
        await scene.im.close()

        async with AsyncExitStack() as cleanup:
            stores = await open_to_inspect(harness.settings(mailbox_max_entries=1), cleanup)
            report = await passes.audit(stores, scene.now_ms)
        assert (report.ok, report.entries, report.trimmed) == (True, 10, 0)
        assert len((await (await harness.open(**generous)).sync(2)).events) == 5

    async def test_what_stricter_writers_let_go_is_not_missing(self, harness):
        strict = {"mailbox_retention": timedelta(hours=1), "mailbox_max_entries": 3}
        scene = await Scene.open(harness, **strict)
        im = scene.im
        await im.create_group(1, range(5))
        await scene.say(1, group(1))
        harness.clock.advance(timedelta(hours=2))
        await im.send_many([Outgoing(1, direct(1, 2), "hi") for _ in range(8)])
        await scene.wait(0)
        for user in 0, 1:  # the others' entries may still be stored
            await im.sync(user)
        await im.close()

        async with AsyncExitStack() as cleanup:
            stores = await open_to_inspect(harness.settings(), cleanup)
            report = await passes.audit(stores, scene.now_ms)
        assert report.examples == []
        assert report.trimmed > 0
