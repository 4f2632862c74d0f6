"""A Redis that loses names which an open handle has cached."""

import asyncio

import pytest

import qim_store
from qim_store import Unavailable, direct
from qim_store.testing._faults import Fault
from tests.lsm.support import in_a_loop
from tests.redis_lua.servers import url_of
from tests.redis_lua.support import again

CHAT = direct("ann", "bob")


@in_a_loop
async def test_no_write_outlives_its_names(server, tmp_path):
    url = url_of([server])
    async with qim_store.open(url, ids=str, shards=1, workers=False) as im:
        files = server.copy_files(tmp_path / "copy")

        async def write():
            room = await again(lambda: im.create_group("team", ["ann", "cy"]))
            await again(lambda: im.send("ann", CHAT, "m", mentions=["di"], client_message_id="k"))
            await again(lambda: im.update_inbox("ed", direct("ed", "ed"), pinned=True))
            return room

        await write()
        store = im._core.stores.messages
        slow = Fault(store, "commit", None, when=None, after=False, times=1)
        sending = asyncio.create_task(im.send("ann", CHAT, "between the check and the commit"))
        await slow.reached()
        server.replace_files(files)
        await again(lambda: store.notes([b"any"]))
        slow.release()
        with pytest.raises(Unavailable):
            await sending
        room = await write()

        files = server.copy_files(tmp_path / "second copy")
        note_to_self = direct("flo", "flo")
        await im.update_inbox("flo", note_to_self, pinned=True)
        server.replace_files(files)
        await again(lambda: im.update_inbox("flo", note_to_self, pinned=True))

        files = server.copy_files(tmp_path / "third copy")
        await im.send("ann", CHAT, "lost", mentions=["gus"])
        server.replace_files(files)
        await again(lambda: im.send("ann", CHAT, "m", mentions=["gus"], client_message_id="k2"))

    async with qim_store.open(url, workers=False) as im:
        events = (await im.changes()).events
        assert [event.actor for event in events] == [None, "ann", "ed", "flo", "ann"]
        assert events[-1].message.mentions == ("gus",)
        assert (events[0].conversation_id, set(events[0].added)) == (room, {"ann", "cy"})
        assert (events[1].conversation_id, events[1].message.mentions) == (CHAT, ("di",))


@in_a_loop
async def test_batches_that_overlap_each_register_their_own_ids(server):
    url, peers = url_of([server]), [f"peer {number}" for number in range(200)]
    async with qim_store.open(url, ids=str) as im:
        await asyncio.gather(*(im.send(peer, direct("hub", peer), "m") for peer in peers))
        assert (await im.stats()).handle.stages["commit"].batches == 2
    async with qim_store.open(url) as im:
        assert {item.peer for item in (await im.conversations("hub", limit=500)).items} == {*peers}
