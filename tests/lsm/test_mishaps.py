"""What an operator or a starved machine can do to an open store."""

import asyncio
import os
import threading
from array import array

import pytest

import qim_store
from qim_store import (
    CorruptEntry,
    Delivery,
    MailboxRangeQuery,
    OutcomeUnknown,
    Outgoing,
    StoreLocked,
    Unavailable,
    direct,
)
from qim_store.lsm import _catalog, _manifest
from qim_store.lsm._directory import Directory, run_name
from qim_store.lsm._os_disk import OsDisk, Threads
from qim_store.lsm._version import Memtable, Tree
from tests.lsm.support import copy_as_if_killed, engine_of, in_a_loop, texts, until, url_of

CHAT = direct(1, 2)


def test_removing_the_lock_file_lets_nobody_in(tmp_path):
    with qim_store.open_blocking(url_of(tmp_path)):
        (tmp_path / "LOCK").unlink()
        with pytest.raises(StoreLocked):
            asyncio.run(qim_store.open_mailbox_store(url_of(tmp_path)))


@in_a_loop
async def test_a_run_cut_short_under_a_reader_is_an_error(tmp_path):
    async with qim_store.open(url_of(tmp_path, "cache_size=1KiB")) as im:
        await im.send_many([Outgoing(1, CHAT, os.urandom(100)) for _ in range(500)])
        await im.settle()
        await engine_of(im).flush()
        for run in tmp_path.glob("*.run"):
            os.truncate(run, 10)
        with pytest.raises(CorruptEntry, match=r"\.run"):
            await im.history(1, CHAT)


@in_a_loop
async def test_running_out_of_memory_after_a_manifest_removes_no_run(tmp_path, monkeypatch):
    async with qim_store.open(url_of(tmp_path / "store")) as im:
        await im.send(1, CHAT, "kept")
        catalog, version = engine_of(im).catalog, _catalog.Version
        before = catalog.manifest

        def starved(*arguments):
            if catalog.manifest is not before:
                raise MemoryError
            return version(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(_catalog, "Version", starved)
            with pytest.raises(Unavailable):
                await engine_of(im).flush()
        copy_as_if_killed(tmp_path / "store", tmp_path / "killed")
    async with qim_store.open(url_of(tmp_path / "killed")) as im:
        assert await texts(im, 2) == ["kept"]


@in_a_loop
async def test_a_thread_that_fails_to_start_is_tried_again(tmp_path, monkeypatch, cold_disk):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    async with qim_store.open(url_of(tmp_path)) as im:
        await im.send(1, CHAT, "m")
        await engine_of(im).flush()
        engine_of(im).reader._workers = Threads("read", 1)  # none has started
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            with pytest.raises(Unavailable):
                await asyncio.wait_for(im.history(1, CHAT), 60)
        assert len((await im.history(1, CHAT)).messages) == 1


@pytest.mark.parametrize(
    ("mishap", "raised"), [(MemoryError, OutcomeUnknown), (KeyboardInterrupt, KeyboardInterrupt)]
)
@in_a_loop
async def test_a_write_cut_short_during_its_sync_shows_no_part_of_itself(
    tmp_path, monkeypatch, mishap, raised
):
    def cut_short(*_):
        raise mishap

    query = MailboxRangeQuery(0, 1)
    batch = [
        Delivery(n.to_bytes(16), bytes(32), n, 0, array("Q", [1]), bytes(999)) for n in range(99)
    ]
    async with qim_store.open_mailbox_store(url_of(tmp_path)) as store:
        fence = await store.claim_shard(0)
        with monkeypatch.context() as patch:
            patch.setattr(Memtable, "apply", cut_short)
            with pytest.raises(raised):
                await store.apply_dispatches(fence, batch)
        await until(lambda: engine_of(store).writer._syncing is None)
        assert (await store.range_scan(query)).covered_through_seq == 0
    async with qim_store.open_mailbox_store(url_of(tmp_path)) as store:
        assert len((await store.range_scan(query)).entries) == 99


@in_a_loop
async def test_a_damaged_conversation_keeps_no_other_from_being_published(tmp_path):
    async def down(_):
        raise Unavailable

    url = url_of(tmp_path, "block_size=64")
    async with qim_store.open(url, workers=False) as im:
        im._core.stores.log.append = down
        sends = [Outgoing(1, direct(1, user), "unpublished") for user in range(2, 1001)]
        assert all(isinstance(answer, OutcomeUnknown) for answer in await im.send_many(sends))
    runs = _manifest.read(Directory(OsDisk(), str(tmp_path))).trees[Tree.STATE]
    state = max(runs, key=lambda run: run.size)
    run = tmp_path / run_name(state.number)
    data = bytearray(run.read_bytes())
    data[state.size // 2] ^= 1  # in the head of some conversation in the middle
    run.write_bytes(data)
    async with qim_store.open(url) as im:
        answers = await im.send_many([Outgoing(1, send.conversation, "new") for send in sends])
        assert 0 < sum(isinstance(answer, CorruptEntry) for answer in answers) < 10
        await im.settle()
        assert await texts(im, 2) == await texts(im, 1000) == ["unpublished", "new"]
