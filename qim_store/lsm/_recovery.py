"""Opening a directory: lock it, check it, and read back what its logs hold. All of it blocks.

`load` removes and replaces nothing, so a store that fails to open is left as it was found.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing

from msgspec import Struct
from msgspec.structs import replace

from qim_store import CorruptEntry, NotFound
from qim_store._native import lib
from qim_store.contracts import BackendOptions
from qim_store.lsm import _manifest
from qim_store.lsm._directory import FIRST_MANIFEST, MANIFEST, Directory, run_name, wal_name
from qim_store.lsm._disk import Lock, if_there_is_room
from qim_store.lsm._manifest import Manifest
from qim_store.lsm._version import Memtable, Run, Tree, read_indexes_ahead
from qim_store.lsm._wal import WalReader, read_mark

# The start of a run's frame, and what else its checksum covers: see native/frame.h.
_RUN_FRAME = struct.Struct("<I2xI4x")
_RUN_PLACE = struct.Struct("<QQQ")


class Found(Struct, frozen=True):
    lock: Lock
    manifest: Manifest
    trees: list[list[Run]]
    unflushed: Memtable
    logs: list[str]  # what `unflushed` came from
    torn: dict[str, int]  # logs that were not replayed to their end, and from which offset
    orphans: list[str]  # files that nothing refers to
    has_lost_writes: bool
    has_torn_logs: bool  # now, or set aside by an earlier open


def load(directory: Directory, options: BackendOptions, *, accept_loss: bool = False) -> Found:
    """With `accept_loss`, damage to the logs ends their replay instead of being raised."""
    if options.create:
        directory.make()
    elif not directory.holds_a_store():
        raise NotFound(f"there is no lsm:// store in {directory.path}")
    _manifest.read(directory)  # a newer format is refused whoever has the lock
    with ExitStack() as undo:
        lock = directory.lock(to_share=options.is_shared)
        undo.callback(lock.close)
        files = directory.numbered_files()
        if (manifest := _manifest.read(directory)) is None:
            manifest = _create(directory, options, files)
        if options.is_shared and directory.names_a_lone_holder():
            # Or those who wait for this recovery would give up. Any other open writes it last.
            directory.announce(lock, is_shared=True)
        options.shard_count(stored=manifest.shards, default=1)
        trees: list[list[Run]] = [[] for _ in Tree]
        for runs, infos in zip(trees, manifest.trees, strict=True):
            for info in infos:
                file = directory.open(run_name(info.number))
                runs.append(Run(directory, manifest.salt, info, file))
                undo.callback(file.close)
        read_indexes_ahead(run for runs in trees for run in runs)
        unflushed, has_lost_writes = Memtable(), False
        try:
            logs, torn = replay(directory, manifest, files, unflushed)
        except CorruptEntry:
            if not (accept_loss and manifest.wal):
                raise
            live = sorted(
                n for name, n in files.items() if name == wal_name(n) and n >= manifest.wal
            )
            logs, has_lost_writes = list(map(wal_name, live)), True
            torn = dict.fromkeys(logs, 0)
        has_torn_logs = bool(torn or directory.torn_logs())
        needed = {*logs, *(run.name for runs in trees for run in runs)}
        orphans = [name for name in files if name not in needed]
        # An orphan may outlast its removal, so new files are numbered above it.
        # The same goes for a missing log that the mark still names.
        highest = max(read_mark(directory, manifest.salt).wal, *files.values(), 0)
        next_file = max(manifest.next_file, highest + 1)
        directory.announce(lock, is_shared=options.is_shared)
        undo.pop_all()
    manifest = replace(manifest, next_file=next_file, opens=manifest.opens + 1)
    return Found(
        lock, manifest, trees, unflushed, logs, torn, orphans, has_lost_writes, has_torn_logs
    )


def remove_orphans(directory: Directory, found: Found) -> None:
    """Remove the unreferenced files. Do it before any write, as they may be filling the disk."""
    # A killed process may have left its rename unsynced, and a crash could then keep what this
    # open creates and removes, and lose the only manifest that fits it.
    directory.sync()
    directory.discard(*found.orphans)


def remove_logs(directory: Directory, found: Found) -> None:
    """Remove the replayed logs. Call it once a manifest without them is durable."""
    directory.discard(*(name for name in found.logs if name not in found.torn))
    if found.torn:
        directory.set_aside(list(found.torn))


def make_logs_durable(directory: Directory, logs: Sequence[str]) -> None:
    """Sync the replayed logs, when the disk is too full to flush their content into runs.

    A killed process's last frame may be in the page cache alone, and readers are about to see it.
    """
    for name in logs:
        with closing(directory.open(name)) as file, if_there_is_room():
            file.sync()


def _create(directory: Directory, options: BackendOptions, files: dict[str, int]) -> Manifest:
    # The manifest is a store's first file, so data without one is damage and not a new store.
    if files:
        raise directory.damaged(MANIFEST, f"is missing, though {min(files)} is there")
    directory.check_vacant()
    shards = options.shard_count(stored=None, default=1)
    manifest = Manifest(
        options.new_identity(), shards, next_file=1, wal=0, trees=[[] for _ in Tree]
    )
    directory.sync_ancestors()  # or a crash could lose the whole directory
    _manifest.stage(directory, manifest, FIRST_MANIFEST)
    _manifest.publish(directory, FIRST_MANIFEST)
    return manifest


def replay(
    directory: Directory, manifest: Manifest, files: dict[str, int], into: Memtable
) -> tuple[list[str], dict[str, int]]:
    """Apply all that the logs hold, as group 1. Returns their names, and where any is torn."""
    logs, torn = [], {}
    for log in log_chain(directory, manifest, files):
        logs.append(log.name)
        for ops in log.groups():
            if not into.apply(1, ops):
                raise directory.damaged(log.name, "holds an operation that can't be applied")
        if log.torn_at is not None:
            torn[log.name] = log.torn_at
    return logs, torn


def log_chain(
    directory: Directory, manifest: Manifest, files: dict[str, int]
) -> Iterator[WalReader]:
    """The live logs, oldest first. Read each to its end before asking for the next."""
    number, last = manifest.wal, manifest.next_file - 1
    mark = read_mark(directory, manifest.salt)
    while number:
        yield (log := WalReader(directory, manifest.salt, number, mark))
        last, number = number, log.next_wal
    if mark.wal > last:
        raise _out_of_date(directory, manifest, last, wal_name(mark.wal))
    for name, later in files.items():
        if later <= last:
            continue
        if name == wal_name(later):
            # A log gets its first group only after the link to it is synced.
            is_newer = WalReader(directory, manifest.salt, later).holds_a_group()
        else:
            # After a clean close, a run is written only once a newer manifest is durable.
            is_newer = not manifest.wal and _is_own_run(directory, manifest.salt, later)
        if is_newer:
            raise _out_of_date(directory, manifest, last, name)


def _out_of_date(directory: Directory, manifest: Manifest, last: int, later: str) -> CorruptEntry:
    broken = wal_name(last) if manifest.wal else MANIFEST
    return directory.damaged(broken, f"is damaged or out of date: it doesn't lead to {later}")


def _is_own_run(directory: Directory, salt: int, number: int) -> bool:
    """Whether this store wrote the file's first frame, under this number."""
    with closing(directory.open(run_name(number))) as file:
        crc, length = _RUN_FRAME.unpack(file.read_all(0, _RUN_FRAME.size).ljust(_RUN_FRAME.size))
        if _RUN_FRAME.size + length > file.size():
            return False
        covered = _RUN_PLACE.pack(salt, number, 0) + file.read_all(0, _RUN_FRAME.size + length)[4:]
    return bool(crc == lib.qim_crc32c(0, covered, len(covered)))
