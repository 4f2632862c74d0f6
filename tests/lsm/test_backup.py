"""backup(), and the commands that check, measure, back up and restore a store."""

import asyncio
import errno
import json
import os

import pytest

import qim_store
from qim_cli import main
from qim_store import (
    ConfigError,
    Conflict,
    CorruptEntry,
    CursorRebased,
    InvalidArgument,
    Outgoing,
    direct,
    group,
)
from qim_store.lsm._os_disk import OsDisk, OsFile
from tests.lsm.support import (
    TINY,
    copy_as_if_killed,
    engine_of,
    finish,
    in_a_loop,
    python,
    texts,
    until,
    url_of,
)
from tests.lsm.test_processes import SEND_FOR_EVER


@pytest.fixture
def qim(capsys):
    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def store(tmp_path):
    with qim_store.open_blocking(url_of(tmp_path / "store")) as im:
        im.send_many([Outgoing(1, direct(1, 2), str(number)) for number in range(100)])
        im.settle()
    return tmp_path / "store"


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir() if file.name != "LOCK"}


def history(path, conversation=direct(1, 2)):  # noqa: B008
    with qim_store.open_blocking(url_of(path)) as im:
        return [m.text for m in im.history(1, conversation, limit=10_000).messages]


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 0x10
    file.write_bytes(data)


@pytest.mark.parametrize("query", ["", TINY], ids=["default", "tiny"])
@in_a_loop
async def test_a_backup_under_load_has_all_that_was_acknowledged(tmp_path, query):
    sent = []

    async def keep_sending(im):
        while True:
            await im.send(1, direct(1, 2), str(len(sent)))
            sent.append(str(len(sent)))

    async def more_are_sent(count):
        goal = len(sent) + count
        await until(lambda: len(sent) >= goal)

    async with qim_store.open(url_of(tmp_path / "store", query)) as im:
        sending = asyncio.create_task(keep_sending(im))
        taken = []
        for number in range(4):
            await more_are_sent(25)
            taken.append((len(sent), (await im.sync(2, limit=10)).cursor))
            await im.backup(tmp_path / str(number))
        await more_are_sent(5)
        sending.cancel()
        later = (await im.sync(2, limit=10_000)).cursor
    for number, (at_least, earlier) in enumerate(taken):
        async with qim_store.open(url_of(tmp_path / str(number))) as copy:
            await copy.settle()
            kept = await texts(copy, 2)
            assert len(kept) >= at_least
            assert kept == sent[: len(kept)]
            assert await texts(copy, 2, earlier) == kept[10:]
            with pytest.raises(CursorRebased):
                await copy.sync(2, later)


@in_a_loop
async def test_a_backup_stops_no_writer_and_survives_merges(tmp_path, stall):
    async with qim_store.open(url_of(tmp_path / "store", TINY)) as im:
        await im.send_many([Outgoing(1, direct(1, 2), str(number)) for number in range(100)])
        copying = stall(
            "create",
            type(engine_of(im).catalog.directory.disk),
            lambda _, path: "copy" in os.path.basename(os.path.dirname(path)),
        )
        backup = asyncio.create_task(im.backup(str(tmp_path / "copy")))
        await until(lambda: copying.reached)
        await im.send_many([Outgoing(1, direct(1, 2), "later") for _ in range(1_000)])
        await engine_of(im).tidy()
        copying.release()
        await backup
    assert await asyncio.to_thread(history, tmp_path / "copy") == list(map(str, range(100)))


def test_backup_refuses_what_it_cannot_do(tmp_path, store):
    before = contents(store)
    with qim_store.open_blocking(url_of(tmp_path / "live")) as im:
        with pytest.raises(Conflict):
            im.backup(store)
        for bad in (tmp_path / "live", None, b"bytes", "", "lsm://./copy"):
            with pytest.raises(InvalidArgument):
                im.backup(bad)
    assert contents(store) == before
    for url, options in [
        ("memory://", {}),
        (url_of(tmp_path / "a"), {"log": url_of(tmp_path / "b")}),
    ]:
        with qim_store.open_blocking(url, **options) as im, pytest.raises(ConfigError):
            im.backup(tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_a_backup_that_fails_never_opens_and_can_be_repeated(tmp_path, store, qim, monkeypatch):
    def no_space_for_runs(file, offset, data, write=OsFile.write):
        if len(data) > 256:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, offset, data)

    with monkeypatch.context() as patch:
        patch.setattr(OsFile, "write", no_space_for_runs)
        status, _, errors = qim("backup", store, tmp_path / "copy")
    assert (status, "No space left" in errors) == (2, True)
    assert list(contents(tmp_path / "copy")) == ["MANIFEST"]
    with pytest.raises(CorruptEntry, match="did not finish"):
        history(tmp_path / "copy")
    assert qim("backup", store, tmp_path / "copy")[0] == 0


@in_a_loop
async def test_a_cancelled_backup_can_be_repeated_at_once(tmp_path, store, stall):
    async with qim_store.open(url_of(store)) as im:
        copying = stall("create", OsDisk, lambda _, path: path.endswith(".run"))
        backup = asyncio.create_task(im.backup(tmp_path / "copy"))
        await until(lambda: copying.reached)
        backup.cancel()
        asyncio.get_running_loop().call_later(0.05, copying.release)
        await asyncio.wait([backup])
        await im.backup(tmp_path / "copy")
    assert len(await asyncio.to_thread(history, tmp_path / "copy")) == 100


def test_a_copy_spares_what_only_has_a_stores_names(tmp_path, store, qim):
    (foreign := tmp_path / "foreign").mkdir()
    (foreign / "MANIFEST").write_text("include *.txt")
    assert qim("restore", store, foreign, "--force")[0] == 2
    (linked := tmp_path / "linked").mkdir()
    (linked / "MANIFEST.next").symlink_to(foreign / "MANIFEST")
    assert qim("backup", store, linked)[0] == 2
    assert contents(foreign) == {"MANIFEST": b"include *.txt"}


def test_no_copy_is_made_among_other_files(tmp_path, store, qim):
    (foreign := tmp_path / "foreign").mkdir()
    (foreign / "LOCK").write_text("mine")
    for command in ("backup", store, foreign), ("restore", store, foreign, "--force"):
        status, _, errors = qim(*command)
        assert (status, "has other files" in errors) == (2, True)
    assert {file.name: file.read_text() for file in foreign.iterdir()} == {"LOCK": "mine"}


def test_a_store_that_is_moved_while_open_leaves_its_successor_alone(tmp_path, store, qim):
    qim("backup", store, tmp_path / "backup")
    with qim_store.open_blocking(url_of(store)) as im:
        store.rename(tmp_path / "aside")
        assert qim("restore", tmp_path / "backup", store)[0] == 0
        im.send(1, direct(1, 2), "after the move")
    assert (len(history(store)), len(history(tmp_path / "aside"))) == (100, 101)


def test_check_names_a_file_with_a_bad_sector(store, qim, monkeypatch):
    victim = max(store.glob("*.run"))

    def read(file, offset, length, read=OsFile.read):
        if offset == 0 and os.fstat(file._descriptor).st_ino == victim.stat().st_ino:
            raise OSError(errno.EIO, "Input/output error")
        return read(file, offset, length)

    monkeypatch.setattr(OsFile, "read", read)
    status, output, _ = qim("check", store)
    assert (status, output.split()[0]) == (1, str(victim))


def test_an_ancestor_that_cannot_be_synced_is_no_obstacle(tmp_path, store, qim, monkeypatch):
    def sync_dir(disk, path, sync_dir=OsDisk.sync_dir):
        if path == "/":
            raise OSError(errno.EINVAL, "Invalid argument")
        sync_dir(disk, path)

    monkeypatch.setattr(OsDisk, "sync_dir", sync_dir)
    assert qim("backup", store, tmp_path / "copy")[0] == 0


@pytest.mark.parametrize("query", ["", "memtable_size=256KiB"], ids=["default", "flushing"])
def test_the_commands_work_beside_another_process(tmp_path, qim, query):
    with python(SEND_FOR_EVER, url_of(tmp_path / "store", query), 0) as child:
        try:
            for number in range(3):
                acknowledged = [child.stdout.readline().strip() for _ in range(200)]
                assert qim("backup", tmp_path / "store", tmp_path / str(number))[0] == 0
                assert set(history(tmp_path / str(number), group(1))) >= set(acknowledged)
                assert qim("check", url_of(tmp_path / "store"))[0] == 0
                assert not json.loads(qim("stats", tmp_path / "store", "--json")[1])[
                    "closed_cleanly"
                ]
            status, _, errors = qim("restore", tmp_path / "0", tmp_path / "store", "--force")
            assert (status, "STORE_LOCKED" in errors) == (2, True)
        finally:
            child.kill()


def test_restoring_never_overwrites_unasked(tmp_path, store, qim):
    assert qim("backup", store, tmp_path / "backup")[0] == 0
    saved = contents(tmp_path / "backup")
    with qim_store.open_blocking(url_of(store)) as im:
        im.send(1, direct(1, 2), "newer")
    (store / "notes.txt").write_text("mine")
    before = contents(store)
    status, _, errors = qim("restore", tmp_path / "backup", store)
    assert (status, "--force" in errors, contents(store)) == (2, True, before)

    assert qim("restore", tmp_path / "backup", url_of(store), "--force")[0] == 0
    assert qim("restore", tmp_path / "backup", tmp_path / "new" / "place")[0] == 0
    assert history(store) == history(tmp_path / "new" / "place") == list(map(str, range(100)))
    assert (store / "notes.txt").read_text() == "mine"
    assert contents(tmp_path / "backup") == saved


def test_a_damaged_backup_replaces_nothing(tmp_path, store, qim):
    qim("backup", store, tmp_path / "backup")
    victim = max((tmp_path / "backup").glob("*.run"))
    flip(victim, 20)
    before = contents(store)
    status, _, errors = qim("restore", tmp_path / "backup", store, "--force")
    assert (status, str(victim) in errors, contents(store)) == (2, True, before)


def test_check_names_each_damaged_file_and_changes_none(store, qim):
    assert qim("check", store)[:2] == (0, f"{store} is intact\n")
    flipped, cut, missing, *sound = sorted(store.glob("*.run"))
    flip(flipped, 20)
    cut.write_bytes(cut.read_bytes()[:-1])
    missing.unlink()
    before = contents(store)
    status, output, _ = qim("check", store, "--json")
    named = sorted(line.split()[0] for line in json.loads(output)["damage"])
    assert (status, named) == (1, list(map(str, (flipped, cut, missing))))
    assert sound
    assert contents(store) == before


def test_check_sees_a_flip_anywhere(store, qim):
    for file in [store / "MANIFEST", *store.glob("*.run")]:
        size = file.stat().st_size
        for at in {*range(0, size, max(1, size // 12)), size - 1}:
            flip(file, at)
            status, output, _ = qim("check", store)
            assert (status, output.split()[0]) == (1, str(file))
            flip(file, at)


def test_check_reads_the_log_of_a_store_that_was_not_closed(tmp_path, qim):
    with qim_store.open_blocking(url_of(tmp_path / "store")) as im:
        im.send(1, direct(1, 2), "only in the log")
        copy_as_if_killed(tmp_path / "store", tmp_path / "crashed")
    assert qim("check", tmp_path / "crashed")[0] == 0
    (log,) = (tmp_path / "crashed").glob("*.wal")
    flip(log, 30)
    status, output, _ = qim("check", tmp_path / "crashed")
    assert (status, output.split()[0]) == (1, str(log))


def test_a_damaged_last_write_is_found_and_its_loss_can_be_accepted(tmp_path, qim):
    code = """
        im = qim_store.open_blocking(URL)
        for number in range(3):
            im.send(1, qim_store.direct(1, 2), f"message {number}")
        os._exit(0)
    """
    finish(python(code, url := url_of(tmp_path)))
    assert "nothing was changed" in qim("accept-loss", url)[1]
    (log,) = tmp_path.glob("*.wal")
    flip(log, log.read_bytes().index(b"message 2"))
    status, output, _ = qim("check", url)
    assert (status, "qim accept-loss" in output) == (1, True)
    with pytest.raises(CorruptEntry):
        history(tmp_path)
    assert "opens again" in qim("accept-loss", url)[1]
    assert (qim("check", url)[0], history(tmp_path)) == (0, ["message 0", "message 1"])
    with qim_store.open_blocking(url) as im:
        assert im.send(1, direct(1, 2), "next").conversation_seq > 3


def test_stats_count_what_is_there(store, qim):
    found = json.loads(qim("stats", store, "--json")[1])
    assert found["bytes"] == sum(file.stat().st_size for file in store.glob("*.run"))
    assert (found["flushed_mailbox_entries"], found["trees"]["claims"]["rows"]) == (200, 100)
    assert (found["shards"], found["closed_cleanly"]) == (1, True)
    assert "200 mailbox entries" in qim("stats", store)[1]


@pytest.mark.parametrize("command", ["check", "stats"])
@pytest.mark.parametrize("place", ["nowhere", ".", "memory://", ""])
def test_looking_for_a_store_creates_none(tmp_path, monkeypatch, qim, command, place):
    monkeypatch.chdir(tmp_path)
    status, _, errors = qim(command, place)
    assert (status, "CONFIG_ERROR" in errors, os.listdir()) == (2, True, [])
