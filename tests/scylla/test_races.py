"""Writers that race, and replies that never come."""

import asyncio
import random
from collections import defaultdict
from itertools import chain, count

import pytest

import qim_store
from qim_store import Conflict, OutcomeUnknown, direct
from qim_store.scylla._registers import Registers
from tests.lsm.support import in_a_loop
from tests.redis_lua.support import again, texts
from tests.scylla.proxy import Mishap, Proxy, once
from tests.scylla.support import open_boxes

CHAT = direct(1, 2)


def now_and_then(seed):
    """Six of the first twelve conditional writes, since a handle may make only fifteen."""
    chance, kinds = random.Random(seed), [m for m in Mishap if m is not Mishap.SILENCE]
    turns = chain([True, False] * 6, (chance.random() < 0.25 for _ in count()))
    return lambda text: chance.choice(kinds) if " IF " in text and next(turns) else None


@pytest.mark.parametrize("lossy", [False, True], ids=["sound", "lossy"])
@in_a_loop
async def test_two_writers_in_one_conversation_keep_keys_and_order(url, log, lossy):
    moments, acks, spans = count(), defaultdict(list), []

    async def write(im, names):
        for name in names:
            began = next(moments)
            ack = await again(lambda n=name: im.send(1, CHAT, n, client_message_id=n))
            acks[name].append((ack.conversation_seq, ack.message_id))
            if not name.startswith("both"):
                spans.append((began, next(moments), ack.conversation_seq))

    async with (
        Proxy(url) as left,
        Proxy(url) as right,
        qim_store.open(left.url, log=log, shards=2) as a,
        qim_store.open(right.url, log=log) as b,
    ):
        if lossy:
            left.choose, right.choose = now_and_then(1), now_and_then(2)
        both = [f"both {n}" for n in range(15)]
        own = [[f"{who} {n}" for n in range(15)] for who in "ab"]
        await asyncio.gather(write(a, both), write(b, both), write(a, own[0]), write(b, own[1]))
        left.choose = right.choose = lambda text: None
        await again(a.settle)
        history = (await b.history(2, CHAT, limit=999)).messages
        assert texts(await a.sync(2, limit=999)) == [message.text for message in history]
    assert (min(left.mishaps, right.mishaps) > 5) == lossy
    assert {m.text: {(m.conversation_seq, m.message_id)} for m in history} == {
        name: set(answers) for name, answers in acks.items()
    }
    assert len(history) == 45
    assert all(one[2] < other[2] for one in spans for other in spans if one[1] < other[0])


@in_a_loop
async def test_one_key_in_two_conversations_has_one_winner(url, log):
    async def send(im, peer, key):
        try:
            return bool(
                await again(lambda: im.send(1, direct(1, peer), key, client_message_id=key))
            )
        except Conflict:
            return False

    async with (
        Proxy(url) as proxy,
        qim_store.open(proxy.url, log=log, shards=1) as a,
        qim_store.open(url, log=log, workers=False) as b,
    ):
        proxy.choose = now_and_then(3)
        for key in map(str, range(15)):
            assert sum(await asyncio.gather(send(a, 2, key), send(b, 3, key))) == 1
        await again(a.settle)
        assert texts(await b.sync(1)) == list(map(str, range(15)))


@pytest.mark.parametrize("mishap", Mishap, ids=lambda mishap: mishap.name)
@in_a_loop
async def test_a_write_in_doubt_is_settled_without_the_caller(url, log, mishap):
    async with Proxy(url) as proxy:
        brief = f"{proxy.url}{'&' if '?' in url else '?'}timeout=1"
        async with await again(lambda: qim_store.open(brief, log=log, shards=1)) as im:
            await again(lambda: im.send(1, CHAT, "first", client_message_id="first"))
            proxy.choose = once(mishap, "message_receipt")
            assert not (await im.send(1, CHAT, "second")).duplicate
            proxy.choose = once(mishap, "conversation_sequence")
            assert (await im.edit(1, CHAT, 2, "edited", if_revision=0)).revision == 1
            await again(im.settle)
            assert texts(await im.sync(2)) == ["first", "edited", "edited"]
    assert proxy.mishaps == 2


@pytest.mark.parametrize(
    ("mishap", "rivals", "answer"),
    [
        (Mishap.LOST_REPLY, 2, True),
        (Mishap.LOST_REQUEST, 2, False),
        (Mishap.LOST_REPLY, 9, OutcomeUnknown),
        (Mishap.LOST_REQUEST, 9, OutcomeUnknown),
    ],
    ids=["applied", "lost", "applied long ago", "lost long ago"],
)
@in_a_loop
async def test_a_swap_in_doubt_is_told_from_those_of_rivals(url, mishap, rivals, answer):
    async with Proxy(url) as proxy, open_boxes(proxy.url) as ours, open_boxes(url) as theirs:
        own, rival = (Registers(store.backend.cql, "registry") for store in (ours, theirs))
        _, before = await own.swap(b"row", await own.read(b"row"), b"first")
        read = own.read

        async def read_after_rivals(name, serial):
            for _ in range(rivals):
                assert (await rival.swap(name, await rival.read(name), b"theirs"))[0]
            return await read(name, serial=serial)

        own.read, proxy.choose = read_after_rivals, once(mishap, "registry")
        try:
            assert (await own.swap(b"row", before, b"ours"))[0] is answer
        except OutcomeUnknown:
            assert answer is OutcomeUnknown
