"""The audit of reactions, threads, roles, blocks, hiding, streams and deletion."""

# ruff: noqa: RUF012
from datetime import timedelta

import pytest
from msgspec.structs import replace

from qim_store import NotFound, OutcomeUnknown, direct, group
from qim_store._formats import commit_notes, notes
from qim_store._formats.commit_notes import Extras, ThreadPage
from qim_store._formats.ids import conversation_key
from qim_store._formats.records import Blocked, Kind, encode
from qim_store._rules import extras, groups, hiding, reactions, streaming, threads
from qim_store._tools.audit import lookups
from qim_store.testing._harness import Suite
from tests.audit.support import Scene
from tests.transfer.features import Market

AB, G = direct(1, 2), group(7)
KEY = conversation_key(0, G)


async def room(harness, members=(1, 2, 3), **options):
    scene = await Scene.open(harness)
    await scene.im.create_group(7, members, **options)
    await scene.say(1, G)
    return scene


async def overwrite(scene, key, value):
    store = scene.stores.messages
    assert all(await store.swap_notes([(key, *await store.notes([key]), value)]))


class TestMemory(Suite):
    url = "memory://"
    options = {"shards": 2}

    async def test_every_feature_is_clean_and_named(self, harness):
        scene, market = await Scene.open(harness), Market()
        await market.fill(im := scene.im)
        await im.start_stream(1, market.news)
        await im.append_stream(1, market.news, 4, "x" * 3_000)
        await im.settle()
        assert await scene.findings() == []
        found = await lookups.locate(
            scene.stores, scene.now_ms(), 0, conversation=market.news, seq=4
        )
        assert found["state"] == "streaming"
        with pytest.raises(NotFound, match="was deleted"):
            await lookups.locate(scene.stores, scene.now_ms(), 0, conversation=market.closed, seq=2)
        await im.erase_user(5)
        await im.set_retention_policy(default=timedelta(days=1), existing=True)
        await scene.wait(2 * 86_400)
        await im.settle()
        assert await scene.findings() == []
        await im.purge()
        assert await scene.findings() == []
        pages = [await lookups.mailbox(scene.stores, 0, user, limit=999) for user in (1, 2, 3)]
        kinds = {entry["kind"] for page in pages for entry in page["entries"]}
        assert kinds == {kind.name.lower() for kind in Kind} - {"hold", "notes"}

    @pytest.mark.parametrize(
        "options", [{"members": range(1, 1_003)}, {"delivery": "mention_only"}]
    )
    async def test_a_reaction_for_two_is_checked_for_those(self, harness, options):
        scene = await room(harness, **options)
        await scene.hidden_from([1], scene.im.react(2, G, 2, "+"))
        await scene.forge(3, (await scene.events(2))[-1])
        assert await scene.findings() == [("missing_entry", 1, G, 2), ("stray_entry", 3, G, 2)]

    @pytest.mark.parametrize(
        ("change", "seq"),
        [
            (lambda im: im.react(1, G, 2, "+"), 2),
            (lambda im: im.set_role(G, 1, "admin"), 0),
            (lambda im: im.update_conversation(G, frozen=True), 0),
            (lambda im: im.delete_conversation(G), 2),
            (lambda im: im.set_retention_policy(default=timedelta(days=1), existing=True), 2),
        ],
        ids=["reaction", "role", "settings", "deletion", "retention"],
    )
    async def test_a_lost_entry_is_found(self, harness, change, seq):
        scene = await room(harness)
        await scene.hidden_from([2], change(scene.im))
        assert await scene.findings() == [("missing_entry", 2, G, seq)]

    async def test_a_stream_s_lost_ending_is_found(self, harness):
        scene = await room(harness)
        await scene.im.start_stream(1, G)
        await scene.im.settle()
        await scene.hidden_from([1, 2, 3], scene.im.append_stream(1, G, 3, "x", end=True))
        assert await scene.findings() == [("missing_entry", 1, G, 3)]

    async def test_a_reaction_does_not_excuse_a_lost_edit(self, harness):
        scene = await room(harness)
        await scene.im.react(2, G, 2, "+")
        await scene.im.settle()
        event = (await scene.events(1))[-1]
        version = event.version + 1  # the next reaction's notes take it, and go to no mailbox
        for user in 1, 2, 3:
            await scene.forge(user, event, kind=Kind.EDIT, event_id=bytes(16), version=version)
        await scene.im.react(3, G, 2, "+")
        await scene.im.settle()
        assert await scene.findings() == [("stale_message", None, G, 2)]

    async def test_another_user_s_private_event_is_a_stray(self, harness):
        scene = await room(harness)
        await scene.im.hide_messages(1, G, [2])
        await scene.im.block(1, 2)
        await scene.im.settle()
        for event in (await scene.events(1))[-2:]:
            await scene.forge(2, event)
        assert await scene.findings() == [("stray_entry", 2, AB, 0), ("stray_entry", 2, G, 2)]

    @pytest.mark.parametrize(
        ("key", "record", "found"),
        [
            (extras.key_of(KEY, 2), Extras({"+": 1}, 0, 1, 0, (0,)), [(None, 2)]),
            (extras.key_of(KEY, 2), Extras({"+": 1}, 2**64 - 1), [(None, 2)]),
            (reactions.reactors_key(KEY, 2, 2), None, [(None, 2)]),
            (threads.page_key(KEY, 2, 0), ThreadPage(), [(None, 2), (None, 3)]),
            (streaming.state_key(KEY, 4), commit_notes.StreamState(9, 2), [(None, 4)]),
            (groups.bans_key(KEY), None, [(None, None)]),
            (hiding.key_of(KEY, 3), None, [(3, None)]),
        ],
        ids=["counts", "buckets", "reactors", "thread", "stream", "bans", "hidden"],
    )
    async def test_a_bad_note_is_found(self, harness, key, record, found):
        scene = await room(harness)
        await scene.im.react(2, G, 2, "+")
        await scene.say(2, G, reply_to=2)
        await scene.im.start_stream(1, G)
        await scene.im.remove_members(G, [9], ban=True)
        await scene.im.hide_messages(3, G, [2])
        await scene.im.settle()
        await overwrite(scene, key, commit_notes.following(None, record))
        assert await scene.findings() == [("bad_note", user, G, seq) for user, seq in found]

    async def test_an_index_of_blocks_must_agree_with_the_heads(self, harness):
        scene = await Scene.open(harness)
        await scene.im.block(1, 2)
        key = notes.blocked_key(0, 1, notes.bucket_of(2, 16))
        (listed,) = await scene.stores.messages.notes([key])
        await overwrite(scene, key, encode(replace(Blocked(), serial=9)))
        assert await scene.findings() == [("bad_note", 1, AB, None)]
        await scene.im.unblock(1, 2)
        await scene.im.block(1, next(n for n in range(3, 999) if notes.bucket_of(n, 16) == key[-1]))
        await scene.im.settle()
        await overwrite(scene, key, listed)
        assert ("bad_note", 1, AB, None) in await scene.findings()

    async def test_notes_on_their_way_are_no_defect(self, harness):
        scene = await Scene.open(harness, workers=False)
        await scene.im.send(1, AB, "m")
        harness.fail(scene.stores.messages, "swap_notes")
        with pytest.raises(OutcomeUnknown):
            await scene.im.react(2, AB, 1, "+")
        assert await scene.findings() == []
