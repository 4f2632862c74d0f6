"""The SDK across restores, wipes and outages that fall at awkward moments."""

import asyncio
import shutil
from datetime import timedelta

import pytest

from qim_servers import client
from qim_servers._wire import qim_pb2 as pb
from qim_store import CursorRebased, Unavailable, Unread, direct
from tests.stack.client_support import (
    UNLIMITED,
    connect,
    enters,
    flushed,
    relayed,
    said,
    says,
    until,
)
from tests.stack.processes import Serve
from tests.stack.raw import eventually

OURS = direct(1, 2)


async def wipe(server):
    server.kill()
    await asyncio.to_thread(server.start)


async def test_a_pushed_message_that_a_restore_took_away_gives_way(tmp_path):
    async def restart(change, *arguments):
        server.stop()
        change(*arguments)
        await asyncio.to_thread(server.start)

    async def holds_the_ghost():
        return len(await said(bob.messages, OURS)) == 2

    store, backup = tmp_path / "chat", tmp_path / "backup"
    with Serve(f"lsm://{store}") as server:
        async with relayed(server) as relay, connect(relay, 2) as bob:
            async with connect(server, 1) as ann:
                await ann.send(OURS, "base")
                await until(bob, says("base"))
                await restart(shutil.copytree, store, backup)
                await until(bob, enters("online"))
                relay.loses = pb.PULL_MAILBOX
                await ann.send(OURS, "a longer message, which is lost")
                await eventually(holds_the_ghost)
            relay.cut()
            await restart(lambda: (shutil.rmtree(store), backup.rename(store)))
            async with connect(server, 1) as ann:
                await ann.send(OURS, "real")
            relay.loses = None
            relay.mend()
            await until(bob, client.StoreReset)
            assert await said(bob.messages, OURS) == ["base", "real"]


async def test_a_recall_does_not_cross_a_wipe():
    with Serve("memory://") as server:
        async with relayed(server) as relay, connect(relay, 1) as ann:
            seq = (await ann.send(OURS, "to be recalled")).conversation_seq
            relay.cut()
            await until(ann, enters("offline"))
            await wipe(server)
            async with connect(server, 1, device="phone") as phone:
                assert (await phone.send(OURS, "innocent")).conversation_seq == seq
                relay.mend()
                with pytest.raises(CursorRebased):
                    await ann.recall(OURS, seq)
                assert await said(phone.history, OURS) == ["innocent"]


async def test_a_wipe_during_a_rebuild_drops_the_unsent_read_marks():
    async def is_rebuilding():
        return not await bob.conversations()

    with Serve("memory://", QIM_MAILBOX_MAX_ENTRIES=2) as server:
        async with relayed(server) as relay, connect(relay, 2) as bob:
            async with connect(server, 1) as ann:
                await ann.send(OURS, "a")
                await until(bob, says("a"))
                relay.cut()
                await until(bob, enters("offline"))
                await bob.mark_read(OURS, 1)
                for text in "bcde":
                    await ann.send(OURS, text)
            relay.loses = pb.PULL_SESSION_LIST
            relay.mend()
            await eventually(is_rebuilding)
            relay.cut()
            await wipe(server)
            async with connect(server, 1) as ann:
                await ann.send(OURS, "new")
            relay.loses = None
            relay.mend()
            await bob.sync()
            assert (await bob.unread(OURS)).count == 1


async def test_a_capped_count_is_refilled_when_its_messages_expire():
    async def is_refilled():
        await bob.sync()
        return await bob.unread(OURS) == Unread(3, True, 0)

    with Serve("memory://", **UNLIMITED, QIM_MAILBOX_MAX_ENTRIES=2) as server:
        async with connect(server, 1) as ann:
            for retention in [None] * 3 + [timedelta(seconds=3)] * 260:
                await ann.send(OURS, "m", retention=retention)
        async with connect(server, 2) as bob:
            await eventually(is_refilled)


async def test_sends_behind_the_one_in_flight_can_be_discarded(single, tenant):
    async with relayed(single.one) as relay, connect(relay, 1, tenant) as ann:
        await ann.sync()
        relay.loses = pb.SEND_MESSAGE
        keys = [await ann.queue(OURS, text) for text in "abc"]
        await ann.discard(keys[1])
        relay.cut()
        relay.loses = None
        relay.mend()
        await flushed(ann)
        assert await said(ann.history, OURS) == ["a", "c"]


async def test_an_offline_mark_does_not_pass_what_came_later(single, tenant):
    async def is_told():
        await other.sync()
        return any(item.read_seq for item in await other.conversations())

    async with (
        relayed(single.one) as relay,
        connect(relay, 2, tenant) as bob,
        connect(single.one, 2, tenant, device="other") as other,
        connect(single.one, 1, tenant) as ann,
    ):
        await ann.send(OURS, "seen")
        await until(bob, says("seen"))
        relay.cut()
        await until(bob, enters("offline"))
        await bob.mark_read(OURS, 2**31)
        await ann.send(OURS, "unseen")
        relay.mend()
        await eventually(is_told)
        assert (await other.unread(OURS)).count == 1


@pytest.mark.parametrize(("history", "left"), [("joined", ["m"]), ("shared", [])])
async def test_leaving_keeps_what_the_server_still_shows(single, tenant, history, left):
    async with connect(single.one, 1, tenant) as ann, connect(single.one, 2, tenant) as bob:
        group = await ann.create_group([2], history=history)
        await ann.send(group, "m")
        await until(bob, says("m"))
        await ann.remove_members(group, [2])
        await until(bob, lambda update: getattr(update, "removed", None))
        await bob.sync()
        assert await said(bob.messages, group) == left


async def test_a_first_token_that_fails_is_a_typed_error(single):
    with pytest.raises(Unavailable, match="token function"):
        await client.connect(single.one.url, lambda: 1 / 0)
