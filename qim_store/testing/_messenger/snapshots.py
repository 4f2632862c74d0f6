"""A list and a badge come from snapshots, and must be just what reading everything would give."""

from collections import Counter
from collections.abc import Sized
from datetime import timedelta
from typing import Any

import pytest

from qim_store import Messenger, Outgoing, Overloaded, Unread, direct, group
from qim_store._formats import notes
from qim_store._read import badge_snapshot, news, snapshot, snapshot_cache
from qim_store._rules import list_order
from qim_store.contracts import MailboxPage
from qim_store.testing._harness import Harness, Suite
from qim_store.testing._messenger.sample import AB, A, B, C, G, acks, numbered, say

_PEERS = range(10, 22)
_READS = {
    "messages": ("heads", "get", "scan", "transitions", "notes", "swap_notes"),
    "sessions": ("conversations", "read_positions"),
    "mailboxes": ("range_scan",),
}


def without_deadlines(monkeypatch: pytest.MonkeyPatch) -> None:
    """On a slow machine, a call might otherwise give up, and read more than a test expects."""
    monkeypatch.setattr(snapshot, "_SAVE_PATIENCE_S", 1_000)
    monkeypatch.setattr(news, "_LOG_PATIENCE_S", 1_000)
    monkeypatch.setattr(snapshot_cache, "_MESSAGES_KEPT_S", 1_000)


def shrink_snapshots(monkeypatch: pytest.MonkeyPatch, save_after: int = 4) -> None:
    """Make a handful of conversations take the paths that thousands do."""
    without_deadlines(monkeypatch)
    monkeypatch.setattr(snapshot, "FOLLOW_FROM_SIZE", 2)
    monkeypatch.setattr(snapshot, "_WATCH_OUTBOX_FROM", 2)
    monkeypatch.setattr(snapshot, "SAVE_AFTER_WORK", save_after)
    monkeypatch.setattr(list_order, "PIECE_KEYS", 2)
    monkeypatch.setattr(badge_snapshot, "PIECE_BYTES", 100)


def count_rows(harness: Harness, im: Messenger) -> Counter[str]:
    """From now on, count the rows that each of the stores' reads returns, by its name."""
    rows = Counter[str]()

    def wrap(store: object, method: str) -> None:
        real = getattr(store, method)

        async def counted(*args: Any, **kwargs: Any) -> Any:
            answer = await real(*args, **kwargs)
            found: Sized = answer.entries if isinstance(answer, MailboxPage) else answer
            rows[method] += len(found)
            return answer

        setattr(store, method, counted)

    async def counted_recent(*args: Any) -> Any:
        answer = await recent(*args)
        for own in answer or ():
            rows.update(heads=1, read_positions=1, get=len(own.messages))
        return answer

    recent = (sessions := harness.stores(im).sessions).recent
    vars(sessions)["recent"] = counted_recent
    for name, methods in _READS.items():
        for method in methods:
            wrap(getattr(harness.stores(im), name), method)
    return rows


async def _fill(im: Messenger) -> None:
    """Give A a chat with one unread message for each peer, and have both snapshots stored."""
    for peer in _PEERS:
        await im.send(peer, direct(A, peer), f"from {peer}")
    await im.settle()
    assert await _peers(im) == [*reversed(_PEERS)]
    assert await im.unread_total(A) == Unread(len(_PEERS), True, 0)


async def _peers(im: Messenger, limit: int = 5) -> list[int | None]:
    found, token = list[int | None](), None
    while True:
        page = await im.conversations(A, limit=limit, page_token=token)
        found += [item.peer for item in page.items]
        if (token := page.next) is None:
            return found


async def _top(im: Messenger) -> tuple[str, str | None, int]:
    (item,) = (await im.conversations(A, limit=1)).items
    text = None if item.last_message is None else item.last_message.text
    return item.conversation_id, text, item.unread.count


class SnapshotSuite(Suite):
    @pytest.fixture
    def small(self, monkeypatch: pytest.MonkeyPatch) -> None:
        shrink_snapshots(monkeypatch)

    async def test_a_new_handle_reads_only_the_page_and_what_is_new(
        self, harness: Harness, im: Messenger, small: None
    ) -> None:
        await _fill(im)
        await im.send(10, direct(A, 10), "new")
        await im.settle()
        im = await harness.restart(im)
        rows = count_rows(harness, im)
        assert [item.peer for item in (await im.conversations(A, limit=2)).items] == [10, 21]
        assert await im.unread_total(A) == Unread(len(_PEERS) + 1, True, 0)
        assert (rows["conversations"], rows["heads"], rows["swap_notes"]) == (0, 3, 0)

    async def test_an_acknowledged_write_shows_before_it_is_delivered(
        self, harness: Harness, im: Messenger, small: None
    ) -> None:
        await _fill(im)
        im = await harness.restart(im, workers=False)
        other, chat = await harness.second_writer(im), direct(A, 10)
        assert await _top(im) == (direct(A, 21), "from 21", 1)
        first, second = await say(other, 10, chat, "m1", "secret")
        assert await _top(im) == (chat, "secret", 3)
        await other.recall(10, chat, second)
        assert await _top(im) == (chat, None, 2)
        await other.mark_read(A, chat, first)
        assert await _top(im) == (chat, None, 0)
        await other.update_inbox(A, direct(A, 11), pinned=True, muted=True)
        assert await _top(im) == (direct(A, 11), "from 11", 1)
        assert await im.unread_total(A) == Unread(len(_PEERS) - 2, True, 0)

    async def test_a_mention_only_group_moves_with_no_event(
        self, harness: Harness, im: Messenger, small: None
    ) -> None:
        await _fill(im)
        await im.create_group(7, [A, B], delivery="mention_only")
        await im.settle()
        assert await _top(im) == (G, None, 0)
        assert (await im.unread_total(A)).count == len(_PEERS)
        (seq,) = await say(im, B, G, "m")
        await im.settle()
        assert await _top(im) == (G, "m", 1)
        await im.edit(B, G, seq, "edited")
        await im.settle()
        assert await _top(im) == (G, "edited", 1)
        assert (await im.unread_total(A)).count == len(_PEERS) + 1

    async def test_a_hold_and_its_end_reach_snapshots_with_no_event(
        self, harness: Harness, im: Messenger, small: None
    ) -> None:
        await _fill(im)
        await say(im, B, AB, "brief", retention=timedelta(minutes=1))
        await say(im, B, AB, "lasting")
        await im.hold(conversation=AB)
        await im.settle()
        harness.clock.advance(61)
        assert await _top(im) == (AB, "lasting", 2)
        assert (await im.unread_total(A)).count == len(_PEERS) + 2
        await im.release_hold(conversation=AB)
        await im.settle()
        assert await _top(im) == (AB, "lasting", 1)
        assert (await im.unread_total(A)).count == len(_PEERS) + 1

    async def test_a_list_outlives_the_entries_since_its_snapshot(
        self, harness: Harness, small: None
    ) -> None:
        im = await harness.open(mailbox_max_entries=2)
        await _fill(im)
        await say(im, 10, direct(A, 10), "pushed out")
        await say(im, 11, direct(A, 11), *numbered(3))
        await im.settle()
        assert (await _peers(im))[:3] == [11, 10, 21]
        assert (await im.unread_total(A)).count == len(_PEERS) + 4

    async def test_pieces_that_are_not_the_roots_own_are_not_believed(
        self, harness: Harness, im: Messenger, small: None
    ) -> None:
        await _fill(im)
        store = harness.stores(im).messages
        for kind in notes.SNAPSHOT_KINDS:
            keys = [notes.piece_key(notes.snapshot_key(0, A, kind), index) for index in (0, 1)]
            first, second = await store.notes(keys)
            assert first
            assert second
            assert all(await store.swap_notes([(keys[0], first, second), (keys[1], second, first)]))
        im = await harness.restart(im)
        assert await _peers(im) == [*reversed(_PEERS)]
        assert (await im.unread_total(A)).count == len(_PEERS)

    async def test_two_handles_take_turns_at_one_snapshot(
        self, harness: Harness, im: Messenger, small: None
    ) -> None:
        await _fill(im)
        other, order = await harness.second_writer(im, workers=False), [*reversed(_PEERS)]
        for turn in range(4):
            for peer in order[-3:]:
                await im.send(A, direct(A, peer), "again")
                order.insert(0, order.pop(order.index(peer)))
            await im.settle()
            assert await _peers(other if turn % 2 else im, limit=9) == order

    async def test_a_store_that_takes_no_snapshot_is_still_read(
        self, harness: Harness, im: Messenger, small: None
    ) -> None:
        await im.send(C, direct(C, C), "so that the store has its type of id")
        store = harness.stores(im).messages
        full = harness.fail(store, "swap_notes", Overloaded("the store is full"), times=None)
        await _fill(im)
        assert full.hits == 2  # once for each kind, and not at each call

    async def test_a_snapshot_holds_no_text_and_goes_with_its_user(
        self, harness: Harness, im: Messenger, small: None
    ) -> None:
        await _fill(im)
        await im.create_group(8, [A, B])
        acks(await im.send_many([Outgoing(B, group(8), "from B")]))
        roots = [notes.snapshot_key(0, A, kind) for kind in notes.SNAPSHOT_KINDS]
        keys = roots + [notes.piece_key(root, index) for root in roots for index in range(8)]
        stored = await harness.stores(im).messages.notes(keys)
        assert all(stored[:3])
        assert not any(b"from" in value for value in stored if value)
        await im.erase_user(A)
        assert not any(await harness.stores(im).messages.notes(keys))
        assert (await _peers(im), await im.unread_total(A)) == ([], Unread(0, True, 0))

    async def test_a_list_with_str_ids_follows_its_changes(self, harness: Harness) -> None:
        im: Any = await harness.open(ids=str)
        for sender, text in ("bob", "m1"), ("eve", "m2"), ("bob", "m3"):
            await im.send(sender, direct("ann", sender), text)
            await im.settle()
            items = (await im.conversations("ann")).items
            assert (items[0].peer, items[0].last_message.text) == (sender, text)
        assert [item.last_message.sender for item in items] == ["bob", "eve"]

    async def test_changing_a_previews_metadata_changes_no_later_page(self, im: Messenger) -> None:
        await im.send(B, AB, "m", metadata={"k": 1})
        await im.settle()
        for _ in range(2):
            (item,) = (await im.conversations(A)).items
            assert item.last_message is not None
            assert item.last_message.metadata == {"k": 1}
            item.last_message.metadata.clear()
