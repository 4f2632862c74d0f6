"""Background work: flushing frozen memtables, and merging runs.

Each job is a task that runs short steps on a thread, so a long merge neither holds up a short
one nor delays closing. A job that fails removes its output and is tried again later.
"""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from qim_store import CorruptEntry, StoreClosed
from qim_store._native import lib
from qim_store.contracts.toolkit import KIB, MIB
from qim_store.lsm import _policy
from qim_store.lsm._catalog import Catalog, Change, ManifestInDoubt
from qim_store.lsm._disk import Workers, answer, lacks_room
from qim_store.lsm._merge import Merge
from qim_store.lsm._version import Memtable, Run, Tree

logger = logging.getLogger("qim_store")

_MAX_MERGES = 4
# The directory, its lock, two logs, the manifest, and merges' output.
_OTHER_FILES = 5 + _MAX_MERGES
_CROWDED = 0.75
_CLOSED = "the store was closed during this call"
_COUNTED = "flushes_total", "compactions_total", "compacted_bytes_total", "job_errors_total"


class Maintenance:
    def __init__(self, catalog: Catalog, flusher: Workers, merger: Workers) -> None:
        self.error: Exception | None = None  # why jobs are stopped until `retry`
        self.paused = False  # the engine is flushing by itself, so no job starts
        self.on_fatal: Callable[[Exception], None] = lambda _: None
        self._catalog = catalog
        self._flusher = flusher
        self._merger = merger
        self._max_runs = catalog.settings.max_open_files - _OTHER_FILES
        self._crowded_runs = _CROWDED * self._max_runs - len(Tree)
        self._flushing: asyncio.Task[None] | None = None
        self._merging: set[asyncio.Task[None]] = set()
        self._busy: set[Run] = set()
        self._awaited: Sequence[Tree] = ()  # no merge starts there, so that their runs come free
        self._stopped = False
        self._closing: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._done = Counter(dict.fromkeys(_COUNTED, 0))

    def figures(self) -> dict[str, int]:
        return {**self._done, "compactions_running": len(self._merging)}

    @property
    def crowded(self) -> bool:
        return len(self._catalog.version.runs) > self._crowded_runs

    def retry(self) -> None:
        self.error = None
        self.poke()

    def poke(self, *, quiet: bool = False) -> None:
        """Start whatever is due. A quiet store can afford to merge for smaller gains."""
        if self._stopped or self.paused or self.error is not None:
            return
        version = self._catalog.version
        oldest = version.memtables[-1]
        has_room = len(version.runs) + len(Tree) <= self._max_runs
        if self._flushing is None and oldest.next_wal and has_room:
            self._flushing = self._start(self.flush(oldest, oldest.next_wal), quiet)
        if self._sweep_is_due() and len(self._merging) < _MAX_MERGES:
            postings, payloads = version.trees[Tree.POSTINGS], version.trees[Tree.PAYLOADS]
            self._busy.update(postings, payloads)
            self._merging.add(self._start(self._sweep(postings, payloads), quiet))
        for tree in sorted(Tree, key=lambda tree: -len(version.trees[tree])):
            has_turn = tree not in self._awaited and len(self._merging) < _MAX_MERGES
            if has_turn and (runs := self._pick(tree, quiet)):
                self._busy.update(runs)
                self._merging.add(self._start(self._compact(tree, runs), quiet))

    async def idle(self) -> None:
        """Until no job is running."""
        while jobs := self._merging | ({self._flushing} if self._flushing else set()):
            await asyncio.wait(jobs)
            await asyncio.sleep(0)  # a finished job's callback may start the next

    async def flushed(self) -> None:
        """Until the flush that is under way, if any, has ended."""
        if self._flushing is not None:
            await asyncio.wait([self._flushing])

    async def rewrite(self, tree: Tree, generation: int) -> None:
        """Merge the runs from this generation on into one.

        Only one call of this method, `rewrite_expired` or `sweep` may be under way at a time.
        """

        def wanted() -> list[Run]:
            runs = self._catalog.version.trees[tree]
            return [run for run in runs if run.info.generation >= generation]

        newest = max((run.info.generation for run in wanted()), default=0)
        while runs := await self._when_free([tree], lambda: wanted()[-_policy.MAX_INPUTS :]):
            await self._run_now(self._compact(tree, runs), runs)
            if len(runs) < _policy.MAX_INPUTS or runs[0].info.generation >= newest:
                return

    async def rewrite_expired(self, tree: Tree) -> None:
        """Rewrite each run that holds a row which has expired by now."""
        began_ms = self._catalog.trusted_ms()

        def wanted() -> list[Run]:
            through_ms = min(began_ms, self._catalog.trusted_ms())
            runs = self._catalog.version.trees[tree]
            return [run for run in runs if 0 < run.info.first_stamp <= through_ms][-1:]

        while runs := await self._when_free([tree], wanted):
            await self._run_now(self._compact(tree, runs), runs)

    async def sweep(self) -> None:
        """Rewrite all postings, and all payloads without those that no posting needs."""

        def wanted() -> Sequence[Run]:
            trees = self._catalog.version.trees
            return trees[Tree.POSTINGS] + trees[Tree.PAYLOADS]

        if len(self._catalog.version.trees[Tree.POSTINGS]) > _policy.MAX_INPUTS:
            await self.rewrite(Tree.POSTINGS, 0)
        if runs := await self._when_free([Tree.POSTINGS, Tree.PAYLOADS], wanted):
            trees = self._catalog.version.trees
            await self._run_now(self._sweep(trees[Tree.POSTINGS], trees[Tree.PAYLOADS]), runs)

    async def _when_free(
        self, trees: Sequence[Tree], wanted: Callable[[], Sequence[Run]]
    ) -> Sequence[Run]:
        self._awaited = trees
        try:
            while not self._stopped:
                runs = wanted()
                if not runs or (self._busy.isdisjoint(runs) and len(self._merging) < _MAX_MERGES):
                    return runs
                if not self._merging:
                    raise CorruptEntry("a run is damaged, and can't be merged; restore a backup")
                await asyncio.wait(self._merging, return_when=asyncio.FIRST_COMPLETED)
            raise StoreClosed(_CLOSED)
        finally:
            self._awaited = ()

    async def _run_now(self, job: Coroutine[Any, Any, None], runs: Sequence[Run]) -> None:
        self._busy.update(runs)
        self._merging.add(task := self._start(job, quiet=False))
        await asyncio.shield(task)

    async def stop(self) -> None:
        """A flush under way finishes, and merges are abandoned."""
        self._stopped = True
        answer(self._closing, None, None)
        await self.idle()

    async def flush(self, memtable: Memtable, next_wal: int) -> None:
        """Move the oldest memtable into runs. `next_wal` is where recovery starts after that."""
        merges = {
            tree: self._catalog.new_merge(tree, memtable)
            for tree in Tree
            if lib.qim_memtable_keys(memtable.handle, tree)
        }

        async def job() -> None:
            waiting = deque(merges.values())
            writing = [self._flusher.run(partial(_write_runs, waiting.popleft))]
            await asyncio.wait([*writing, self._closing], return_when=asyncio.FIRST_COMPLETED)
            if self._closing.done() and waiting:  # the thread for merges is free to help
                writing.append(self._merger.run(partial(_write_runs, waiting.pop)))
            # Both must end before a failure is raised, since that removes their files.
            for error in filter(None, await asyncio.gather(*writing, return_exceptions=True)):
                raise error
            change: Change = {tree: ((), merge.run) for tree, merge in merges.items()}
            trimmed = sum(merge.trimmed_entries for merge in merges.values())
            await self._catalog.install(
                change, flushed=memtable, wal=next_wal, trimmed_entries=trimmed
            )

        await self._or_abandon(job(), list(merges.values()))
        self._done["flushes_total"] += 1

    def _pick(self, tree: Tree, quiet: bool) -> Sequence[Run]:
        runs = self._catalog.version.trees[tree]
        infos = [None if run in self._busy else run.info for run in runs]
        is_payloads = tree is Tree.PAYLOADS
        choice = _policy.full_tier(infos, _policy.PAYLOAD_FAN_IN if is_payloads else _policy.FAN_IN)
        if choice is None and self.crowded:
            choice = _policy.cheapest(infos)
        if choice is None and not is_payloads:
            choice = _policy.everything(infos) if quiet else _policy.mostly_hidden(infos)
        if choice is None and runs:
            share = _policy.GARBAGE_WHEN_QUIET if quiet else _policy.GARBAGE_WHEN_BUSY
            choice = _policy.mostly_dead(infos, self._catalog.thresholds(tree), share)
        return () if choice is None else runs[choice]

    async def _compact(
        self, tree: Tree, runs: Sequence[Run], in_use: bytearray | None = None
    ) -> None:
        merge = self._catalog.new_merge(tree, runs, in_use)

        async def job() -> None:
            while not await self._merger.run(merge.step):
                if self._stopped:
                    raise StoreClosed(_CLOSED)
            change = {tree: (runs, merge.run)}
            await self._catalog.install(change, trimmed_entries=merge.trimmed_entries)
            read = sum(run.info.size for run in runs)
            self._done.update(compactions_total=1, compacted_bytes_total=read)

        try:
            await self._or_abandon(job(), [merge])
        except CorruptEntry:
            runs = ()  # they stay busy: merging them again would only fail again
            raise
        finally:
            self._busy.difference_update(runs)

    def _sweep_is_due(self) -> bool:
        trees, trimmed = self._catalog.version.trees, self._catalog.manifest.trimmed_entries
        kept = sum(run.info.entries for run in trees[Tree.POSTINGS])
        return (
            trimmed > _policy.GARBAGE_WHEN_QUIET * (kept + trimmed)
            and 0 < len(trees[Tree.POSTINGS]) <= lib.QIM_MAX_RUNS
            and not self.crowded
            and Tree.POSTINGS not in self._awaited
            and self._busy.isdisjoint(trees[Tree.POSTINGS] + trees[Tree.PAYLOADS])
        )

    async def _sweep(self, postings: Sequence[Run], payloads: Sequence[Run]) -> None:
        """Drop the payloads that trims and caps have left unused.

        A payload is flushed with its postings, so these postings are all that can need these
        payloads.
        """
        rows = sum(run.info.rows for run in payloads)
        in_use = bytearray(min(max(2 * rows, 64 * KIB), 32 * MIB))
        left = list(payloads)
        try:
            await self._compact(Tree.POSTINGS, postings, in_use)
            swept = self._catalog.manifest.trimmed_entries
            while left:
                await self._compact(Tree.PAYLOADS, [left.pop()], in_use)
            await self._catalog.install({}, trimmed_entries=-swept)
        finally:
            self._busy.difference_update(left)

    async def _or_abandon(self, job: Coroutine[Any, Any, None], merges: Sequence[Merge]) -> None:
        try:
            await job
        except ManifestInDoubt:
            for merge in merges:
                if merge.run is not None:
                    with suppress(OSError):
                        await self._flusher.run(merge.run.file.close)
            raise
        except Exception:
            for merge in merges:
                with suppress(OSError):
                    await self._flusher.run(merge.abandon)
            raise

    def _start(self, job: Coroutine[Any, Any, None], quiet: bool) -> asyncio.Task[None]:
        def finished(task: asyncio.Task[None]) -> None:
            self._merging.discard(task)
            if task is self._flushing:
                self._flushing = None
            if task.cancelled():  # the loop is shutting down around a store left open
                self._stopped = True
            elif isinstance(error := task.exception(), ManifestInDoubt) and not lacks_room(error):
                self._stopped = True
                self.on_fatal(error)
            elif isinstance(error, Exception) and not isinstance(error, StoreClosed):
                logger.error(
                    "background work in %s failed: %s", self._catalog.directory.path, error
                )
                self.error = error
                self._done["job_errors_total"] += 1
                self._done["corrupt_entry"] += isinstance(error, CorruptEntry)
                self._catalog.on_change()
            self.poke(quiet=quiet)

        task = asyncio.create_task(job)
        task.add_done_callback(finished)
        return task


def _write_runs(take: Callable[[], Merge]) -> None:
    """Finish merges until `take` finds its queue empty."""
    while True:
        try:
            merge = take()
        except IndexError:
            return
        while not merge.step():
            pass
