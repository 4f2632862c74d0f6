"""Four processes send and sync while they and their servers are made to fail."""

import asyncio
import json
import os
import random
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path

import qim_store
from tests.chaos import worker as chaos_worker
from tests.chaos.worker import GROUP, LEASE_TTL_S, USERS, WORKERS, read_journal
from tests.redis_lua.support import until

SEED = int(os.environ.get("QIM_CHAOS_SEED", "1"))
ROOT = Path(__file__).parents[2]


class Rig:
    """`options` are those of `open`, with the URL."""

    def __init__(self, directory, options):
        self.random = random.Random(SEED)
        self.directory = directory
        self.options = options
        self.workers = {}

    def start(self, number):
        options = json.dumps(self.options)
        command = [
            sys.executable,
            "-m",
            chaos_worker.__name__,
            options,
            self.directory,
            str(number),
        ]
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

        # Only what is new is read, since the proxies share this loop and the journals grow large.
        def have_sent():
            self.check_workers()
            for number, journal in enumerate(journals):
                sends[number] += journal.read().count(b"sender")
            return min(sends) > 8

        with ExitStack() as files:
            paths = (self.directory / f"journal-{number}" for number in range(WORKERS))
            journals = [files.enter_context(path.open("a+b")) for path in paths]  # at their ends
            sends = [0] * WORKERS
            await until(have_sent)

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

    async def finish(self):
        def all_settled():
            self.check_workers()
            return len(list(self.directory.glob("settled-*"))) == WORKERS

        (self.directory / "stop-sending").touch()
        await until(all_settled)
        (self.directory / "stop-reading").touch()
        await until(lambda: all(worker.poll() is not None for worker in self.workers.values()))
        self.check_workers()

    async def run(self, faults, rounds):
        """Returns the journals' lines."""
        try:
            for number in range(WORKERS):
                self.start(number)
            for _ in range(rounds):
                for fault in self.random.sample(faults, len(faults)):
                    await self.progress()
                    await fault(self)
            await self.progress()
            await self.finish()
        finally:
            self.end()
        paths = (self.directory / f"journal-{number}" for number in range(WORKERS))
        return [line for path in paths for line in read_journal(path)]


async def stored_histories(options):
    """For each user, by conversation."""
    found = {user: {} for user in USERS}
    async with qim_store.open(**options) as im:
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


async def check_nothing_is_lost_or_repeated(options, lines):
    """Returns how many messages there are."""
    histories = await stored_histories(options)
    acknowledged = Counter(tuple(line["message"]) for line in lines if "sender" in line)
    stored = {row for own in histories.values() for rows in own.values() for row in rows}
    assert acknowledged == Counter(stored)
    assert not any(line.get("rebased") for line in lines)
    assert inboxes(lines) == histories
    return len(stored)


async def check_only_rebased_readers_lost(options, lines):
    """The server lost writes. Each reader was told, and no sequence was used twice."""
    histories = await stored_histories(options)
    stored = {row for own in histories.values() for rows in own.values() for row in rows}
    seen = {tuple(line["message"]) for line in lines if "sender" in line}
    seen |= {tuple(row) for line in lines for row in line.get("messages", ())}
    rebases = sum("rebased" in line for line in lines)
    print(f"{len(stored):,} messages kept, {len(seen - stored):,} lost, {rebases} rebases")
    assert seen - stored
    assert rebases
    assert inboxes(lines) == histories
    assert max(Counter(row[:2] for row in seen | stored).values()) == 1
