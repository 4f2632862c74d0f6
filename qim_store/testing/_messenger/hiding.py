"""Deleting messages for oneself: `hide_messages` and `clear_history`."""

import pytest

from qim_store import APP, Messenger, NotFound, PayloadTooLarge, PermissionDenied, group
from qim_store._rules import hiding
from qim_store.testing._harness import Harness, Suite, each_raises
from qim_store.testing._messenger.sample import AB, AC, A, B, C, G, numbered, say
from qim_store.testing._messenger.seen import (
    Devices,
    badge,
    events_of,
    listed,
    preview,
    received,
    shown,
)
from qim_store.testing._messenger.snapshots import shrink_snapshots
from qim_store.testing._messenger.support import die_after_commit, kinds, overtaking, texts


class HidingSuite(Suite):
    @pytest.mark.parametrize("stored", [False, True], ids=["counted", "from_a_snapshot"])
    async def test_hidden_messages_leave_all_that_their_user_reads(
        self, harness: Harness, im: Messenger, monkeypatch: pytest.MonkeyPatch, stored: bool
    ) -> None:
        if stored:
            shrink_snapshots(monkeypatch, save_after=1)
        await im.create_group(7, [A, B, C], delivery="mention_only" if stored else "all")
        await say(im, B, AB, "direct")
        await say(im, C, AC, "direct")
        await im.settle()  # or a later message might overtake these, in another conversation
        first, _, last = await say(im, B, G, "m1", "m2", "L" * 100_000, mentions=[A])
        web = await harness.second_writer(im, workers=False)

        async def check(left: list[str]) -> None:
            for handle in im, web:
                assert await badge(handle, A) == (2 + len(left), len(left))
                assert await preview(handle, A, G) == (left[-1] if left else None)
                assert await shown(handle, A, G) == left
                assert await received(handle, A) == ["direct", "direct", *left]
                item = await handle.conversation(A, G)
                assert item == (await listed(handle, A))[G]
                assert item.unread == await handle.unread(A, G)

        await check(["m1", "m2", "L" * 100_000])
        devices = await Devices.of(im, A, B, C)
        for _ in range(2):
            await web.hide_messages(A, G, [last, first, last, 999])
        await im.hide_messages(A, G, [])
        assert await devices.news() == {A: ["hide"]}
        assert devices.events[A][0].hidden_seqs == (first, last)
        await check(["m2"])
        assert await im.get_messages(A, G, [first, last]) == [None, None]
        await im.edit(B, G, last, "edited")
        await im.recall(B, G, first)
        assert A not in await devices.news()

        for _ in range(2):
            await im.clear_history(A, G)
        assert await devices.news() == {A: ["clear"]}
        assert devices.events[A][0].through_seq == last
        await check([])
        assert list(await listed(im, A)) == [G, AC, AB]
        await say(im, B, G, "new", mentions=[A])
        await web.close()
        web = im = await harness.restart(im)
        await check(["new"])
        assert await shown(im, C, G) == [None, "m2", "edited", "new"]
        assert len((await im.history(APP, G)).messages) == 4

    async def test_pages_are_full_around_hidden_messages(
        self, im: Messenger, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.setattr(hiding, "_SEQS_IN_AN_EVENT", 20)
        by_seq = dict(zip(await say(im, B, AB, *numbered(60)), numbered(60), strict=True))
        hidden = [1, 3, 4, *range(10, 50), 55, 60]
        await im.hide_messages(A, AB, hidden)
        left = [text for seq, text in by_seq.items() if seq not in hidden]
        for bound, start in ("before", None), ("after", 0):
            pages = [page := await im.history(A, AB, limit=5, **{bound: start})]
            while page.next is not None:
                pages.append(page := await im.history(A, AB, limit=5, **{bound: page.next}))
            assert [len(own.messages) for own in pages] == [5, 5, 5]
            ordered = pages if bound == "after" else reversed(pages)
            assert [text for own in ordered for text in texts(own.messages)] == left
        events = await events_of(im, A, limit=7)
        assert [seq for own in events for seq in own.hidden_seqs] == hidden
        assert (await received(im, A, limit=7), await badge(im, A)) == (left, (15, 0))

    async def test_a_former_member_clears_only_up_to_their_leave(self, im: Messenger) -> None:
        await im.create_group(7, [A, B])
        seen = await im.send(B, G, "seen")
        await im.remove_members(G, [A])
        unseen = await im.send(B, G, "unseen")
        await im.clear_history(A, G)
        await im.settle()
        through_seq = (await im.sync(A)).events[-1].through_seq or 0
        assert seen.conversation_seq <= through_seq < unseen.conversation_seq
        assert await shown(im, A, G) == []

    async def test_hiding_needs_membership_has_a_limit_and_ignores_holds(
        self, im: Messenger, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.setattr(hiding, "HIDDEN_RUNS_MAX", 2)
        await im.clear_history(A, AB)
        await im.hide_messages(A, AB, [1])  # it is not there yet, so this is passed over
        await say(im, B, AB, *numbered(7))
        await say(im.tenant(1), B, AB, "elsewhere")
        await im.hold(conversation=AB)
        await each_raises(PermissionDenied, im.hide_messages(C, AB, [1]), im.clear_history(C, AB))
        await each_raises(
            NotFound, im.hide_messages(A, group(9), [1]), im.clear_history(A, group(9))
        )
        await im.hide_messages(A, AB, [2, 4])
        await each_raises(
            PayloadTooLarge, im.hide_messages(A, AB, [6]), im.hide_messages(A, AB, range(10_001))
        )
        await im.hide_messages(A, AB, [3, 6])
        assert await shown(im, A, AB) == ["m0", "m4", "m6"]
        await im.clear_history(A, AB)
        assert (await shown(im, A, AB), await shown(im, B, AB)) == ([], numbered(7))
        assert await shown(im.tenant(1), A, AB) == await received(im.tenant(1), A) == ["elsewhere"]

    async def test_no_hiding_is_lost_to_a_race_or_a_writers_death(
        self, harness: Harness, im: Messenger
    ) -> None:
        await say(im, B, AB, *numbered(5))
        async with overtaking(harness, im, im.hide_messages(A, AB, [1])) as (slow, other):
            await other.hide_messages(A, AB, [3])
            await other.hide_messages(B, AB, [2])
        await slow
        assert (await shown(im, A, AB), await badge(im, A)) == (["m1", "m3", "m4"], (3, 0))
        await die_after_commit(harness, im, lambda own: own.hide_messages(A, AB, [5]))
        await shown(im, A, AB)  # what these find before the recovery must not be kept
        await im.conversations(A)
        await im.unread_total(A)
        assert kinds(await events_of(im, A)) == ["message"] * 2 + ["hide"] * 3
        assert (await shown(im, A, AB), await badge(im, A)) == (["m1", "m3"], (2, 0))
        assert await preview(im, A, AB) == "m3"
        assert await shown(im, B, AB) == ["m0", "m2", "m3", "m4"]

    async def test_a_former_member_clears_only_what_came_before_they_left(
        self, im: Messenger
    ) -> None:
        await im.create_group(7, [A, B], history="shared")
        (before,) = await say(im, B, G, "before")
        await im.remove_members(G, [A], ban=True)
        devices = await Devices.of(im, A)
        (after,) = await say(im, B, G, "after")
        await im.clear_history(A, G)
        assert await devices.news() == {A: ["clear"]}
        assert before <= (devices.events[A][0].through_seq or 0) < after
        await say(im, B, G, "later")
        await im.clear_history(A, G)
        assert await devices.news() == {}
        await im.add_members(G, [A])
        assert await shown(im, A, G) == ["after", "later"]

    async def test_an_author_can_recall_a_hidden_message_but_not_edit_it(
        self, im: Messenger
    ) -> None:
        (seq,) = await say(im, A, AB, "mine", metadata={"place": "here"})
        await im.hide_messages(A, AB, [seq])
        await each_raises(NotFound, im.edit(A, AB, seq, "an edit returns its message"))
        await im.recall(A, AB, seq)
        assert await shown(im, B, AB) == [None]
