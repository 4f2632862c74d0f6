"""The protocol's requests, on one process and on a split stack. A and B are on two gateways."""

import asyncio
import json
import os

import pytest

from qim_servers._wire import qim_pb2 as pb
from qim_store import (
    Conflict,
    CursorInvalid,
    InvalidArgument,
    NotFound,
    PayloadTooLarge,
    PermissionDenied,
)
from tests.stack.raw import eventually, logged_in, texts

A, B, C = 1, 2, 2**63 - 1
AB = "d_1_2"
MIB = 1 << 20


@pytest.mark.parametrize("transport", ["url", "websocket"])
async def test_a_message_is_acknowledged_pushed_and_pulled(stack, tenant, transport):
    one, two = (getattr(gateway, transport) for gateway in stack)
    async with logged_in(one, A, tenant) as a, logged_in(two, B, tenant) as b:
        first = await b.say(AB, "?")
        await a.pushed(), await b.pushed()
        fields = {"type": "note", "mentions": ["2"], "reply_to": first.conversation_seq}
        ack = await a.say(AB, "né 你好", "k", metadata='{"a": [1]}', retention_ms=10**7, **fields)
        assert (ack.client_message_id, ack.duplicate, ack.durability) == ("k", False, "synced")

        (theirs,), (own,) = await b.pushed(), await a.pushed()
        message = theirs.message
        assert (message.text, message.sender, message.message_id) == (
            "né 你好",
            "1",
            ack.message_id,
        )
        assert {name: getattr(message, name) for name in fields} == fields
        assert json.loads(message.metadata) == {"a": [1]}
        assert message.expires_ms == message.created_ms + 10**7
        assert (theirs.mentioned, message.client_message_id) == (True, "")
        assert (own.mentioned, own.message.client_message_id) == (False, "k")
        # The push moved no cursor, and was what the pull is.
        assert (await b.pull(2))[1] == theirs
        assert (await a.pull(2))[1] == own


async def test_a_retry_on_another_gateway_is_the_same_message(stack, tenant):
    async with logged_in(stack.one.url, A, tenant) as a:
        first = await a.say(AB, "once", "k")
    async with logged_in(stack.two.url, A, tenant) as a:
        again = await a.say(AB, "once", "k")
        assert (again.message_id, again.duplicate) == (first.message_id, True)
        with pytest.raises(Conflict):
            await a.say(AB, "other", "k")
        await a.say(AB, "end")
        assert texts(await a.pull(2)) == ["once", "end"]


async def test_overlapping_sends_keep_their_order(stack, tenant):
    async with logged_in(stack.one.url, A, tenant) as a, logged_in(stack.two.url, B, tenant) as b:
        said = list(map(str, range(30)))
        await asyncio.gather(*(a.say(AB, text) for text in said))
        assert texts(await b.pull(30)) == said


async def test_edits_and_recalls_are_the_authors_and_are_pulled(stack, tenant):
    async with logged_in(stack.one.url, A, tenant) as a, logged_in(stack.two.url, B, tenant) as b:
        target = {
            "conversation_id": AB,
            "conversation_seq": (await a.say(AB, "x")).conversation_seq,
        }
        await b.pull(1)
        for request in pb.EditMessage(text="mine", **target), pb.RecallMessage(**target):
            with pytest.raises(PermissionDenied):
                await b.ask(request)
        edited = await a.ask(pb.EditMessage(text="y", if_revision=0, **target))
        assert (edited.text, edited.revision, edited.state) == ("y", 1, pb.Message.EDITED)
        with pytest.raises(Conflict):
            await a.ask(pb.EditMessage(text="z", if_revision=0, **target))
        assert [(e.kind, e.message.text) for e in await b.pull(1)] == [(pb.Event.EDIT, "y")]
        await a.ask(pb.RecallMessage(**target))
        (recall,) = await b.pull(1)
        assert (recall.kind, recall.message.WhichOneof("body")) == (pb.Event.RECALL, None)
        (stone,) = (await b.ask(pb.PullHistory(conversation_id=AB))).messages
        assert (stone.state, stone.text) == (pb.Message.RECALLED, "")


async def test_history_pages_both_ways(stack, tenant):
    async with logged_in(stack.one.url, A, tenant) as a:
        for body in "", b"\xff", "c":
            await a.say(AB, body)
        newest = await a.ask(pb.PullHistory(conversation_id=AB, limit=2))
        assert [(m.binary, m.text) for m in newest.messages] == [(b"\xff", ""), (b"", "c")]
        oldest = await a.ask(pb.PullHistory(conversation_id=AB, before=newest.next))
        assert [m.WhichOneof("body") for m in oldest.messages] == ["text"]
        assert not oldest.HasField("next")
        forward = await a.ask(pb.PullHistory(conversation_id=AB, after=0, limit=1))
        assert forward.messages == oldest.messages
        with pytest.raises(PermissionDenied):
            await a.ask(pb.PullHistory(conversation_id="d_2_3"))


async def test_reading_on_one_device_clears_the_badge_on_another(stack, tenant):
    async with (
        logged_in(stack.one.url, A, tenant) as a,
        logged_in(stack.one.url, B, tenant, "phone") as phone,
        logged_in(stack.two.url, B, tenant, "laptop") as laptop,
    ):
        first = await a.say(AB, "1")
        await a.say(AB, "2", mentions=["2"])
        await a.say(AB, "3", silent=True)
        await phone.pull(3), await laptop.pull(3)

        async def sessions():
            return (await laptop.ask(pb.PullSessionList())).sessions

        (session,) = await eventually(sessions)
        assert (session.peer, session.last_message.text) == ("1", "3")
        assert session.unread == pb.Unread(count=2, exact=True, mentions=1)
        read = {"conversation_id": AB, "read_seq": first.conversation_seq}
        delta = await phone.ask(pb.MarkRead(**read))
        assert delta == pb.SessionDelta(unread=pb.Unread(count=1, exact=True, mentions=1), **read)
        assert await laptop.notice(pb.ReadSync) == pb.ReadSync(**read)
        assert [event.read_seq for event in await laptop.pull(1)] == [first.conversation_seq]
        assert pb.ReadSync not in map(type, a.notices)


async def test_who_may_change_a_group(stack, tenant):
    async with (
        logged_in(stack.one.url, A, tenant) as a,
        logged_in(stack.two.url, B, tenant) as b,
        logged_in(stack.two.url, C, tenant) as c,
    ):
        create = pb.CreateGroup(client_group_id="team", members=["2"])
        name = (await a.ask(create)).conversation_id
        assert (await a.ask(create)).conversation_id == name
        assert int(name[2:]) >= 2**62
        group = {"conversation_id": name}
        await a.say(name, "before")
        for refused in (
            pb.AddMembers(users=[str(C)], **group),
            pb.RemoveMembers(users=["2"], **group),
            pb.PullMembers(**group),
            pb.PullHistory(**group),
            pb.Typing(**group),
            pb.SendMessage(client_message_id="k", text="let me in", **group),
        ):
            with pytest.raises(PermissionDenied):
                await c.ask(refused)
        await b.ask(pb.AddMembers(users=[str(C)], **group))
        with pytest.raises(PermissionDenied):
            await b.ask(pb.RemoveMembers(users=[str(C)], **group))
        first = await c.ask(pb.PullMembers(limit=2, **group))
        rest = await c.ask(pb.PullMembers(page_token=first.next, **group))
        assert (first.users, rest.users, rest.next) == (["1", "2"], [str(C)], "")
        during = await a.say(name, "during")
        assert texts(await c.pushed()) == ["during"]
        await a.ask(pb.RemoveMembers(users=[str(C)], **group))
        await b.ask(pb.RemoveMembers(users=["2"], **group))
        await a.say(name, "after")

        joined, message, removed = await c.pull(3)
        assert (joined.actor, joined.added, removed.actor) == ("2", [str(C)], "1")
        history = await c.ask(pb.PullHistory(**group))
        assert texts(history.messages) == texts([message]) == ["during"]
        assert history.membership_edges == [during.conversation_seq + n for n in (-1, 1)]
        assert (await b.ask(create)).conversation_id != name


async def test_a_groups_push_differs_for_the_sender_and_the_mentioned(stack, tenant):
    async with (
        logged_in(stack.one.url, A, tenant) as a,
        logged_in(stack.one.url, B, tenant) as b,
        logged_in(stack.one.url, C, tenant) as c,
    ):
        create = pb.CreateGroup(client_group_id="team", members=["2", str(C)])
        await a.say((await a.ask(create)).conversation_id, "@2", "k", mentions=["2"])
        events = [event for device in (a, b, c) for event in await device.pushed()]
        found = [(event.message.client_message_id, event.mentioned) for event in events]
        assert found == [("k", False), ("", True), ("", False)]


async def test_typing_reaches_the_others_only(stack, tenant):
    async with (
        logged_in(stack.one.url, A, tenant) as a,
        logged_in(stack.two.url, B, tenant) as b,
        logged_in(stack.two.url, C, tenant) as c,
    ):
        await a.ask(pb.Typing(conversation_id=AB, user="7"))
        assert await b.notice(pb.Typing) == pb.Typing(conversation_id=AB, user="1")
        await a.ask(pb.Ping()), await c.ask(pb.Ping())
        assert pb.Typing not in map(type, a.notices + c.notices)


async def test_a_room_numbers_its_messages_for_every_gateway(stack, tenant):
    async with (
        logged_in(stack.one.url, A, tenant) as a,
        logged_in(stack.two.url, B, tenant) as b,
        logged_in(stack.two.url, B, tenant + 10**6) as foreigner,
    ):
        with pytest.raises(PermissionDenied):
            await a.ask(pb.RoomSend(room="lobby", text="knock"))
        epoch = (await a.ask(pb.RoomJoin(room="lobby"))).room_epoch
        await foreigner.ask(pb.RoomJoin(room="lobby"))
        for text in "12":
            await a.ask(pb.RoomSend(room="lobby", text=text))
        joined = await b.ask(pb.RoomJoin(room="lobby", room_epoch=epoch, after_seq=1))
        assert (joined.room_epoch, texts(joined.messages)) == (epoch, ["2"])
        sent = await b.ask(pb.RoomSend(room="lobby", text="3"))
        assert [(m.room_seq, m.sender) for m in sent.messages] == [(3, "2")]
        for device in a, b:
            await device.notice(pb.RoomBatch, lambda batch: batch == sent)
        await b.ask(pb.RoomLeave(room="lobby"))
        b.notices.clear()
        await b.ask(pb.RoomJoin(room="other")), await a.ask(pb.RoomJoin(room="other"))
        await a.ask(pb.RoomSend(room="lobby", text="4"))
        last = await a.ask(pb.RoomSend(room="other", text="5"))
        assert await b.notice(pb.RoomBatch) == last
        assert pb.RoomBatch not in map(type, foreigner.notices)


async def test_a_second_login_of_a_device_kicks_the_first(stack, tenant):
    async with (
        logged_in(stack.one.url, B, tenant, "phone") as old,
        logged_in(stack.one.url, B, tenant, "laptop") as laptop,
        logged_in(stack.two.url, B, tenant, "phone") as new,
    ):
        epoch = new.welcome.session_epoch
        assert epoch > old.welcome.session_epoch
        kicked = pb.Kicked(reason=pb.Kicked.REPLACED, session_epoch=epoch)
        assert await old.notice(pb.Kicked) == kicked
        await old.ended()
        await laptop.say(AB, "still here")
        assert texts(await new.pushed()) == texts(await laptop.pushed()) == ["still here"]


async def test_tenants_never_meet(stack, tenant):
    async with (
        logged_in(stack.one.url, A, tenant) as a,
        logged_in(stack.two.url, A, tenant + 10**6) as namesake,
    ):
        await a.say(AB, "ours")
        await a.pull(1)
        await namesake.say(AB, "theirs")
        assert texts(await namesake.pushed()) == texts(await namesake.pull(1)) == ["theirs"]
        with pytest.raises(CursorInvalid):
            await namesake.ask(pb.PullMailbox(cursor=a.cursor))


async def test_a_cursor_is_one_users_and_one_devices(stack, tenant):
    async with logged_in(stack.one.url, A, tenant) as a:
        await a.pull(0)
    for user, device in (B, ""), (A, "other"):
        async with logged_in(stack.two.url, user, tenant, device) as other:
            with pytest.raises(CursorInvalid):
                await other.ask(pb.PullMailbox(cursor=a.cursor))


@pytest.mark.parametrize("transport", ["url", "websocket"])
async def test_large_messages_come_in_pages_that_fit(stack, tenant, transport):
    one, two = (getattr(gateway, transport) for gateway in stack)
    async with logged_in(one, A, tenant) as a, logged_in(two, B, tenant) as b:
        bodies = [os.urandom(MIB) for _ in range(4)] + [bytes(MIB)]
        for body in bodies:
            await a.say(AB, body)
        assert [event.message.binary for event in await b.pull(5)] == bodies
        assert not any(push.events for push in b.notices)
        page = await b.ask(pb.PullHistory(conversation_id=AB))
        assert [message.binary for message in page.messages] == bodies[-2:]
        assert page.HasField("next")


async def test_bad_arguments_are_answered_and_the_connection_goes_on(stack, tenant):
    send = {"conversation_id": AB, "client_message_id": "k"}
    async with logged_in(stack.one.url, A, tenant) as a:
        for request, error, words in (
            (pb.SendMessage(conversation_id=AB), InvalidArgument, "client_message_id"),
            (pb.SendMessage(**send | {"conversation_id": "d_2_1"}), InvalidArgument, "d_2_1"),
            (pb.SendMessage(**send | {"conversation_id": "g_5"}), NotFound, "no group"),
            (pb.SendMessage(binary=bytes(MIB + 1), **send), PayloadTooLarge, "body"),
            (pb.SendMessage(mentions=["02"], **send), InvalidArgument, "'02'"),
            (pb.SendMessage(mentions=["2"] * 1001, **send), PayloadTooLarge, "mentions"),
            (pb.SendMessage(metadata="[" * 50_000, **send), InvalidArgument, "JSON object"),
            (pb.SendMessage(metadata='{"a": NaN}', **send), InvalidArgument, "metadata"),
            (pb.SendMessage(metadata='{"a": "\\ud800"}', **send), InvalidArgument, "metadata"),
            (pb.SendMessage(retention_ms=2**64 - 1, **send), InvalidArgument, "retention"),
            (pb.SendMessage(reply_to=2**64 - 1, **send), InvalidArgument, "reply_to"),
            (pb.RecallMessage(conversation_id=AB, conversation_seq=9), NotFound, "no message"),
            (pb.MarkRead(conversation_id=AB, read_seq=2**64 - 1), InvalidArgument, "seq"),
            (pb.PullHistory(conversation_id=AB, before=2**64 - 1), InvalidArgument, "before"),
            (pb.PullMailbox(cursor="x" * 9_000), PayloadTooLarge, "PullMailbox"),
            (pb.PullSessionList(page_token="é"), CursorInvalid, "page_token"),
            (pb.CreateGroup(members=["2"]), InvalidArgument, "client_group_id"),
            (pb.AddMembers(conversation_id=AB, users=["3"]), InvalidArgument, "direct"),
            (pb.RoomJoin(), InvalidArgument, "room"),
            (pb.Auth(), InvalidArgument, "opcode"),
            (pb.Pong(), InvalidArgument, "opcode"),
        ):
            with pytest.raises(error, match=words):
                await a.ask(request)
        await a.say(AB, "fine", "k")
        assert texts(await a.pull(1)) == ["fine"]
