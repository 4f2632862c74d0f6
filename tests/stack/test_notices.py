"""The after-send and offline hooks lose nothing to a kill, an outage, a restore or a migration."""

import asyncio
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing
from datetime import timedelta
from uuid import UUID

import pytest

import qim_store
from qim_store import direct
from qim_store._formats import ids, routing
from qim_store._formats.cursors import notifications_scope
from qim_store._formats.feed_positions import FeedPosition
from qim_store._formats.followers import FOLLOWERS_FACT
from qim_store._formats.records import CommitEvent, Kind, encode
from qim_store.contracts import OUTBOX
from qim_store.hosting import Host, NoticeBatch
from qim_store.testing._harness import Clock
from tests.repair.support import Site
from tests.services.shared import redis_url
from tests.stack.hook_receiver import SECRET, Receiver, until
from tests.stack.processes import Serve
from tests.stack.raw import logged_in

AB = "d_1_2"
SENT, OFFLINE = "messages.sent", "messages.offline"


def serve(url, receiver):
    urls = "--webhook-after-send-url", receiver.url, "--webhook-offline-url", receiver.url
    return Serve(url, *urls, QIM_WEBHOOK_SECRET=SECRET)


def outage(post):
    texts = {own["text"] for own in post.data["messages"]}
    post.reply(status=503 if texts & {"refused", "under way"} else 200)


async def taken(receiver, kind, last):
    """The texts of the posts so far, once they have this one."""
    await until(lambda: last in [own["text"] for own in receiver.seen(kind, 0)])
    return [own["text"] for own in receiver.seen(kind, 0)]


@pytest.mark.full
async def test_notices_outlast_an_outage_and_a_kill(tmp_path):
    url = f"lsm://{tmp_path}/store"
    async with await qim_store.open(url) as im:
        await im.send(1, AB, "from before the hooks")
    with Receiver() as receiver, serve(url, receiver) as server:
        async with logged_in(server.url, 1) as one:
            await one.say(AB, "posted")
            for kind in SENT, OFFLINE:
                assert await taken(receiver, kind, "posted") == ["posted"]
            receiver.rules["messages"] = outage
            await one.say(AB, "refused")
            for kind in SENT, OFFLINE:
                await taken(receiver, kind, "refused")
            await one.say(AB, "waiting")
        await until(lambda: server.figure("qim_webhook_pending", hook="offline") >= 2)
        server.kill()
        async with await qim_store.open(url) as im:
            await im.tenant(5).send(1, AB, "another tenant's")
            await im.send(1, AB, "with no server")
        receiver.reset()
        server.start()
        for kind in SENT, OFFLINE:
            texts = await taken(receiver, kind, "with no server")
            assert list(dict.fromkeys(texts)) == ["refused", "waiting", "with no server"]
            assert len(receiver.seen(kind, 5)) == 1
        assert receiver.seen(OFFLINE, 0)[-1]["badges"]["2"]["count"] == 5


async def test_one_server_on_redis_posts_and_another_takes_over_when_it_is_killed():
    url = redis_url(f"qim_{secrets.token_hex(8)}")
    with ExitStack() as cleanup:
        receiver = cleanup.enter_context(Receiver())
        first = cleanup.enter_context(serve(url, receiver))
        async with await qim_store.open(url) as im:
            await im.send(1, AB, "first")
            for kind in SENT, OFFLINE:
                await taken(receiver, kind, "first")
            cleanup.enter_context(serve(url, receiver))
            await im.send(1, AB, "both run")
            for kind in SENT, OFFLINE:
                assert await taken(receiver, kind, "both run") == ["first", "both run"]
            receiver.rules["messages"] = outage
            await im.send(1, AB, "under way")
            for kind in SENT, OFFLINE:
                await taken(receiver, kind, "under way")
            first.kill()
            receiver.reset()
            await im.send(1, AB, "last")
        for kind in SENT, OFFLINE:
            assert set(await taken(receiver, kind, "last")) == {"under way", "last"}


async def followed(host):
    """The bodies that a follower gets until it has caught up, and how many events it has lost."""
    follower, bodies, lost = host.follower("test"), [], 0
    assert await follower.hold()
    while True:
        batch = await follower.read(4)
        bodies, lost = bodies + [own.body for own in batch.notices], lost + batch.lost
        await follower.advance(batch)
        if not batch.has_more:
            await follower.release()
            return bodies, lost


async def test_with_no_retention_a_follower_has_an_hour_and_then_counts_its_loss():
    clock = Clock()
    host = await Host.open("memory://", {"changes_retention": timedelta(0), "clock": clock})
    async with host.messenger as im:
        pipeline = host._core.pipeline
        await pipeline.start_workers()

        async def send_and_wait(text, *minutes):
            await im.send(1, AB, text)
            await im.settle()
            for step in 0, *minutes:
                clock.advance(60 * step)
                await pipeline.trimmer.trim_logs()

        await host.follower("test").register()
        await send_and_wait("kept", 20, 20)
        assert await followed(host) == (["kept"], 0)
        await send_and_wait("lost", 40, 40)
        assert await followed(host) == ([], 1)
        await send_and_wait("later")
        assert await followed(host) == (["later"], 0)


async def test_a_follower_skips_only_the_damaged_message():
    host = await Host.open("memory://")
    async with host.messenger as im:
        await host.follower("test").register()
        await im.send(1, AB, "before")
        missing = CommitEvent(Kind.MESSAGE, b"e" * 16, ids.conversation_key(0, AB), 99, 99, 1)
        await host._core.stores.log.append({OUTBOX: [encode(missing)]})
        await im.send(1, AB, "after")
        assert await followed(host) == (["before", "after"], 1)


async def test_a_follower_that_is_ahead_of_a_restored_feed_gets_what_is_new(tmp_path):
    url, clock = f"lsm://{tmp_path}/store", Clock()
    host = await Host.open(url, {"clock": clock})
    async with host.messenger as im:
        await host.follower("test").register()
        await im.send(1, AB, "old")
        await im.backup(tmp_path / "backup")
        clock.advance(600)
        for _ in range(3):
            await im.send(1, AB, "rolled back")
        await followed(host)
        ahead = await host._core.stores.registry.fact(FOLLOWERS_FACT)
    shutil.rmtree(tmp_path / "store")
    host = await Host.open(f"lsm://{tmp_path}/backup", {"clock": clock})
    async with host.messenger as im:
        registry = host._core.stores.registry
        await registry.swap_fact(FOLLOWERS_FACT, await registry.fact(FOLLOWERS_FACT), ahead)
        await im.send(1, AB, "new")
        assert await followed(host) == (["new"], 0)


async def test_a_follower_keeps_its_backlog_through_a_repair(tmp_path):
    url, clock = f"lsm://{tmp_path}/store", Clock()
    host = await Host.open(url, {"clock": clock})
    async with host.messenger as im:
        await (follower := host.follower("test")).register()
        for text in "posted", "waiting":
            await im.send(1, AB, text)
        clock.advance(600)
        await follower.advance(await follower.read(1))
    await asyncio.to_thread(Site(url).repair, "--rebase")
    host = await Host.open(url, {"clock": clock})
    async with host.messenger:
        assert await followed(host) == (["waiting"], 0)


async def test_a_follower_keeps_its_backlog_in_the_partitions_that_lost_nothing():
    clock = Clock()
    host = await Host.open("memory://?outbox_partitions=2", {"clock": clock})
    async with host.messenger as im:
        await (follower := host.follower("test")).register()
        homes = {
            routing.outbox_partition(ids.conversation_key(0, direct(1, user)), 2): direct(1, user)
            for user in range(2, 20)
        }
        await im.send(1, homes[0], "waiting")
        clock.advance(600)
        await follower.read(1)
        _, tokens, _ = follower._feed._parse(follower._stored.cursor)
        beyond = FeedPosition((0, 5)).pack([tokens[0], b"lost" * 2])
        cursor = host._core.signer.sign(notifications_scope(None), beyond)
        await follower.advance(NoticeBatch([], cursor, False))
        await im.send(1, homes[1], "new")
        assert await followed(host) == (["waiting", "new"], 0)


@pytest.mark.full
async def test_a_followers_cursor_goes_with_a_migration(tmp_path):
    old, new = f"lsm://{tmp_path}/old", f"lsm://{tmp_path}/new"
    host = await Host.open(old)
    async with host.messenger as im:
        await im.send(1, AB, "earlier")
        await host.follower("test").register()
        await im.send(1, AB, "waiting")
    command = [sys.executable, "-m", "qim_servers", "migrate", old, new]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    host = await Host.open(new)
    async with host.messenger as im:
        await im.send(1, AB, "moved")
        assert await followed(host) == (["waiting", "moved"], 0)


@pytest.mark.full
async def test_notices_have_the_stores_ids(tmp_path):
    url, ann, bob = f"lsm://{tmp_path}/store", UUID(int=1), UUID(int=2)
    async with await qim_store.open(url, ids=UUID) as im:
        with Receiver() as receiver, closing(serve(url, receiver)) as server:
            await asyncio.to_thread(server.start)  # it is a guest, so this loop must go on
            await im.send(ann, chat := direct(ann, bob), "m", mentions=[bob], client_message_id=bob)
            (sent,), (offline,) = [await receiver.wait_for(own, 0, 1) for own in (SENT, OFFLINE)]
    for own in sent, offline:
        assert (own["conversation_id"], own["sender"], own["mentions"]) == (
            chat,
            str(ann),
            [str(bob)],
        )
    assert (
        offline["recipients"] == offline["mentioned"] == [sent["client_message_id"]] == [str(bob)]
    )
    assert offline["badges"] == {str(bob): {"count": 1, "exact": True, "mentions": 1}}
