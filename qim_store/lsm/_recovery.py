"""Opening a directory: lock it, check it, and read back what its logs hold. All of it blocks.

Nothing is removed or replaced here, so a store that fails to open is left as it was found.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack

from msgspec import Struct
from msgspec.structs import replace

from qim_store._model.errors import ConfigError
from qim_store.contracts import BackendOptions
from qim_store.lsm import _manifest
from qim_store.lsm._directory import MANIFEST, Directory, run_name, wal_name
from qim_store.lsm._disk import File
from qim_store.lsm._manifest import Manifest
from qim_store.lsm._version import Memtable, Run, Tree
from qim_store.lsm._wal import WalReader


class Found(Struct, frozen=True):
    lock: File
    manifest: Manifest
    trees: list[list[Run]]
    unflushed: Memtable
    files: list[str]


def load(directory: Directory, options: BackendOptions) -> Found:
    try:
        directory.disk.make_dirs(directory.path)
    except (FileExistsError, NotADirectoryError):
        raise ConfigError(f"{directory.path} is not a directory, or lies inside a file") from None
    _manifest.read(directory)  # a newer format is refused before even the lock is written
    with ExitStack() as undo:
        lock = directory.lock()
        undo.callback(lock.close)
        files = directory.numbered_files()
        manifest = _manifest.read(directory) or _create(directory, options, files)
        options.shard_count(stored=manifest.shards, default=1)
        trees: list[list[Run]] = [[] for _ in Tree]
        for runs, infos in zip(trees, manifest.trees, strict=True):
            for info in infos:
                runs.append(
                    Run(directory, manifest.salt, info, directory.open(run_name(info.number)))
                )
                undo.callback(runs[-1].file.close)
        unflushed = Memtable()
        for name, ops in logged_groups(directory, manifest, files):
            if not unflushed.apply(1, ops):
                raise directory.damaged(name, "holds an operation that can't be applied")
        # An unlisted file may be half written, so its number is never used again.
        next_file = max(manifest.next_file, max(files.values(), default=0) + 1)
        undo.pop_all()
    return Found(lock, replace(manifest, next_file=next_file), trees, unflushed, list(files))


def _create(directory: Directory, options: BackendOptions, files: dict[str, int]) -> Manifest:
    # The manifest is a store's first file, so data without one is damage and not a new store.
    if files:
        raise directory.damaged(MANIFEST, f"is missing, though {min(files)} is there")
    shards = options.shard_count(stored=None, default=1)
    manifest = Manifest(os.urandom(16), shards, next_file=1, wal=0, trees=[[] for _ in Tree])
    directory.sync_ancestors()  # or a crash could lose the whole directory
    _manifest.stage(directory, manifest)
    _manifest.publish(directory)
    return manifest


def logged_groups(
    directory: Directory, manifest: Manifest, files: dict[str, int]
) -> Iterator[tuple[str, memoryview]]:
    """(file name, operations) along the chain of logs."""
    number, last = manifest.wal, manifest.next_file - 1
    while number:
        reader = WalReader(directory, manifest.salt, number)
        for ops in reader.groups():
            yield wal_name(number), ops
        last, number = number, reader.next_wal
    # A log is written only after the link to it is synced, so one past the end must be empty.
    for name, later in files.items():
        if (
            later > last
            and name == wal_name(later)
            and WalReader(directory, manifest.salt, later).has_frame_from(0)
        ):
            broken = wal_name(last) if manifest.wal else MANIFEST
            raise directory.damaged(broken, f"is damaged or out of date: it doesn't lead to {name}")
