"""What outlives an older copy of the messages: users' positions, and the outbox's events."""

import json
import shutil
from datetime import timedelta
from functools import partial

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
    kinds = ["MEMBERSHIP", "MESSAGE", "MESSAGE", "MEMBERSHIP", "MESSAGE"]
    assert [own.kind.name for own in events] == kinds
    assert not site.repair()["rebased"]


@pytest.mark.parametrize("reacts", [False, True])
def test_a_lost_removal_goes_though_another_change_took_its_sequence(tmp_path, reacts):
    site = site_in(tmp_path, "messages")

    async def lose(im):
        await im.remove_members(TEAM, [3])
        await im.settle()

    async def go_on(im):
        if reacts:  # so that no event in the outbox has the lost one's version
            await im.react(2, TEAM, 2, "x")
        await im.add_members(TEAM, [7])
        await im.settle()

    async def removals(im):
        events = [*(await im.changes()).events, *(await im.sync(3)).events]
        return [own.removed for own in events if own.removed]

    rolled_back(tmp_path, site, "messages", lose)
    site.using(go_on)
    assert site.repair()["rebased"]
    assert site.using(removals) == []


def test_a_lost_removal_goes_though_some_of_its_users_were_removed_again(tmp_path):
    site = site_in(tmp_path, "messages")

    async def remove(members, im):
        await im.remove_members(TEAM, members)
        await im.settle()

    rolled_back(tmp_path, site, "messages", partial(remove, [3, 4]))
    site.using(partial(remove, [3]))
    site.repair()
    events = site.using(lambda im: im.changes()).events
    assert [own.removed for own in events if own.removed] == [(3,)]


def test_a_mailbox_with_two_events_of_one_version_is_mended(tmp_path):
    site = site_in(tmp_path, "messages")

    async def freeze(im):
        await im.update_conversation(TEAM, frozen=True)
        await im.settle()

    async def go_on(im):
        await im.send(1, TEAM, "new")
        await im.settle()

    rolled_back(tmp_path, site, "messages", freeze)
    site.using(go_on)
    assert site.repair()["mailboxes"] == 4


def test_a_stream_keeps_its_notification_though_its_end_took_a_lost_version(tmp_path):
    site = site_in(tmp_path, "messages")

    async def lose(im):
        for number in range(8):
            await im.update_conversation(TEAM, info={"number": number})
        await im.settle()

    async def go_on(im):
        async with im.stream(2, TEAM) as stream:
            await stream.append("streamed")
        await im.settle()

    rolled_back(tmp_path, site, "messages", lose)
    site.using(go_on)
    site.repair()
    page = site.using(lambda im: im.notifications())
    assert [own.message.text for own in page.notifications] == ["first", "hello", "streamed"]


def test_a_lost_join_costs_its_user_only_the_badge_in_notifications(tmp_path):
    site = site_in(tmp_path, "messages")

    async def lose(im):
        await im.add_members(TEAM, [7])
        await im.settle()

    async def told(im):
        cursor = (await im.notifications(from_now=True)).cursor
        for user in 7, 6:
            await im.send(5, direct(5, user), "new")
        await im.settle()
        page = await im.notifications(cursor)
        return [
            (to.user, to.badge and to.badge.count)
            for n in page.notifications
            for to in n.recipients
        ]

    rolled_back(tmp_path, site, "messages", lose)
    assert site.qim("repair")[0] == 1
    assert site.using(told) == [(7, None), (6, 1)]
