"""What outlives an older copy of the messages: users' positions, and the outbox's events."""

import json
import shutil
from datetime import timedelta

import pytest

from qim_store import CursorRebased, direct
from tests.repair.support import TEAM
from tests.repair.test_embedded import rolled_back, site_in


def test_new_messages_come_after_every_read_position(tmp_path):
    site = site_in(tmp_path, "messages")
    chats = {TEAM: 2, direct(1, 2): 2, direct(1, 6): 6}  # history loses the last one wholly

    async def read_more(im):
        for chat, reader in chats.items():
            acks = [await im.send(1, chat, "lost") for _ in range(3)]
            await im.mark_read(reader, chat, acks[-1].conversation_seq)
        await im.settle()

    async def unread_after_a_send(im):
        for chat in chats:
            await im.send(1, chat, "new")
        await im.settle()
        return [(await im.unread(reader, chat)).count for chat, reader in chats.items()]

    rolled_back(tmp_path, site, "messages", read_more)
    assert json.loads(site.qim("audit", "--json")[1])["defects"]["bad_position"] == 2
    assert site.repair()["sequences"] == 3
    assert site.using(unread_after_a_send) == [1, 1, 1]
    assert not site.repair()["rebased"]


def test_a_chat_that_was_hidden_beyond_history_comes_back_with_a_message(tmp_path):
    site, chat = site_in(tmp_path, "messages"), direct(1, 2)

    async def hide(im):
        await im.send(1, chat, "lost")
        await im.update_inbox(2, chat, hidden=True)

    async def is_hidden_after_a_send(im):
        await im.send(1, chat, "new")
        return (await im.conversation(2, chat)).inbox.hidden

    shutil.copytree(tmp_path / "messages", tmp_path / "copy")
    site.using(hide, workers=False)  # so fanout applies the change to the older copy
    shutil.rmtree(tmp_path / "messages")
    (tmp_path / "copy").rename(tmp_path / "messages")
    assert site.repair()["sequences"] == 1
    assert not site.using(is_hidden_after_a_send)


@pytest.mark.parametrize("is_used_first", [False, True])
def test_the_feeds_go_on_without_what_history_has_lost(tmp_path, is_used_first):
    site = site_in(tmp_path, "messages")
    site.using(lambda im: im.settle(), changes_retention=timedelta(days=1))

    async def lose(im):
        cursor = (await im.changes()).cursor
        ack = await im.send(1, direct(1, 2), "lost")
        await im.edit(1, direct(1, 2), ack.conversation_seq, "lost too")
        await im.send(5, direct(5, 6), "lost with its chat")
        await im.remove_members(TEAM, [4])
        await im.settle()
        return cursor

    async def take_its_sequence(im):
        await im.send(2, direct(1, 2), "new")
        await im.settle()

    async def feeds(im):
        events, cursor, has_more = [], None, True
        while has_more:
            page = await im.changes(cursor, limit=1)
            events += [own.message.text if own.message else own.kind.name for own in page.events]
            cursor, has_more = page.cursor, page.has_more
        return events, [own.message.text for own in (await im.notifications()).notifications]

    async def nothing(_):
        pass

    cursor, _ = rolled_back(tmp_path, site, "messages", lose)
    site.using(take_its_sequence if is_used_first else nothing)
    assert site.repair()["lost_events"] == 4
    site.using(nothing if is_used_first else take_its_sequence)
    with pytest.raises(CursorRebased):
        site.using(lambda im: im.changes(cursor))
    messages = ["first", "hello", "new"]
    assert site.using(feeds) == (["MEMBERSHIP", *messages], messages)
    assert not site.repair()["rebased"]


def test_the_feeds_omit_lost_events_whose_versions_were_used_again(tmp_path):
    site = site_in(tmp_path, "messages")
    site.using(lambda im: im.settle(), changes_retention=timedelta(days=1))

    async def lose(im):
        await im.remove_members(TEAM, [3])
        await im.recall(1, TEAM, 2)
        await im.settle()

    async def go_on(im):
        await im.add_members(TEAM, [7])
        await im.send(1, TEAM, "new")
        await im.settle()

    rolled_back(tmp_path, site, "messages", lose)
    site.using(go_on)
    site.repair()
    events = site.using(lambda im: im.changes()).events
    assert [own.kind.name for own in events] == ["MEMBERSHIP", *["MESSAGE"] * 3]
    assert not site.repair()["rebased"]
