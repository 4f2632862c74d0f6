"""Follows every tenant's notifications, from a cursor that is kept in the store.

A lease lets one process at a time do so, which only avoids repeats. Nothing is lost without it,
since the cursor is stored after its batch has been dealt with, and only over the one it came from.
"""

from contextlib import suppress

from msgspec.structs import replace

from qim_store._base.constants import BODY_MAX_BYTES, MIB
from qim_store._base.errors import (
    CorruptEntry,
    CursorExpired,
    CursorInvalid,
    CursorRebased,
    Overloaded,
    ReadinessFailed,
)
from qim_store._formats.followers import FOLLOWED_KEPT_MS, FOLLOWERS_FACT, Place, followers_in
from qim_store._formats.records import encode
from qim_store._messenger.core import Core
from qim_store._read import notifications
from qim_store._read.notifications import Among, Wanted
from qim_store._storage.notes import races
from qim_store._write.supervisor import LEASE_TTL_S
from qim_store.contracts import Lease, unbroken
from qim_store.hosting._notices import NoticeBatch, batch_of

_SEEN_EVERY_MS = FOLLOWED_KEPT_MS // 12
_SAVE_EMPTY_EVERY_MS = 5_000
_REBASE_MARGIN_MS = 60_000  # for clocks that differ, and a batch that was under way


class Follower:
    """Made by `Host.follower`. `hold` and `behind` may overlap the other calls."""

    def __init__(self, core: Core, name: str, identity: bytes) -> None:
        self._core = core
        self._name = name
        self._identity = identity
        self._registry, self._log = core.stores.registry, core.stores.log
        self._feed = notifications.feed_of(core.reader, None)
        self._lease: Lease | None = None
        self._stored = Place("", 0)
        self._cursor: str | None = None  # it may be ahead of the stored one. None: read that again.
        self._seen_ms = 0

    async def register(self) -> None:
        """Start from now, unless a follower of this name has a cursor already."""
        await self._store(None)

    async def hold(self) -> bool:
        """Take or renew the lease. Call it every second, and read only while it answers True."""
        self._lease = await self._registry.acquire(
            f"follower/{self._name}", self._identity, LEASE_TTL_S
        )
        if self._lease is None:
            self._cursor = None
        elif abs(self._core.now_ms() - self._seen_ms) >= _SEEN_EVERY_MS:
            await self._store(None)
        return self._lease is not None

    async def release(self) -> None:
        if (lease := self._lease) is not None:
            self._lease = None
            await self._save()
            await self._registry.release(lease)

    async def read(
        self, limit: int, *, among: Among | None = None, body_max_bytes: int = BODY_MAX_BYTES
    ) -> NoticeBatch:
        """The next batch. Until `advance` is called, each read starts at the same place.

        `among` picks the users to consider. Without it, the notices have no recipients.
        """
        if self._cursor is None:
            self._stored = await self._store(None)
            self._cursor = self._stored.cursor
        cursor = self._cursor
        with unbroken():
            try:
                return await self._read(cursor, Wanted(limit, MIB, among, body_max_bytes))
            except (CursorRebased, CursorInvalid):
                return await self._after_rebase(cursor)
            except CursorExpired as error:
                resumed = error.resume_cursor or await self._feed.cursor_at_end()
                lost = max(1, self._feed.events_before(resumed) - self._feed.events_before(cursor))
                why = "they were older than changes_retention"
                return NoticeBatch([], resumed, True, lost=lost, why_lost=why)

    async def advance(self, batch: NoticeBatch) -> None:
        """Move past a batch that has been dealt with."""
        self._cursor = batch.cursor
        is_due = abs(self._core.now_ms() - self._stored.saved_ms) >= _SAVE_EMPTY_EVERY_MS
        if batch.notices or batch.lost or is_due:
            await self._save()

    async def wait(self, timeout_s: float) -> None:
        """After `advance`, wait until the store has any later event, or for so long."""
        if self._cursor is not None:
            with suppress(ReadinessFailed):  # the next read deals with it
                await self._feed.wait(self._cursor, timeout_s)

    async def behind(self) -> int:
        """About how many events, of any kind, it has yet to pass."""
        end = sum(own.end for own in await self._log.outbox_bounds())
        return 0 if self._cursor is None else max(0, end - self._feed.events_before(self._cursor))

    async def _read(self, cursor: str, wanted: Wanted) -> NoticeBatch:
        """If there is damage, it narrows the read down to the event concerned, and skips that."""
        while True:
            try:
                found = await notifications.read(self._core.reader, self._feed, cursor, wanted)
                return await batch_of(self._core, found)
            except CorruptEntry:
                if wanted.limit == 1:
                    break
                wanted = wanted._replace(limit=wanted.limit // 2)
        after = await self._feed.cursor_at((await self._feed.read(cursor, 1, 0)).position_after(1))
        return NoticeBatch([], after, True, lost=1, why_lost="the store is damaged")

    async def _after_rebase(self, cursor: str) -> NoticeBatch:
        """In a partition that was cut back to before the cursor, all that is new came later."""
        since_ms = self._stored.saved_ms - _REBASE_MARGIN_MS
        stored = await self._store(None)
        if stored.cursor != cursor:  # it may have been rolled back along with the outbox
            self._stored, resumed = stored, stored.cursor
        else:
            resumed = await self._feed.cursor_after_rebase(cursor, since_ms)
        self._cursor = resumed
        await self._save()
        return NoticeBatch([], resumed, True)

    async def _save(self) -> None:
        if (cursor := self._cursor) is not None and cursor != self._stored.cursor:
            self._stored = await self._store(cursor)
            self._cursor = self._stored.cursor  # another process's, if that has moved it

    async def _store(self, cursor: str | None) -> Place:
        """Store the cursor, if the stored one is still as it was read. Returns what stands."""
        async for _ in races():
            stored, now_ms = await self._registry.fact(FOLLOWERS_FACT), self._core.now_ms()
            before = followers_in(stored)
            if (place := before.places.get(self._name)) is None:
                place = Place(cursor or await self._feed.cursor_at_end(), now_ms)
            elif cursor is not None and place.cursor == self._stored.cursor:
                place = replace(place, cursor=cursor, saved_ms=now_ms)
            elif abs(now_ms - before.seen_ms) < _SEEN_EVERY_MS:
                self._seen_ms = before.seen_ms
                return place
            after = replace(before, places=before.places | {self._name: place}, seen_ms=now_ms)
            if await self._registry.swap_fact(FOLLOWERS_FACT, stored, encode(after)):
                self._seen_ms = now_ms
                return place
        raise Overloaded("other processes keep changing the followers' cursors; try again")
