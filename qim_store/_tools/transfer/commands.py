"""Opens the store and the output file for `qim export` and `qim import`."""

import gzip
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, closing, contextmanager
from pathlib import Path
from typing import IO

from qim_store._base.constants import CLOCK_JUMP_MS
from qim_store._messenger.backends import keeping_everything
from qim_store._messenger.opening import open_for_reading, open_for_tool
from qim_store._messenger.options import OptionKeeper, Settings
from qim_store._tools.reporting import CommandError, warn
from qim_store._tools.transfer.exporter import Scope, export
from qim_store._tools.transfer.importer import import_staged
from qim_store._tools.transfer.report import Report
from qim_store._tools.transfer.staging_db import Staged
from qim_store.lsm._os_disk import OsDisk

Progress = Callable[[int, int], None]


async def export_store(
    settings: Settings, scope: Scope, write: Callable[[bytes], object], progress: Progress
) -> dict[str, int]:
    async with AsyncExitStack() as cleanup:
        stores = await open_for_reading(settings, cleanup)
        _warn_of_clock(settings)
        time = settings.time
        return await export(stores, scope, time.wall_ms, write, progress, time.has_expired)


async def import_into(
    settings: Settings, records: Staged, keep_unread: bool, progress: Progress
) -> Report:
    # An import adds nothing to mailboxes, so it has no reason to trim them.
    untrimmed = keeping_everything(settings, create=True)
    now_ms = untrimmed.backend.now_ms
    async with AsyncExitStack() as cleanup:
        stores = await open_for_tool(untrimmed, cleanup)
        # A new store gets the default options, and any other keeps its own.
        keeper = OptionKeeper(settings, stores.registry)
        await keeper.start((stores.registry, stores.log, stores.mailboxes), relevant=())
        _warn_of_clock(settings)
        return await import_staged(
            stores, records, now_ms, keep_unread=keep_unread, progress=progress
        )


def _warn_of_clock(settings: Settings) -> None:
    if settings.time.jumps and settings.time.jump_ms > CLOCK_JUMP_MS:
        warn(
            "the clock has jumped ahead since this store last read it. Messages that have expired "
            "by its time are left out, so if it is wrong, put it right and run this again"
        )


@contextmanager
def output(file: str) -> Iterator[Callable[[bytes], object]]:
    """A file gets its name only once it is complete, and only its owner may read it."""
    if file == "-":
        yield sys.stdout.buffer.write
        sys.stdout.buffer.flush()
        return
    path = Path(file).resolve()
    _check_free(file, path)
    handle, partial = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
    try:
        raw: IO[bytes]
        with os.fdopen(handle, "wb") as raw:
            if file.endswith(".gz"):
                with gzip.GzipFile("", "wb", 6, raw) as packed:
                    yield packed.write
            else:
                yield raw.write
        # The engine's syncs reach the medium on macOS too, where fsync stops at the drive's cache.
        disk = OsDisk()
        with closing(disk.open(partial, writable=True)) as written:
            written.sync()
        _check_free(file, path)  # again, since an export can take hours
        Path(partial).replace(path)
        disk.sync_dir(str(path.parent))
    finally:
        Path(partial).unlink(missing_ok=True)


def _check_free(file: str, path: Path) -> None:
    if path.is_file():
        raise CommandError(f"{file} exists already; remove it, or give - and redirect stdout")
    if path.exists():
        raise CommandError(f"{file} is not a regular file; name one, or - for stdout")
