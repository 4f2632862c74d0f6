"""Four processes send and sync while they, their connections and Redis are made to fail."""

import asyncio
import os
import random
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

import qim_store
from tests.lsm.support import in_a_loop
from tests.redis_lua import chaos_worker
from tests.redis_lua.chaos_worker import GROUP, LEASE_TTL_S, USERS, WORKERS, read_journal
from tests.redis_lua.proxy import Proxy
from tests.redis_lua.servers import url_of
from tests.redis_lua.support import sha, until

ROUNDS = int(os.environ.get("QIM_CHAOS_ROUNDS", "2"))
SEED = int(os.environ.get("QIM_CHAOS_SEED", "1"))
ROOT = Path(__file__).parents[2]
WRITES = ("messages_commit", "log_append", "messages_confirm", "log_checkpoint", "shard_apply")


class Rig:
    def __init__(self, directory, servers, proxies):
        self.random = random.Random(SEED)
        self.directory = directory
        self.servers = servers
        self.proxies = proxies
        self.workers = {}

    def start(self, number):
        url = url_of(self.proxies, "timeout=2")
        command = [sys.executable, "-m", chaos_worker.__name__, url, self.directory, str(number)]
        with open(self.directory / f"errors-{number}", "a") as errors:
            self.workers[number] = subprocess.Popen(command, cwd=ROOT, stderr=errors)

    def end(self):
        for worker in self.workers.values():
            worker.kill()
            worker.wait()

    def check_workers(self):
        for number, worker in self.workers.items():
            assert not worker.poll(), (self.directory / f"errors-{number}").read_text()[-3_000:]

    async def progress(self):
        """Until every worker has had more sends acknowledged."""

        def counts():
            self.check_workers()
            paths = (self.directory / f"journal-{number}" for number in range(WORKERS))
            return [path.read_bytes().count(b"sender") if path.exists() else 0 for path in paths]

        before = counts()
        await until(lambda: all(now > then + 8 for now, then in zip(counts(), before, strict=True)))

    async def kill_a_worker(self):
        number = self.random.randrange(WORKERS)
        self.workers[number].kill()
        self.workers[number].wait()
        self.start(number)

    async def pause_workers(self):
        paused = self.random.sample(list(self.workers.values()), 2)
        for worker in paused:
            worker.send_signal(signal.SIGSTOP)
        await asyncio.sleep(2 * LEASE_TTL_S)
        for worker in paused:
            worker.send_signal(signal.SIGCONT)

    async def restart_redis(self):
        server = self.random.choice(self.servers)
        await asyncio.to_thread(server.finish_rewrite)  # a kill can tear the AOF too
        await asyncio.to_thread(server.restart)

    async def cut_the_aof(self):
        (server,) = self.servers
        await asyncio.to_thread(server.finish_rewrite)  # of the AOF that the last cut tore
        server.stop()
        kept = server.aof().stat().st_size - self.random.randrange(30_000, 90_000)
        await asyncio.to_thread(server.lose_tail, max(kept, 0))

    async def drop_replies(self):
        for name in WRITES:
            before = sum(proxy.dropped for proxy in self.proxies)
            for proxy in self.proxies:
                proxy.drop_reply_to(sha(name))
            await until(lambda at=before: sum(proxy.dropped for proxy in self.proxies) > at)

    async def finish(self):
        def all_settled():
            self.check_workers()
            return len(list(self.directory.glob("settled-*"))) == WORKERS

        (self.directory / "stop-sending").touch()
        await until(all_settled)
        (self.directory / "stop-reading").touch()
        await until(lambda: all(worker.poll() is not None for worker in self.workers.values()))
        self.check_workers()


async def run(directory, servers, *faults):
    """Returns the journals' lines."""
    async with qim_store.open(url_of(servers), shards=16) as im:
        await im.create_group(1, USERS)
    async with AsyncExitStack() as cleanup:
        proxies = [await cleanup.enter_async_context(Proxy(s, hang_s=0.2)) for s in servers]
        cleanup.callback((rig := Rig(directory, servers, proxies)).end)
        servers[0].rewrite_aof()  # so that no cut reaches the group
        for number in range(WORKERS):
            rig.start(number)
        for _ in range(ROUNDS):
            for fault in rig.random.sample(faults, len(faults)):
                await rig.progress()
                await fault(rig)
        await rig.progress()
        await rig.finish()
    return [line for n in range(WORKERS) for line in read_journal(directory / f"journal-{n}")]


async def stored_histories(servers):
    """For each user, by conversation."""
    found = {user: {} for user in USERS}
    async with qim_store.open(url_of(servers)) as im:
        for user in USERS:
            for to in GROUP, *(qim_store.direct(user, peer) for peer in USERS):
                page = await im.history(user, to, after=0, limit=10_000)
                assert page.next is None
                if page.messages:
                    rows = [(to, m.conversation_seq, m.message_id, m.text) for m in page.messages]
                    found[user][to] = rows
    return found


def inboxes(lines):
    """What each user's client holds at the end, by conversation. A rebase starts it afresh."""
    found = {user: defaultdict(list) for user in USERS}
    for line in lines:
        if line.get("rebased"):
            found[line["reader"]].clear()
        for row in line.get("messages", ()):
            found[line["reader"]][row[0]].append(tuple(row))
    return found


FAULTS = Rig.kill_a_worker, Rig.pause_workers, Rig.restart_redis, Rig.drop_replies


@pytest.mark.timeout(300 + 60 * ROUNDS)
@pytest.mark.parametrize("instances", [1, 3])
@in_a_loop
async def test_nothing_acknowledged_is_lost_or_repeated(tmp_path, start, instances):
    servers = [start() for _ in range(instances)]
    lines = await run(tmp_path, servers, *FAULTS)
    histories = await stored_histories(servers)
    acknowledged = Counter(tuple(line["message"]) for line in lines if "sender" in line)
    stored = {row for own in histories.values() for rows in own.values() for row in rows}
    print(f"{len(stored):,} messages, {ROUNDS * len(FAULTS)} faults")
    assert acknowledged == Counter(stored)
    assert not any(line.get("rebased") for line in lines)
    assert inboxes(lines) == histories


@pytest.mark.timeout(300 + 60 * ROUNDS)
@in_a_loop
async def test_after_a_cut_aof_no_cursor_skips_and_no_sequence_is_reused(tmp_path, start):
    servers = [start(auto_aof_rewrite_percentage=0)]
    lines = await run(tmp_path, servers, Rig.cut_the_aof, Rig.cut_the_aof, *FAULTS[:2])
    histories = await stored_histories(servers)
    stored = {row for own in histories.values() for rows in own.values() for row in rows}
    seen = {tuple(line["message"]) for line in lines if "sender" in line}
    seen |= {tuple(row) for line in lines for row in line.get("messages", ())}
    rebases = sum("rebased" in line for line in lines)
    print(f"{len(stored):,} messages kept, {len(seen - stored):,} lost, {rebases} rebases")
    assert seen - stored
    assert rebases
    assert inboxes(lines) == histories
    assert max(Counter(row[:2] for row in seen | stored).values()) == 1
