"""The rigs prove nothing unless the disk really loses what it may, and keeps what it must."""

import asyncio
import errno
from random import Random

import pytest

from tests.durability.disk import SimDisk, os_error
from tests.durability.media import SECTOR, files_of, image_of, power_cut
from tests.durability.scheduler import Hang
from tests.durability.simulation import simulate


def outcomes(disk, **odds):
    return [files_of(power_cut(disk.image(), Random(seed), **odds)) for seed in range(400)]


def synced_file(data):
    disk = SimDisk()
    file = disk.create("/a")
    file.write_all(0, data)
    file.sync()
    disk.sync_dir("/")
    return disk, file


def test_each_unsynced_sector_has_a_fate_of_its_own():
    disk, file = synced_file(b"o" * 2 * SECTOR)
    file.write_all(0, b"n" * 2 * SECTOR)
    fates = {b"o" * SECTOR: "dropped", b"n" * SECTOR: "kept", bytes(SECTOR): "zeroed"}
    pairs = {
        (fates.get(files["/a"][:SECTOR], "scrambled"), fates.get(files["/a"][SECTOR:], "scrambled"))
        for files in outcomes(disk, data_odds=0.25)
    }
    assert len(pairs) == 16


def test_a_torn_write_spares_the_bytes_around_it():
    disk, file = synced_file(b"o" * 100)
    file.write_all(40, b"n" * 20)
    assert {files["/a"][:40] + files["/a"][60:] for files in outcomes(disk)} == {b"o" * 80}


def test_a_file_may_or_may_not_have_grown():
    disk, file = synced_file(b"o" * 100)
    file.write_all(100, b"n" * 900)
    sizes = sorted({len(files["/a"]) for files in outcomes(disk)})
    assert (sizes[0], sizes[-1]) == (100, 1_000)
    assert len(sizes) > 2


def test_emptying_a_file_may_be_lost():
    disk, _ = synced_file(b"old")
    disk.create("/a")
    assert {files["/a"] for files in outcomes(disk)} == {b"old", b""}


def test_a_failed_sync_leaves_data_readable_but_never_durable():
    def fail(operation, path):
        raise os_error(errno.EIO, path)

    disk, file = synced_file(b"....")
    file.write_all(0, b"ab")
    disk.hook, healthy = fail, disk.hook
    with pytest.raises(OSError, match="Input/output"):
        file.sync()
    disk.hook = healthy
    file.write_all(2, b"cd")
    file.sync()
    assert files_of(disk.image()) == {"/a": b"abcd"}
    found = {files["/a"] for files in outcomes(disk)}
    assert {b"abcd", b"..cd"} <= found
    assert all(data.endswith(b"cd") for data in found)


def test_unsynced_names_are_kept_independently_and_a_rename_is_atomic():
    disk = SimDisk(image_of({"/old": b"1", "/next": b"2", "/spare": b""}))
    disk.rename("/next", "/old")
    disk.remove("/spare")
    found = {(files["/old"], "/next" in files, "/spare" in files) for files in outcomes(disk)}
    assert found == {
        (b"1", True, True),
        (b"1", True, False),
        (b"2", False, True),
        (b"2", False, False),
    }


def test_a_file_is_lost_with_any_unsynced_ancestor():
    disk = SimDisk()
    disk.make_dirs("/x/y")
    disk.create("/x/y/a").sync()
    for folder in ("/x/y", "/", "/x"):
        assert {} in outcomes(disk)
        disk.sync_dir(folder)
    assert all(files == {"/x/y/a": b""} for files in outcomes(disk))


def test_a_kill_keeps_unsynced_data_for_the_next_cut_to_lose():
    disk, file = synced_file(b"old")
    file.write_all(0, b"new")
    restarted = SimDisk(disk.image())
    assert restarted.open("/a").read(0, 9) == b"new"
    assert {"/a": b"old"} in outcomes(restarted)


def test_cached_reads_miss_now_and_then():
    _, file = synced_file(b"data")
    assert {file.read_cached(0, 4) for _ in range(2_000)} == {b"data", None}


@pytest.mark.parametrize("pause_s", [None, 0, 1])
def test_a_wait_that_never_ends_is_a_failure(pause_s):
    async def main():
        while True:
            await (asyncio.Event().wait() if pause_s is None else asyncio.sleep(pause_s))

    with pytest.raises(Hang):
        simulate(SimDisk(), main())
