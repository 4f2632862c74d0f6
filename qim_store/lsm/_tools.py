"""Checking, measuring, backing up and restoring a directory. All of it blocks.

A backup is a cleanly closed store, so any damage to it can be seen, and restoring is copying.
"""

from array import array
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from msgspec.structs import replace

from qim_store._model.constants import KIB, MAILBOX_MAX_ENTRIES_LIMIT
from qim_store._model.errors import ConfigError, Conflict, CorruptEntry, Unavailable
from qim_store._native import lib
from qim_store.contracts import StoreUrl
from qim_store.lsm import _manifest
from qim_store.lsm._directory import MANIFEST, Directory
from qim_store.lsm._merge import Merge, MergeRules
from qim_store.lsm._os_disk import OsDisk
from qim_store.lsm._settings import Settings
from qim_store.lsm._snapshot import Snapshot
from qim_store.lsm._version import Tree

Progress = Callable[[int, int], None]  # bytes done, of how many


def directory_at(location: str) -> Directory:
    """From a path, or an lsm:// URL."""
    if "://" in location:
        url = StoreUrl.parse(location)
        if url.scheme != "lsm":
            raise ConfigError(f"{url} has no files of its own; give an lsm:// URL or a directory")
        location = Settings.of(url).path
    if not location or "\0" in location:
        raise ConfigError("a directory's name can't be empty or hold a NUL")
    disk = OsDisk()
    return Directory(disk, disk.resolve(location))


def check(directory: Directory, progress: Progress) -> list[CorruptEntry]:
    """Read every byte that the store depends on. Returns one error for each damaged file."""
    try:
        snapshot = Snapshot.take(directory)
    except CorruptEntry as error:
        return [error]
    with snapshot:
        counted = _counter(snapshot, progress)
        for run in snapshot.runs:
            try:
                for chunk in snapshot.chunks(run):
                    counted(chunk)
            except CorruptEntry as error:
                snapshot.damage.append(error)
    return snapshot.damage


def stats(directory: Directory) -> dict[str, Any]:
    with whole_snapshot(directory) as snapshot:
        manifest, unflushed = snapshot.manifest, snapshot.unflushed
    trees = {
        tree.name.lower(): {
            "runs": len(runs),
            "rows": sum(run.rows for run in runs),
            "bytes": sum(run.size for run in runs),
            "unflushed_rows": lib.qim_memtable_keys(unflushed.handle, tree),
        }
        for tree, runs in zip(Tree, manifest.trees, strict=True)
    }
    return {
        "path": directory.path,
        "format": _manifest.FORMAT_VERSION,
        "shards": manifest.shards,
        "closed_cleanly": not manifest.wal,
        "bytes": sum(tree["bytes"] for tree in trees.values()) + unflushed.logged_bytes,
        "log_bytes": unflushed.logged_bytes,
        "flushed_mailbox_entries": sum(run.entries for run in manifest.trees[Tree.POSTINGS]),
        "trees": trees,
    }


def whole_snapshot(directory: Directory) -> Snapshot:
    snapshot = Snapshot.take(directory)
    if snapshot.damage:
        snapshot.close()
        raise snapshot.damage[0]
    return snapshot


def copy(
    snapshot: Snapshot, target: Directory, progress: Progress, *, overwrite: bool = False
) -> None:
    """Write the snapshot as a closed store. Its manifest comes last, so half a copy never opens."""
    if target.path == snapshot.directory.path:
        raise Conflict(f"{target.path} can't be copied onto itself")
    with _translated(target):
        target.make()
        _refuse_a_store(target, overwrite)  # before the lock, whose file would be a change
        with closing(target.lock()):
            if old := _refuse_a_store(target, overwrite):
                for run in snapshot.runs:  # never give up a store for a damaged copy
                    for _ in snapshot.chunks(run):
                        pass
                _clear(target, old)
            try:
                _write(snapshot, target, progress)
            except BaseException:
                for name in target.numbered_files():
                    target.discard(name)
                raise
            _manifest.publish(target)


def _refuse_a_store(target: Directory, overwrite: bool) -> list[str]:
    """The names of a store's files in the target, the manifest first."""
    names = [MANIFEST] * (MANIFEST in target.disk.list_dir(target.path))
    names += target.numbered_files()
    if names and not overwrite:
        raise Conflict(f"{target.path} already holds a store, or part of one; choose a new place")
    return names


def _clear(target: Directory, names: list[str]) -> None:
    for name in names:
        target.disk.remove(target.path_of(name))
    target.sync()  # or a crash could leave old and new files under the old manifest


def _write(snapshot: Snapshot, target: Directory, progress: Progress) -> None:
    counted = _counter(snapshot, progress)
    for run in snapshot.runs:
        with closing(target.create(run.name)) as file:
            offset = 0
            for chunk in snapshot.chunks(run):
                file.write_all(offset, chunk)
                offset += counted(chunk)
            file.sync()  # or a crash could keep the manifest, and lose what it lists
    manifest = snapshot.manifest
    trees = [list(runs) for runs in manifest.trees]
    # This doesn't know the store's retention, so it drops nothing.
    rules = MergeRules(manifest.salt, 4 * KIB, MAILBOX_MAX_ENTRIES_LIMIT, array("Q", [0]), True)
    for tree in Tree:
        merge = Merge(target, tree, manifest.next_file + tree, rules, snapshot.unflushed)
        while not merge.step():
            pass
        if merge.run is not None:
            merge.run.file.close()
            trees[tree].insert(0, merge.run.info)
    target.sync_ancestors()  # or a crash could lose the whole directory
    next_file = manifest.next_file + len(Tree)
    _manifest.stage(target, replace(manifest, trees=trees, wal=0, next_file=next_file))


def _counter(snapshot: Snapshot, progress: Progress) -> Callable[[bytes], int]:
    done, total = 0, sum(run.info.size for run in snapshot.runs)

    def count(chunk: bytes) -> int:
        nonlocal done
        done += len(chunk)
        progress(done, total)
        return len(chunk)

    return count


@contextmanager
def _translated(target: Directory) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(f"the copy in {target.path} could not be made: {error}") from error
