"""The event loop never waits for the disk, and readers never see what the disk doesn't have."""

import asyncio
import threading
from array import array

import pytest

import qim_store
from qim_store import Outgoing, direct
from qim_store.lsm._os_disk import OsDisk, OsFile
from tests.lsm.support import TINY, engine_of, in_a_loop, texts, until, url_of


@in_a_loop
async def test_a_stalled_sync_hides_its_write_and_stops_no_read(tmp_path, stall):
    async with qim_store.open(url_of(tmp_path)) as im:
        await im.send(1, direct(1, 2), "durable")
        await im.settle()
        sync = stall("sync")
        sending = asyncio.create_task(im.send(1, direct(1, 2), "on its way"))
        await until(lambda: sync.reached)
        assert await texts(im, 2) == ["durable"]
        assert len((await im.history(2, direct(1, 2))).messages) == 1
        assert (await im.unread(2, direct(1, 2))).count == 1
        assert not sending.done()
        sync.release()
        await sending
        assert await texts(im, 2) == ["durable", "on its way"]


@pytest.mark.usefixtures("cold_disk")
@in_a_loop
async def test_a_cold_read_outlives_the_merge_of_its_files(tmp_path, stall):
    async with qim_store.open(url_of(tmp_path, TINY)) as im:
        await im.send_many([Outgoing(1, direct(1, 2), str(number)) for number in range(200)])
        await im.settle()
        await engine_of(im).tidy()
        before = set(engine_of(im).catalog.version.trees[-1])
        first = iter([True])
        read = stall("read_all", when=lambda *_: next(first, False))
        reading = asyncio.create_task(im.history(2, direct(1, 2), limit=200))
        await until(lambda: read.reached)

        await im.send_many([Outgoing(3, direct(3, 4), str(number)) for number in range(2000)])
        await im.settle()
        await engine_of(im).tidy()
        assert not any((tmp_path / run.name).exists() for run in before)
        assert not reading.done()
        read.release()
        assert [m.text for m in (await reading).messages] == list(map(str, range(200)))
        await until(lambda: all(run.file._descriptor < 0 for run in before))


@pytest.mark.usefixtures("cold_disk")
@in_a_loop
async def test_a_cancelled_cold_read_leaves_others_their_own_answers(tmp_path, stall):
    async with qim_store.open(url_of(tmp_path)) as im:
        for user in (1, 2):
            await im.send(user, direct(user, user), f"for {user}")
    async with qim_store.open(url_of(tmp_path)) as im:
        read = stall("read_all")
        cancelled = asyncio.create_task(im.sync(1))
        await until(lambda: read.reached)
        cancelled.cancel()
        other = asyncio.create_task(texts(im, 2))
        read.release()
        assert await other == ["for 2"]


@pytest.mark.usefixtures("cold_disk")
@in_a_loop
async def test_no_blocking_call_is_made_on_the_loop(tmp_path, monkeypatch):
    calls = set()

    def watch(owner, name):
        real = getattr(owner, name)

        def watched(*arguments, **options):
            calls.add((name, threading.current_thread() is threading.main_thread()))
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, watched)

    of_files = ["size", "read", "write", "sync", "close"]
    of_disk = ["resolve", "make_dirs", "list_dir", "sync_dir", "lock", "create", "open", "rename"]
    for owner, names in ((OsFile, of_files), (OsDisk, [*of_disk, "remove"])):
        for name in names:
            watch(owner, name)
    for _ in range(2):
        async with qim_store.open(url_of(tmp_path, TINY)) as im:
            for number in range(60):
                await im.send(1, direct(1, 2), str(number))
            await texts(im, 2)
    assert calls == {(name, False) for name in [*of_files, *of_disk, "remove"]}


@pytest.mark.parametrize("shards", [1, 64])
@in_a_loop
async def test_a_lone_send_reaches_its_mailboxes_with_one_sync(tmp_path, monkeypatch, shards):
    monkeypatch.setattr("qim_store._write.pipeline.HOUSEKEEPING_EVERY_S", 3600)
    async with qim_store.open(url_of(tmp_path), shards=shards) as im:
        team = await im.create_group(1, range(100))
        await im.settle()
        syncs, real = [], OsFile.sync
        monkeypatch.setattr(OsFile, "sync", lambda file: syncs.append(real(file)))
        for count, conversation in enumerate([direct(1, 2), team, direct(1, 2)], 1):
            await im.send(1, conversation, "hi")
            assert len(await texts(im, 2)) == count
            await im.settle()
            assert len(syncs) == count


@in_a_loop
async def test_new_ids_share_the_sync_of_their_send(tmp_path, monkeypatch):
    monkeypatch.setattr("qim_store._write.pipeline.HOUSEKEEPING_EVERY_S", 3600)
    async with qim_store.open(url_of(tmp_path), ids=str) as im:
        await im.send("ann", direct("ann", "bob"), "hi")
        await im.settle()
        syncs, real = [], OsFile.sync
        monkeypatch.setattr(OsFile, "sync", lambda file: syncs.append(real(file)))
        await im.send("cy", direct("cy", "di"), "hi")
        assert len(syncs) == 1
    async with qim_store.open(url_of(tmp_path)) as im:
        (event,) = (await im.sync("di")).events
        assert (event.message.sender, event.conversation_id) == ("cy", direct("cy", "di"))


@in_a_loop
async def test_a_batch_with_repeats_takes_one_sync(tmp_path, monkeypatch):
    def batch(numbers, first_offset):
        return [
            qim_store.Delivery(number.to_bytes(16), bytes(32), offset, 0, array("Q", [1]), b"")
            for offset, number in enumerate(numbers, first_offset)
        ]

    async with qim_store.open_mailbox_store(url_of(tmp_path)) as store:
        fence = await store.claim_shard(0)
        first = (await store.apply_dispatches(fence, batch([0, 1], 0))).mailbox_seqs
        syncs, real = [], OsFile.sync
        monkeypatch.setattr(OsFile, "sync", lambda file: syncs.append(real(file)))
        seqs = (await store.apply_dispatches(fence, batch([1, 0, 2, 2], 1))).mailbox_seqs
        assert (seqs, len(syncs)) == ([first[1], first[0], first[0] + 3, first[0] + 3], 1)


def test_macos_is_asked_to_empty_the_drives_cache(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", lambda _, command: asked.append(command))
    file = OsDisk().create(str(tmp_path / "file"))
    file.sync()
    file.close()
    OsDisk().sync_dir(str(tmp_path))
    assert asked == [51, 51]
