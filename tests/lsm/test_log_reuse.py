"""A busy store writes over its flushed logs."""

import os
from array import array
from itertools import count

import pytest

import qim_store
from qim_store import CorruptEntry, Delivery, MailboxRangeQuery
from qim_store.lsm._directory import Directory
from qim_store.lsm._os_disk import OsDisk, OsFile
from qim_store.lsm._wal import WalReader, WalWriter
from tests.lsm.support import engine_of, in_a_loop, until, url_of


def logs(path):
    return sorted(path.glob("*.wal"))


def test_a_reused_log_replays_none_of_its_old_frames(tmp_path):
    directory = Directory(OsDisk(), str(tmp_path))
    writer = WalWriter(directory, 7, 1)
    for group in (b"old 1", b"old 2", b"old 3"):
        writer.commit([group], 0)
    writer.commit([], 2)
    writer.commit([], 3, spare=1)
    writer.commit([b"new 1"], 0)
    writer.close()
    assert b"old 2" in (tmp_path / "000003.wal").read_bytes()
    assert list(map(bytes, WalReader(directory, 7, 3).groups())) == [b"new 1"]


def test_a_log_that_is_reused_while_it_is_read_is_not_taken_for_a_torn_one(tmp_path, monkeypatch):
    directory = Directory(OsDisk(), str(tmp_path))
    writer = WalWriter(directory, 7, 1)
    writer.commit([b"acknowledged"], 2)
    read_all = OsFile.read_all

    def overtaken(file, offset, length):
        start = read_all(file, offset, 28)  # the empty first frame
        writer.commit([], 3, spare=1)
        writer.commit([b"written over it"], 0)
        return start + read_all(file, offset + 28, length - 28)

    monkeypatch.setattr(OsFile, "read_all", overtaken)
    with pytest.raises(CorruptEntry, match=r"000001\.wal is missing"):
        WalReader(directory, 7, 1)
    writer.close()


@in_a_loop
async def test_a_store_that_goes_quiet_keeps_no_old_log(tmp_path):
    url = url_of(tmp_path, "memtable_size=16KiB&tidy_interval_ms=300")
    async with qim_store.open_mailbox_store(url) as store:
        engine, fence, sent = engine_of(store), await store.claim_shard(0), []
        # Until there is a spare log, and the live one is reused and has nothing new in it.
        while not (engine.catalog.spare_wal and engine.writer.memtable.size == 1):
            n = len(sent)
            assert n < 1_000
            sent.append(os.urandom(1_000))
            delivery = Delivery(n.to_bytes(16), bytes(32), n, 0, array("Q", [1]), sent[-1])
            await store.apply_dispatches(fence, [delivery])
            await engine.maintenance.idle()
        assert [log.stat().st_size > 8_000 for log in logs(tmp_path)] == [True, True]
        await until(lambda: len(logs(tmp_path)) == 1 and not engine.writer.memtable.size)
        await engine.maintenance.idle()
        assert [log.stat().st_size < 1_000 for log in logs(tmp_path)] == [True]
        page = await store.range_scan(MailboxRangeQuery(0, 1, max_items=1_000))
        assert [entry.payload for entry in page.entries] == sent


@in_a_loop
async def test_a_busy_store_retires_the_tail_of_a_long_log(tmp_path):
    secret = os.urandom(32)
    async with qim_store.open_mailbox_store(url_of(tmp_path, "memtable_size=16KiB")) as store:
        engine, fence = engine_of(store), await store.claim_shard(0)
        payloads = [[bytes(8_000)] * 40 + [secret]] + [[bytes(4_000)]] * 120
        offsets, held = count(), []
        for batch in payloads:
            deliveries = [
                Delivery((n := next(offsets)).to_bytes(16), bytes(32), n, 0, array("Q", [1]), p)
                for p in batch
            ]
            await store.apply_dispatches(fence, deliveries)
            await engine.maintenance.idle()
            held.append(any(secret in log.read_bytes() for log in logs(tmp_path)))
        assert held[20]
        assert not held[-1]
