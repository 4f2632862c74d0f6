"""Random histories, after which lists and badges must equal what the other calls say."""

import random
from contextlib import suppress
from datetime import timedelta

import pytest

from qim_store import Outgoing, QimError, Unread, direct, group
from qim_store._formats import ids
from qim_store._read import badge_snapshot, counting
from qim_store._rules import inbox, tallies
from qim_store._storage.membership import accesses_of
from qim_store._storage.notes import cleared_seqs
from qim_store.testing._harness import Suite
from qim_store.testing._messenger.snapshots import shrink_snapshots
from tests.long import LONG

ME, OTHERS = 1, (2, 3, 4)
GROUPS = [
    {},
    {"history": "shared"},
    {"delivery": "mention_only"},
    {"delivery": "mention_only", "history": "shared"},
]
CHATS = [direct(ME, peer) for peer in (ME, *OTHERS)] + [group(n) for n in range(len(GROUPS))]
BADGE_LIMIT = 8
WEIGHTS = {"send": 12, "revise": 4, "read": 3, "mark": 4, "members": 3, "hold": 1}


async def owed(im):
    """The list, hidden items included, and the badge, with no snapshot."""
    stores, rows, shares = im._core.stores, [], []
    keys = await stores.sessions.conversations(0, ME, None, 100)
    accesses = await accesses_of(stores.messages, ME, keys)
    clearings = await cleared_seqs(stores.messages, ME, keys)
    for access, cleared in zip(accesses, clearings, strict=True):
        chat = ids.conversation_id(access.conversation)
        state, unread = await im.update_inbox(ME, chat), await im.unread(ME, chat)
        (read_seq,) = await stores.sessions.read_positions([(access.conversation, ME)])
        last = (await im.history(ME, chat, limit=1)).messages
        if not inbox.is_cleared(access, cleared):
            item = chat, last[0] if last else None, unread, read_seq, state
            rows.append(((state.pinned, access.activity), item))
        if access.is_member and not state.hidden:
            count = 0 if state.muted else max(unread.count, state.marked_unread)
            shares.append((count, unread.exact, unread.mentions))
    counts, exact, mentions = zip((0, True, 0), *shares, strict=True)
    items = [item for _, item in sorted(rows, key=lambda row: row[0], reverse=True)]
    return items, Unread(sum(counts), all(exact), sum(mentions))


async def check(im, rng):
    items, badge = await owed(im)
    if rng.random() < 0.7:
        hidden, limit = rng.random() < 0.5, rng.choice([1, 3, 50])
        found, token = [], None
        while not found or token:
            page = await im.conversations(ME, limit=limit, page_token=token, include_hidden=hidden)
            found += [
                (i.conversation_id, i.last_message, i.unread, i.read_seq, i.inbox)
                for i in page.items
            ]
            token = page.next
            if not found:
                break
        assert found == [item for item in items if hidden or not item[-1].hidden]
    if rng.random() < 0.7:
        total = await im.unread_total(ME)
        if badge.count > badge_snapshot.UNREAD_TOTAL_PRECISE_LIMIT:
            assert (total.count, total.exact) == (BADGE_LIMIT, False)
            assert total.mentions <= badge.mentions
        else:
            assert total == badge


async def change(im, rng, sent, lifetimes):
    chat, user = rng.choice(CHATS), rng.choice((ME, *OTHERS))
    if chat.startswith("d"):
        user = rng.choice([int(part) for part in chat.split("_")[1:]])
    (what,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
    if what == "send":
        drafts = [
            Outgoing(
                user,
                chat,
                rng.choice(["short", "long" * 300]),
                mentions=rng.choice([(), (), (), (ME,)]),
                metadata=rng.choice([None, None, {"k": 1}]),
                counts_as_unread=rng.random() < 0.8,
                retention=rng.choice(lifetimes),
            )
            for _ in range(rng.choice([1, 1, 2, 5]))
        ]
        for ack in await im.send_many(drafts):
            if not isinstance(ack, QimError):
                sent.append((user, chat, ack.conversation_seq))
    elif what == "revise":
        message = rng.choice(sent[-8:])
        mentions = rng.choice([(), (ME,)])
        if rng.random() < 0.5:
            await im.edit(*message, f"edit {rng.random()}", mentions=mentions)
        else:
            await im.recall(*message)
    elif what == "read":
        await im.mark_read(ME, *rng.choice(sent[-8:])[1:])
    elif what == "mark":
        name = rng.choice(["pinned", "muted", "hidden", "marked_unread"])
        await im.update_inbox(ME, chat, **{name: rng.random() < 0.5})
    elif what == "members":
        method = im.add_members if rng.random() < 0.7 else im.remove_members
        await method(chat, [rng.choice([ME, user])])
    else:
        method = im.hold if rng.random() < 0.3 else im.release_hold
        await method(conversation=rng.choice([chat, chat, None]))


class TestRandomHistories(Suite):
    url = "memory://"

    @pytest.mark.parametrize("seed", range(100 if LONG else 4))
    async def test_lists_and_badges_equal_their_definition(self, harness, monkeypatch, seed):
        rng, lifetimes = random.Random(seed), [None]
        shrink_snapshots(monkeypatch, rng.choice([1, 4, 30]))
        monkeypatch.setattr(counting, "SHORT_SPAN_SEQS", rng.choice([1, 16]))
        monkeypatch.setattr(tallies, "_CHEAP_ROWS", 2)
        if seed % 2:  # where a count gives up among expired messages is not defined
            lifetimes += [timedelta(seconds=20), timedelta(seconds=100)]
        else:
            for module in inbox, tallies:
                monkeypatch.setattr(module, "UNREAD_PRECISE_LIMIT", 3)
                monkeypatch.setattr(module, "UNREAD_SCAN_BUDGET", 6)
            monkeypatch.setattr(badge_snapshot, "UNREAD_TOTAL_PRECISE_LIMIT", BADGE_LIMIT)
            monkeypatch.setattr(badge_snapshot, "_COUNTED_IN_A_STEP", 2)
        im = await harness.open(mailbox_max_entries=rng.choice([8, 1_000]))
        if seed % 4 >= 2:
            harness.deliver_in_stages(harness.stores(im).mailboxes.backend)
        other = await harness.second_writer(im, workers=False)
        for number, modes in enumerate(GROUPS):
            await im.create_group(number, [ME, *OTHERS], **modes)
        sent = [(ME, chat, (await im.send(ME, chat, "first")).conversation_seq) for chat in CHATS]
        await im.settle()
        delivers, ahead_s = True, 0
        for _ in range(300):
            with suppress(QimError):
                await change(rng.choice([im, other]), rng, sent, lifetimes)
            chance = rng.random()
            if chance < 0.06:
                delivers = chance < 0.04
                im = await harness.restart(im, workers=delivers)
            elif chance < 0.16:
                harness.clock.advance(rng.choice([5, 30]))
            elif chance < 0.18:
                harness.clock.jump(-ahead_s or 7_200)
                ahead_s = 7_200 - ahead_s
            elif chance < 0.19 and delivers:
                await im.erase_user(rng.choice([ME, 2]))
            if delivers and rng.random() < 0.5:
                await im.settle()
            await check(rng.choice([im, im, other]), rng)
