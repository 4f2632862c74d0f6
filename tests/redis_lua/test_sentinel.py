"""A handle follows the failovers of real Sentinels, and loses nothing that it has acknowledged."""

import asyncio
import math
import time
from contextlib import suppress
from itertools import count

import pytest
import redis

import qim_store
from qim_store import ConfigError, CursorRebased, Durability, QimError, Unavailable, direct
from qim_store.redis_lua import _sentinel
from qim_store.testing._harness import Harness
from tests.long import only_when_long
from tests.lsm.support import in_a_loop
from tests.redis_lua.servers import Sentinel, Server, url_of

CHAT, PASSWORD = direct(1, 2), "only-for-sentinels"
until = Harness.until


class Cluster:
    """A primary that syncs its AOF, two replicas and three Sentinels."""

    def __init__(self, directory):
        self.directory, self.started = directory, []

    async def start(self):
        self.primary = self._data("primary")
        following = ["--replicaof", "127.0.0.1", str(self.primary.port)]
        self.replicas = [self._data(f"replica-{n}", arguments=following) for n in range(2)]
        await until(lambda: self.primary.online_replicas() == 2)
        self.sentinels = [
            self._own(Sentinel(self.directory / f"sentinel-{n}", self.primary, PASSWORD))
            for n in range(3)
        ]
        await until(lambda: all(own.knows(replicas=2, sentinels=2) for own in self.sentinels))
        self.url = url_of(self.sentinels, f"sentinel=chat&sentinel_password={PASSWORD}")

    def _data(self, name, **more):
        return self._own(Server(self.directory / name, repl_diskless_sync_delay=0, **more))

    def _own(self, server):
        self.started.append(server)
        return server.start()


@pytest.fixture
def cluster(tmp_path):
    made = Cluster(tmp_path)
    try:
        asyncio.run(asyncio.wait_for(made.start(), 60))
        yield made
    finally:
        for server in made.started:
            server.stop()


async def patiently(call):
    async with asyncio.timeout(90):
        while True:
            try:
                return await call()
            except QimError as error:
                if not error.retryable:
                    raise
            await asyncio.sleep(0.05)


async def check_a_failover(cluster, cause):
    """One handle sends and another listens, from before the failover until well after it."""
    acknowledged, heard = [], []

    async def send():
        for text in map(str, count()):
            ack = await patiently(lambda t=text: sender.send(1, CHAT, t, client_message_id=t))
            assert ack.durability is Durability.REPLICATED
            acknowledged.append(text)
            if len(acknowledged) >= last:
                return

    async def listen():
        while True:
            with suppress(CursorRebased):  # it had seen a write that was never acknowledged
                heard.clear()
                async for page in reader.listen(2):
                    heard.extend(event.message.text for event in page.events)

    last = math.inf
    async with (
        qim_store.open(cluster.url) as sender,
        qim_store.open(cluster.url) as reader,
        asyncio.timeout(120),
        asyncio.TaskGroup() as tasks,
    ):
        sending, listening = tasks.create_task(send()), tasks.create_task(listen())
        await until(lambda: len(heard) >= 20)
        await cause()
        await until(lambda: cluster.primary.port not in map(Sentinel.primary, cluster.sentinels))
        last = len(acknowledged) + 20
        await sending
        await until(lambda: heard[-1:] == acknowledged[-1:])
        listening.cancel()
    # A Sentinel that learnt of the failover last may not yet take the old primary to be down.
    async with await patiently(lambda: qim_store.open(cluster.url)) as im:
        stored = (await patiently(lambda: im.history(2, CHAT, limit=10_000))).messages
    assert [message.text for message in stored] == acknowledged == heard


@in_a_loop
async def test_the_primary_is_killed(cluster):
    async def kill():
        cluster.primary.stop()
        for sentinel in cluster.sentinels:
            sentinel.command("SENTINEL SET", "chat", "down-after-milliseconds", 1_000)

    await check_a_failover(cluster, kill)


@only_when_long
@in_a_loop
async def test_an_operator_replaces_a_primary_that_goes_on_running(cluster):
    def has_begun():
        with suppress(redis.ResponseError):  # it has yet to see a good replica
            return cluster.sentinels[0].command("SENTINEL FAILOVER", "chat")

    await check_a_failover(cluster, lambda: until(has_begun))


@in_a_loop
async def test_what_the_sentinels_say_decides(cluster, monkeypatch):
    monkeypatch.setattr(_sentinel, "CHECK_EVERY_S", 0.05)
    for url, cause in [
        (cluster.url.replace("=chat", "=other"), "must be Sentinels that monitor it"),
        (cluster.url.replace(PASSWORD, "wrong"), "sentinel_password"),
        (url_of(cluster.sentinels, "sentinel=chat"), "sentinel_password"),
        (url_of([cluster.primary], "sentinel=chat"), "must be Sentinels"),
        (url_of(cluster.sentinels, "sentinel="), "names of up to 64 primaries"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            await qim_store.open(url)

    cluster.sentinels[0].stop()
    async with qim_store.open(cluster.url, workers=False) as im, asyncio.timeout(60):
        await im.send(1, CHAT, "before")
        # A replica that leaves, and is not down, may be the next primary.
        leaver = cluster.replicas[0]
        leaver.command("REPLICAOF", "NO", "ONE")
        await until(lambda: cluster.primary.online_replicas() == 1)
        with pytest.raises(QimError, match="only 1 of the 2 replicas"):
            await im.send(1, CHAT, "only on the old primary")
        with pytest.raises(Unavailable, match="only 1 of the 2 replicas"):
            await im.send(1, CHAT, "refused")

        # The old primary is told nothing, as if it were cut off, and goes on answering reads.
        cluster.replicas[1].command("REPLICAOF", "127.0.0.1", leaver.port)
        for sentinel in cluster.sentinels[1:]:
            sentinel.monitor(leaver)

        async def shows_only_the_first():
            page = await patiently(lambda: im.history(2, CHAT))
            return [message.text for message in page.messages] == ["before"]

        await until(shows_only_the_first)

    cluster.sentinels[1].stop()
    with pytest.raises(Unavailable, match="no majority of the Sentinels"):
        await qim_store.open(cluster.url)


@only_when_long
@in_a_loop
async def test_a_replica_that_came_back_and_left_between_two_writes_is_noticed(cluster):
    def sentinels_see_it(*, down):
        return all(own.replicas_down() == down for own in cluster.sentinels)

    def patience(ms):
        for sentinel in cluster.sentinels:
            sentinel.command("SENTINEL SET", "chat", "down-after-milliseconds", ms)

    leaver = cluster.replicas[0]
    leaver.stop()
    patience(1_500)
    async with asyncio.timeout(60):
        await until(lambda: sentinels_see_it(down=1))
        async with qim_store.open(cluster.url, workers=False) as im:
            await im.send(1, CHAT, "while it is down")
            # With the event loop blocked, the handle writes nothing meanwhile.
            leaver.start()
            patience(30_000)
            deadline = time.monotonic() + 50
            while not (cluster.primary.online_replicas() == 2 and sentinels_see_it(down=0)):
                assert time.monotonic() < deadline
            leaver.command("REPLICAOF", "NO", "ONE")
            while cluster.primary.online_replicas() != 1:
                assert time.monotonic() < deadline
            with pytest.raises(QimError, match="only 1 of the 2 replicas"):
                await im.send(1, CHAT, "only on the old primary")


@in_a_loop
async def test_a_replica_in_a_full_sync_stops_no_write(cluster):
    def states():
        info = cluster.primary.command("INFO", "replication")
        return sorted(own["state"] for own in info.values() if isinstance(own, dict))

    cluster.primary.command("CONFIG", "SET", "repl-diskless-sync-delay", 600)
    replica = cluster.replicas[0]
    replica.command("REPLICAOF", "NO", "ONE")  # which gives it a history of its own
    replica.command("REPLICAOF", "127.0.0.1", cluster.primary.port)
    await until(lambda: states() == ["online", "wait_bgsave"])
    async with qim_store.open(cluster.url, workers=False) as im:
        assert (await im.send(1, CHAT, "meanwhile")).durability is Durability.REPLICATED
    assert not any(own.replicas_down() for own in cluster.sentinels)
