"""Stores whose users and groups are a str or a UUID."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any
from uuid import UUID

import pytest

from qim_store import (
    ConfigError,
    Messenger,
    NotFound,
    Outgoing,
    PermissionDenied,
    SendAck,
    direct,
    group,
)
from qim_store._messenger.named_ids.names import Names
from qim_store.contracts import MessageStore
from qim_store.testing._contracts.listings import all_pages
from qim_store.testing._harness import Harness, Suite
from qim_store.testing._messenger import seen
from qim_store.testing._messenger.sample import acks

_Asking = Callable[..., Awaitable[Any]]  # for a user of any type
events_of: _Asking = seen.events_of
received: _Asking = seen.received
listed: _Asking = seen.listed
shown: _Asking = seen.shown

_LOOK_ALIKES = [
    *(("a_b", "c"), ("a", "b_c"), ("A", "b_c"), ("a ", "b_c"), ("-41", "b_c")),
    *(("\u00e9", "c"), ("e\u0301", "c"), ("1", "c"), ("01", "c"), ("c", "c"), ("\0" * 200, "c")),
]


async def note_keys(store: MessageStore) -> set[bytes]:
    return await all_pages(store.list_notes, 1_000)


class IdSuite(Suite):
    @pytest.mark.parametrize("id_type", [str, UUID])
    async def test_every_call_takes_and_gives_the_stores_ids(
        self, harness: Harness, id_type: type
    ) -> None:
        a, b, c, d, team = (id_type(letter * 32) for letter in "abcde")
        root = await harness.open(ids=id_type)
        im, chat, room = root.tenant(3), direct(a, b), group(team)
        assert await im.create_group(team, iter([b]), actor=a) == room
        await im.add_members(conversation=room, users={c}, actor=b)
        first = await im.send(a, room, "m1", mentions=[c, b])
        seq = first.conversation_seq
        sent, refused, notice = await im.send_many(
            [Outgoing(b, chat, "m2"), Outgoing(d, room, "no"), Outgoing(None, room, "m3")]
        )
        assert [ack.conversation_id for ack in acks([first, sent, notice])] == [room, chat, room]
        assert isinstance(refused, PermissionDenied)
        assert str(d) in str(refused)
        assert room in str(refused)
        assert (await im.edit(a, room, seq, "edited")).mentions == (c, b)
        await im.mark_read(c, room, seq)
        await im.update_inbox(d, direct(d, d), pinned=True)
        await im.hold(conversation=room)
        await im.release_hold(conversation=room)
        await im.settle()

        im = (await harness.second_writer(root, workers=False)).tenant(3)  # nothing is cached
        feed = (await im.changes()).events
        assert {event.actor for event in feed} == {a, b, c, d, None}
        assert {event.conversation_id for event in feed} == {room, chat, direct(d, d)}
        assert [set(event.added) for event in feed[:2]] == [{a, b}, {c}]
        assert (await anext(im.listen(c))).events[0].added == (c,)
        assert set((await im.members(room, actor=c)).users) == {a, b, c}
        assert await im.read_positions(a, room, users=[b, c]) == {b: 0, c: seq}
        items = await listed(im, b)
        assert {(own.peer, own.group_id) for own in items.values()} == {(a, None), (None, team)}
        assert items[chat].to_dict()["last_message"]["sender"] == str(b)
        assert (await im.unread(b, room)).mentions == (await im.unread_total(b)).mentions == 1
        page = await im.history(b, room)
        assert [message.sender for message in page.messages] == [a, None]
        assert await im.get_messages(b, room, [seq]) == page.messages[:1]
        plain = json.loads(json.dumps(page.to_dict()))["messages"][0]
        assert (plain["sender"], plain["mentions"]) == (str(a), [str(c), str(b)])
        with pytest.raises(NotFound, match=f"no group '?{d}"):
            await im.members(group(d))

        im = root.tenant(3)
        await im.remove_members(room, [c])
        await im.recall(a, room, seq)
        assert (await im.erase_user(b)).erased == 1
        assert [own.removed for own in await events_of(im, a) if own.removed] == [(c,), (b,)]

    async def test_look_alike_ids_share_nothing(self, harness: Harness) -> None:
        im = await harness.open(ids=str)
        acks(await im.send_many(Outgoing(a, direct(a, b), a) for a, b in _LOOK_ALIKES))
        await im.send("c", await im.create_group("c", ["c"]), "group")
        await im.tenant(1).send("a", direct("a", "b_c"), "elsewhere")
        for a, b in _LOOK_ALIKES:
            assert await shown(im, b, direct(b, a)) == [a]
        assert await received(im, "a") == ["a"]
        assert await shown(im, "c", group("c")) == ["group"]

        store = harness.stores(im).messages
        before = await note_keys(store)
        assert await events_of(im, "x") == []
        assert (await listed(im, "x"), await shown(im, "x", direct("x", "y"))) == ({}, [])
        assert await im.read_positions("x", direct("x", "y")) == {"x": 0, "y": 0}
        assert await note_keys(store) == before

    async def test_racing_writers_agree_on_the_type_and_on_colliding_names(
        self, harness: Harness, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.setattr(Names, "_hash", lambda _, scope, name, attempt: attempt)
        stores = await harness.open_stores()
        slow = harness.hold(stores.messages, "swap_notes", times=2)
        alike = harness.spawn(harness.start(stores, ids=str, workers=False))
        unlike = harness.spawn(harness.start(stores, ids=UUID))
        await harness.until(lambda: slow.hits == 2)
        one = await harness.start(stores, ids=str)
        slow.release()
        with pytest.raises(ConfigError, match="created with ids=str"):
            await unlike
        other = await alike
        assert one._core.names._hash_key == other._core.names._hash_key

        async def greet(im: Messenger, sender: Any) -> SendAck:
            return await im.send(sender, direct(sender, "hub"), sender)

        await other._core.names.numbers(0, "user", ["hub"], register=True)
        slow = harness.hold(stores.messages, "add_notes", times=1)  # as "x" takes a free number
        late = harness.spawn(greet(other, "x"))
        await slow.reached()
        await asyncio.gather(greet(one, "y"), greet(one, "z"))
        slow.release()
        await late
        await one.close()
        third = await harness.start(stores)  # nothing is cached
        assert [await received(third, user) for user in "xyzw"] == [["x"], ["y"], ["z"], []]
        assert {item.peer for item in (await listed(third, "hub")).values()} == set("xyz")
