"""Settings cap memory and files, and writers are held back when the background falls behind."""

import os
import random
from array import array

import pytest

import qim_store
from qim_store import Outgoing, Overloaded, direct
from qim_store._native import lib
from qim_store.lsm import _writer
from qim_store.lsm._merge import Merge
from qim_store.lsm._version import Memtable
from tests.lsm.support import engine_of, in_a_loop, texts, until, url_of


def open_files(path):
    names = []
    for descriptor in os.listdir("/proc/self/fd"):
        try:
            names.append(os.readlink(f"/proc/self/fd/{descriptor}"))
        except FileNotFoundError:
            continue
    return sum(name.startswith(str(path)) for name in names)


async def send_until_overloaded(im, each=lambda: None):
    sent = []
    for number in range(10_000):
        try:
            await im.send(1, direct(1, 2), f"{number:<300}", client_message_id=str(number))
        except Overloaded:
            return sent
        except qim_store.OutcomeUnknown as error:  # room ran out between the steps of a commit
            assert isinstance(error.__cause__, Overloaded)  # noqa: PT017
        sent.append(f"{number:<300}")
        each()
    raise AssertionError("writers were never held back")


@in_a_loop
async def test_stalled_flushes_bound_the_memtables(tmp_path, stall):
    async with qim_store.open(url_of(tmp_path, "memtable_size=16KiB&write_timeout_ms=50")) as im:
        flush = stall("step", Merge)
        sent = await send_until_overloaded(im)
        memtables = engine_of(im).catalog.version.memtables
        assert len(memtables) == 3
        assert sum(memtable.size for memtable in memtables) < 4 * 16 * 1024
        assert (await im.history(2, direct(1, 2), limit=1)).messages[0].text == sent[-1]
        flush.release()
        await until(lambda: len(engine_of(im).catalog.version.memtables) == 1)
        await im.send(1, direct(1, 2), "room again")
        await im.settle()
        assert await texts(im, 2) == [*sent, "room again"]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it counts files through /proc")
@in_a_loop
async def test_stalled_merges_slow_writers_then_stop_them(tmp_path, stall, monkeypatch):
    pauses, real_sleep = [], _writer.asyncio.sleep

    def sleep(seconds):
        pauses.append(seconds)
        return real_sleep(seconds)

    monkeypatch.setattr(_writer.asyncio, "sleep", sleep)
    query = "memtable_size=16KiB&max_open_files=48&write_timeout_ms=1000"
    async with qim_store.open(url_of(tmp_path, query)) as im:
        await im.send(3, direct(3, 4), "with room to spare")
        assert _writer._SLOWDOWN_S not in pauses
        merges = stall("step", Merge, when=lambda merge: not isinstance(merge._source, Memtable))
        counts = []
        sent = await send_until_overloaded(im, lambda: counts.append(open_files(tmp_path)))
        assert _writer._SLOWDOWN_S in pauses
        assert 30 < max(counts) <= 48
        merges.release()
        await im.settle()
        await im.send(1, direct(1, 2), "room again")
        await im.settle()
        assert await texts(im, 2) == [*sent, "room again"]


@in_a_loop
async def test_the_fewest_files_allowed_are_enough(tmp_path):
    async with qim_store.open(url_of(tmp_path, "memtable_size=8KiB&max_open_files=32")) as im:
        for number in range(600):
            await im.send(1, direct(1, 2), f"{number:<300}")
            assert len(engine_of(im).catalog.version.runs) <= 24
        await im.settle()
        assert list(map(int, await texts(im, 2))) == list(range(600))


@in_a_loop
async def test_short_lives_do_not_pile_up_files(tmp_path):
    for life in range(60):
        async with qim_store.open(url_of(tmp_path, "max_open_files=40")) as im:
            await im.send(1, direct(1, 2), str(life))
        assert len(os.listdir(tmp_path)) <= 40


@in_a_loop
async def test_the_cache_keeps_to_its_size(tmp_path):
    noise = random.Random(0).randbytes
    async with qim_store.open(url_of(tmp_path, "cache_size=128KiB")) as im:
        await im.send_many([Outgoing(1, direct(1, 2), noise(400)) for _ in range(5_000)])
        await im.settle()
        await engine_of(im).flush()
        assert len((await im.sync(2, limit=10_000)).events) == 5_000
        assert 64 * 1024 < lib.qim_cache_bytes(engine_of(im).catalog.version.cache) <= 128 * 1024


@in_a_loop
async def test_the_batch_that_fills_a_memtable_is_its_last(tmp_path):
    async with qim_store.open_mailbox_store(url_of(tmp_path, "memtable_size=1MiB")) as store:
        engine, fence = engine_of(store), await store.claim_shard(0)
        for start in range(0, 1_000, 140):
            batch = [
                qim_store.Delivery(n.to_bytes(16), bytes(32), n, 0, array("Q", [1]), bytes(8_000))
                for n in range(start, start + 140)
            ]
            await store.apply_dispatches(fence, batch)
            assert max(table.size for table in engine.catalog.version.memtables) < 2 << 20
            await engine.maintenance.idle()
