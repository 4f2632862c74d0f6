"""Whether this handle reaches the stores that its jobs need, beside the one that has its leases.

The mailboxes and the users' lists are always in that one, so its leases run out if it loses them.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator
from functools import partial
from time import monotonic

from msgspec import Struct

from qim_store._base.errors import QimError, ReadinessFailed, Unavailable
from qim_store._formats import ids
from qim_store._storage.stores import Stores
from qim_store._storage.tiers import WATERMARK
from qim_store._write.jobs import ARCHIVER, FANOUT, HOUSEKEEPING, KINDS

CUT_OFF_AFTER_S = 5.0  # as long as a lease
_ANY_CONVERSATION = ids.conversation_key(0, ids.group(0))


class _Probe(Struct):
    """Each store has its own, so that one that hangs doesn't make the others seem silent."""

    _ask: Callable[[], Awaitable[object]]
    needed_by: Collection[str]
    _check: asyncio.Task[None] | None = None
    _unanswered_since_s: float | None = None

    def is_silent(self) -> bool:
        since_s = self._unanswered_since_s
        if self._check is None or self._check.done():
            self._unanswered_since_s = since_s or monotonic()
            self._check = asyncio.create_task(self._run(), name="qim reach")
        return since_s is not None and monotonic() - since_s > CUT_OFF_AFTER_S

    async def stop(self) -> None:
        if self._check is not None:
            self._check.cancel()
            await asyncio.wait([self._check])
        self._check = self._unanswered_since_s = None

    async def _run(self) -> None:
        try:
            await self._ask()
        except QimError as error:  # any other error is an answer, and the jobs report it
            if isinstance(error, Unavailable) and not isinstance(error, ReadinessFailed):
                return
        self._unanswered_since_s = None


class Reach:
    def __init__(self, stores: Stores) -> None:
        self._probes = [] if stores.registry.backend.exclusive else list(_probes_of(stores))

    def kinds_cut_off(self, kinds: Collection[str]) -> set[str]:
        """Those of these kinds of job that need a store which has been silent for a while.

        It never waits. Call it regularly, since it also begins the next checks.
        """
        cut_off: set[str] = set()
        for probe in self._probes:
            if (needing := set(kinds).intersection(probe.needed_by)) and probe.is_silent():
                cut_off |= needing
        return cut_off

    async def stop(self) -> None:
        for probe in self._probes:
            await probe.stop()


def _probes_of(stores: Stores) -> Iterator[_Probe]:
    main = stores.registry.backend
    if stores.log.backend is not main:
        yield _Probe(partial(stores.log.bounds, 0), KINDS)
    tiers = stores.archiving
    if (hot := stores.messages if tiers is None else tiers.hot).backend is not main:
        yield _Probe(partial(hot.heads, [_ANY_CONVERSATION]), (FANOUT, ARCHIVER, HOUSEKEEPING))
    if tiers is not None and tiers.archive.backend is not main:
        yield _Probe(partial(tiers.archive_facts.fact, WATERMARK), (ARCHIVER, HOUSEKEEPING))
    if stores.encryption is not None and (keys := stores.encryption.keys.store).backend is not main:
        yield _Probe(partial(keys.heads, [_ANY_CONVERSATION]), (HOUSEKEEPING,))
