"""SIGKILL under load, of the server and of a client: nothing is lost, repeated or reordered."""

import asyncio
import random
import sys
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

from qim_store import Event, direct
from tests.long import LONG
from tests.stack.client_support import (
    RETURN_S,
    UNLIMITED,
    connect,
    everything,
    flushed,
    says,
    texts,
    until,
)
from tests.stack.processes import Serve, token
from tests.stack.raw import eventually

KILLS = 15 if LONG else 3
MESSAGES_MAX = 5_000


async def chatter(chat, conversations, queued, others_progress):
    """Keeps sends in flight, without running far ahead of an outage or of the others."""
    for number in range(MESSAGES_MAX):
        conversation, text = conversations[number % len(conversations)], f"{chat.user}.{number}"
        queued[chat.user, conversation].append(text)  # cancelling `queue` doesn't undo it
        await chat.queue(conversation, text)
        while len(await chat.pending()) > 30 or number > others_progress() + 60:
            await asyncio.sleep(0.01)


async def finish(chats, conversation):
    """Returns each client's updates, up to a message that follows all the others."""
    for chat in chats:
        await flushed(chat)
        assert await chat.pending() == []
    await chats[0].send(conversation, "end")
    return [await until(chat, says("end")) for chat in chats]


async def audit(chat, conversation):
    """The texts by sender, once the local store has proved equal to history."""
    local = await everything(chat.messages, conversation)  # first: history would fill it in
    assert local == await everything(chat.history, conversation)
    by_sender = defaultdict(list)
    for message in local:
        if message.text != "end":
            by_sender[message.sender].append(message.text)
    return by_sender


async def test_killing_the_server_loses_and_repeats_nothing(tmp_path):
    queued = defaultdict(list)
    with Serve(f"lsm://{tmp_path}/chat", **UNLIMITED) as server:
        async with AsyncExitStack() as cleanup:
            chats = [
                await cleanup.enter_async_context(connect(server, user, directory=tmp_path))
                for user in (1, 2, 3)
            ]
            team = await chats[0].create_group([2, 3])
            talks = {1: [team, direct(1, 2)], 2: [team, direct(1, 2)], 3: [team]}

            def slowest():
                return min(sum(len(queued[user, c]) for c in talks[user]) for user in talks)

            load = [asyncio.create_task(chatter(c, talks[c.user], queued, slowest)) for c in chats]
            for _ in range(KILLS):
                goal = slowest() + random.randrange(70, 100)

                async def has_moved(goal=goal):
                    return slowest() > goal

                await eventually(has_moved, wait_s=RETURN_S)
                server.kill()
                await asyncio.to_thread(server.start)
            for task in load:
                assert task.cancel()
            for chat, updates in zip(chats, await finish(chats, team), strict=True):
                for conversation in talks[chat.user]:
                    by_sender = await audit(chat, conversation)
                    assert by_sender == {u: t for (u, c), t in queued.items() if c == conversation}
                    events = [u for u in updates if isinstance(u, Event)]
                    yielded = texts([e for e in events if e.conversation_id == conversation])
                    assert yielded == [m.text for m in await everything(chat.history, conversation)]


async def test_killing_a_client_loses_and_repeats_nothing(tmp_path):
    queued, printed, unprinted = defaultdict(list), defaultdict(list), set()
    with Serve(f"lsm://{tmp_path}/chat", **UNLIMITED) as server:
        async with connect(server, 2) as bob:
            team = await bob.create_group([1])
            talks = [team, direct(1, 2)]
            program = Path(__file__).with_name("client_sender.py")
            heard = []
            load = asyncio.create_task(chatter(bob, talks, queued, heard.__len__))
            for life in range(KILLS + 1):
                arguments = map(str, [program, server.url, token(1), tmp_path, life, *talks])
                ann = await asyncio.create_subprocess_exec(
                    sys.executable, *arguments, stdout=asyncio.subprocess.PIPE
                )
                try:
                    for _ in range(count := random.randrange(20, 80)):
                        heard.append(await ann.stdout.readline())
                finally:
                    ann.kill()
                    rest, _ = await ann.communicate()
                lines = heard[-count:] + rest.splitlines()
                for conversation, text in (line.decode().split() for line in lines):
                    printed[conversation].append(text)
                unprinted.add(f"{life}.{len(lines)}")  # it may have died between saving and saying
            assert load.cancel()
            async with connect(server, 1, directory=tmp_path) as ann:
                await finish([ann, bob], team)
                for chat in ann, bob:
                    for conversation in talks:
                        by_sender = await audit(chat, conversation)
                        assert by_sender[2] == queued[2, conversation]
                        sure = [text for text in by_sender[1] if text not in unprinted]
                        assert sure == printed[conversation]
                        assert len(set(by_sender[1])) == len(by_sender[1])
