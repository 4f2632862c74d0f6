"""What is dead leaves the disk, also when nobody is writing."""

import asyncio
import random
from array import array
from datetime import timedelta

import pytest

import qim_store
from qim_store import CursorExpired, Delivery, MailboxRangeQuery, Outgoing, direct
from qim_store._write import pipeline
from qim_store.lsm import _keys
from qim_store.lsm._version import Tree
from qim_store.testing._harness import Clock
from tests.lsm.support import (
    copy_as_if_killed,
    disk_bytes,
    engine_of,
    in_a_loop,
    stored_bytes,
    texts,
    until,
    url_of,
)

SMALL = "memtable_size=64KiB&tidy_interval_ms=20"
noise = random.Random(0).randbytes  # it doesn't compress, so sizes mean what they say


@pytest.fixture(autouse=True)
def brisk_housekeeping(monkeypatch):
    monkeypatch.setattr("qim_store._write.pipeline.HOUSEKEEPING_EVERY_S", 0.01)


def rows(opened, tree):
    version = engine_of(opened).catalog.version
    if any(memtable.size for memtable in version.memtables):
        return float("inf")
    return sum(run.info.rows for run in version.trees[tree])


def on_disk(path, secret):
    try:
        return secret in stored_bytes(path)
    except FileNotFoundError:
        return True  # a merge is under way: look again


async def fill(store, count, users, first=0):
    fence = await store.claim_shard(0)
    for start in range(first, first + count, 50):
        deliveries = [
            Delivery(offset.to_bytes(16), bytes(32), offset, 0, array("Q", users), noise(1_000))
            for offset in range(start, start + 50)
        ]
        seqs = (await store.apply_dispatches(fence, deliveries)).mailbox_seqs
    return seqs[-1]


@in_a_loop
async def test_an_idle_store_drops_all_that_has_expired(tmp_path):
    clock, hour = Clock(), timedelta(hours=1)
    options = {"clock": clock, "mailbox_retention": hour, "changes_retention": timedelta(0)}
    async with qim_store.open(url_of(tmp_path, SMALL), **options) as im:
        stale = (await im.sync(2)).cursor
        for _ in range(20):
            batch = [Outgoing(1, direct(1, 2), noise(size), retention=hour) for size in (99, 999)]
            await im.send_many(batch * 50)
        await im.send(1, direct(1, 2), "for ever")
        await im.settle()
        idle = (await im.sync(2, limit=10_000)).cursor
        assert disk_bytes(tmp_path) > 200_000

        async def pass_the_hours():  # progress goes a window after it was last marked
            while True:
                clock.advance(3 * hour)
                await asyncio.sleep(0.05)

        passing = asyncio.create_task(pass_the_hours())
        for tree in (Tree.PAYLOADS, Tree.PROGRESS, Tree.CLAIMS):
            await until(lambda tree=tree: rows(im, tree) == 0 and not passing.done())
        passing.cancel()
        await until(lambda: rows(im, Tree.MESSAGES) == 3)  # the message, in two users' lists
        await until(lambda: rows(im, Tree.LOGS) == 2)  # a stretch token for each stream
        await until(lambda: disk_bytes(tmp_path) < 10_000)

    async with qim_store.open(url_of(tmp_path), clock=clock, mailbox_retention=None) as im:
        assert [m.text for m in (await im.history(2, direct(1, 2))).messages] == ["for ever"]
        assert await texts(im, 2, idle) == []
        with pytest.raises(CursorExpired):
            await im.sync(2, stale)


@pytest.mark.parametrize("how", ["truncated", "capped"])
@in_a_loop
async def test_trimmed_entries_take_their_payloads_along(tmp_path, how):
    cap = 10 if how == "capped" else 50_000
    async with qim_store.open_mailbox_store(
        url_of(tmp_path, SMALL), mailbox_max_entries=cap
    ) as store:
        last = await fill(store, 1_000, [1, 2, 3])
        if how == "truncated":
            await engine_of(store).tidy()
            assert rows(store, Tree.PAYLOADS) == 1_000
            for user in (1, 2, 3):
                await store.truncate_before(0, user, last - 9)
        await until(lambda: rows(store, Tree.PAYLOADS) == 10)
        page = await store.range_scan(MailboxRangeQuery(0, 2, None))
        assert [entry.mailbox_seq for entry in page.entries] == list(range(last - 9, last + 1))


@in_a_loop
async def test_a_payload_stays_while_anyone_needs_it(tmp_path):
    async with qim_store.open_mailbox_store(url_of(tmp_path, SMALL)) as store:
        last = await fill(store, 500, [1, 2, 3])
        before = await store.range_scan(MailboxRangeQuery(0, 3, 0, 500))
        await engine_of(store).tidy()
        unswept = set(engine_of(store).catalog.version.trees[Tree.PAYLOADS])
        for user in (1, 2):
            await store.truncate_before(0, user, last + 1)
        await until(
            lambda: not unswept & set(engine_of(store).catalog.version.trees[Tree.PAYLOADS])
        )
        assert await store.range_scan(MailboxRangeQuery(0, 3, 0, 500)) == before
        assert len(before.entries) == 500


@in_a_loop
async def test_merging_postings_rewrites_no_payload(tmp_path):
    async with qim_store.open_mailbox_store(url_of(tmp_path)) as store:
        for first in range(0, 400, 50):
            await fill(store, 50, [1, 2, 3], first)
            await engine_of(store).tidy()
        trees = engine_of(store).catalog.version.trees
        assert len(trees[Tree.POSTINGS]) <= 2
        assert [run.info.rows for run in trees[Tree.PAYLOADS]] == [50] * 8


@pytest.mark.parametrize("size", [200, 20_000])
@in_a_loop
async def test_overwritten_bodies_leave_the_files(tmp_path, size):
    bodies = [noise(size) for _ in range(20)]
    async with qim_store.open(url_of(tmp_path, SMALL)) as im:
        acks = await im.send_many([Outgoing(1, direct(1, 2), body) for body in bodies])
        await engine_of(im).tidy()
        secrets = [body[100:116] for body in bodies]
        assert all(on_disk(tmp_path, secret) for secret in secrets)
        for ack in acks[:5]:
            await im.recall(1, direct(1, 2), ack.conversation_seq)
        for ack in acks[5:10]:
            await im.edit(1, direct(1, 2), ack.conversation_seq, "short")
        await until(lambda: not any(on_disk(tmp_path, secret) for secret in secrets[:10]))
        history = await im.history(2, direct(1, 2))
        assert [m.body for m in history.messages] == [b""] * 5 + [b"short"] * 5 + bodies[10:]


@pytest.mark.parametrize("how", ["crash", "backup"])
@in_a_loop
async def test_recalled_bodies_leave_a_copy_too(tmp_path, how):
    bodies = [noise(5_000) for _ in range(200)]
    async with qim_store.open(url_of(tmp_path / "store")) as im:
        await im.send_many([Outgoing(1, direct(1, 2), body) for body in bodies])
        await engine_of(im).tidy()
        await im.recall(1, direct(1, 2), 1)
        if how == "crash":
            copy_as_if_killed(tmp_path / "store", tmp_path / "copy")
        else:
            await im.backup(tmp_path / "copy")
    async with qim_store.open(url_of(tmp_path / "copy")) as im:
        await engine_of(im).tidy()
    found = [on_disk(tmp_path / "copy", body[100:116]) for body in bodies[:2]]
    assert found == [False, True]


@in_a_loop
async def test_a_busy_store_drops_a_run_that_was_mostly_recalled(tmp_path):
    async with qim_store.open(url_of(tmp_path)) as im:
        await im.send_many([Outgoing(1, direct(1, 2), noise(5_000)) for _ in range(100)])
        await engine_of(im).flush()
        await asyncio.gather(*(im.recall(1, direct(1, 2), seq) for seq in range(1, 61)))
        await engine_of(im).flush()
        (run,) = engine_of(im).catalog.version.trees[Tree.MESSAGES]
        assert run.info.size < 50 * 5_000


@in_a_loop
async def test_an_expired_row_still_hides_an_older_one(tmp_path):
    clock, key = Clock(), _keys.MESSAGE + b"key"
    async with qim_store.open_message_store(url_of(tmp_path), clock=clock) as store:
        engine = engine_of(store)
        for value, expires_ms in (b"for ever", 0), (b"brief", int(clock() * 1_000) - 1):
            engine.write(_keys.put(Tree.MESSAGES, [(key, value, expires_ms)]))
            await engine.flush()
        assert await engine.reader.get(Tree.MESSAGES, [key]) == [None]


@in_a_loop
async def test_a_tombstone_stays_while_an_older_run_holds_its_key(tmp_path):
    """Merging only the newer runs must not bring back the long body that an edit replaced."""
    body_key = b"\0\1" + qim_store._formats.ids.conversation_key(0, direct(1, 2)) + (1).to_bytes(8)
    async with qim_store.open(url_of(tmp_path)) as im:
        engine = engine_of(im)
        await im.send_many([Outgoing(1, direct(1, 2), noise(5_000)) for _ in range(100)])
        await engine.flush()
        (oldest,) = engine.catalog.version.trees[Tree.MESSAGES]
        for revision in range(4):
            await im.edit(1, direct(1, 2), 1 + revision, "short")
            await engine.flush()
        assert engine.catalog.version.trees[Tree.MESSAGES][1:] == (oldest,)
        assert await engine.reader.get(Tree.MESSAGES, [body_key]) == [None]


@in_a_loop
async def test_disk_use_levels_off_under_steady_traffic(tmp_path, monkeypatch):
    # At each step, so that what lingers doesn't depend on the machine's speed.
    monkeypatch.setattr(pipeline, "HOUSEKEEPING_EVERY_S", 0.005)
    clock, short = Clock(), timedelta(minutes=5)
    options = {"clock": clock, "mailbox_retention": short, "dedup_window": short}
    options["changes_retention"] = short
    sizes = []
    async with qim_store.open(url_of(tmp_path, SMALL), **options) as im:
        team = await im.create_group(1, range(50))
        for _ in range(120):
            batch = [Outgoing(n % 50, team, noise(200), retention=short) for n in range(200)]
            await im.send_many(batch)
            await im.settle()
            clock.advance(60)
            await asyncio.sleep(0.01)  # a turn for housekeeping
            await engine_of(im).maintenance.idle()
            sizes.append(disk_bytes(tmp_path))
    early, late = (sum(sizes[start : start + 30]) / 30 for start in (30, 90))
    assert late < 1.3 * early
    assert late < 120 * 200 * 200 / 4  # a quarter of the bodies alone
