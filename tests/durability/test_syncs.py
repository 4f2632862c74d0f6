"""Every sync in the engine is needed: without any one of them, the crash test fails."""

import fcntl
import os

import pytest

from qim_store.lsm._os_disk import OsDisk
from tests.durability.crash import CrashFailure, Explorer
from tests.durability.sync_sites import sync_sites
from tests.long import only_when_long

SITES = sync_sites()


def _crash_test(sabotage):
    Explorer(0, sabotage).explore_opening(tries=3)
    for seed in (0, 1):
        Explorer(seed, sabotage).explore()


@only_when_long
@pytest.mark.parametrize("site", SITES, ids=lambda site: site.name)
def test_the_crash_test_fails_without(site):
    with pytest.raises(CrashFailure):
        _crash_test(site.ignore)


def test_the_source_shows_every_sync_that_runs():
    used = []

    def watch(operation, path):
        if operation in ("sync", "sync_dir"):
            used.append({site for site in SITES if site.is_calling()})

    explorer = Explorer(1, watch)
    points = explorer.live((), None)
    explorer.live((f"{len(points) - 1}c",), points[-1])
    assert all(used)
    assert set().union(*used) == set(SITES)


def test_the_real_disk_passes_syncs_to_the_kernel(tmp_path, monkeypatch):
    synced = []
    monkeypatch.delattr(fcntl, "F_FULLFSYNC", raising=False)
    for name in ("fsync", "fdatasync"):
        monkeypatch.setattr(os, name, lambda fd: synced.append(os.fstat(fd).st_ino), raising=False)
    disk, path = OsDisk(), tmp_path / "file"
    file = disk.create(str(path))
    file.sync()
    file.close()
    disk.sync_dir(str(tmp_path))
    assert synced == [path.stat().st_ino, tmp_path.stat().st_ino]
