"""Reads messages for one user: a page of history, or some by their sequences."""

import asyncio
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple, cast

from qim_store._base.constants import CONVERSATION_SEQ_LIMIT
from qim_store._base.errors import PayloadTooLarge
from qim_store._base.results import HistoryPage, Message
from qim_store._formats import ids
from qim_store._formats.records import MESSAGES, MessageRecord
from qim_store._formats.rows import Rows, rows_of, unpacked
from qim_store._read.naming import NUMBERS, Naming
from qim_store._read.reader import Reader
from qim_store._rules import views, visibility
from qim_store._rules.building import plain_messages
from qim_store._rules.visibility import Span
from qim_store._storage.membership import access_of

_EXPIRED_SKIPS_MAX = 100_000
_SKIP_STEP = 1_024
_EVERY_SEQ = 0, CONVERSATION_SEQ_LIMIT


class Walk:
    """Reads the unexpired messages in some spans. It gives up after too many expired ones."""

    def __init__(
        self,
        reader: Reader,
        conversation: bytes,
        spans: Sequence[Span],
        *,
        newest_first: bool = True,
    ) -> None:
        self._store = reader.stores.messages
        self._conversation = conversation
        self._spans = list(spans if newest_first else reversed(spans))  # the next one is last
        self._time = reader.time
        self._newest_first = newest_first
        self._skips_left = _EXPIRED_SKIPS_MAX
        self._found: list[MessageRecord] = []
        self.position = 0  # the last sequence looked at

    @property
    def gave_up(self) -> bool:
        return self._skips_left < 0 and bool(self._spans)

    async def take(self, count: int) -> list[MessageRecord]:
        """Return the next `count` messages. Fewer means the end, unless `gave_up` is true."""
        step = count - len(self._found)
        while len(self._found) < count and self._spans and self._skips_left >= 0:
            after, before = self._spans.pop()
            rows = await self._store.scan(
                self._conversation, after, before, step, newest_first=self._newest_first
            )
            if rows:
                self.position = rows[-1].seq
            if len(rows) == step:
                rest = (after, self.position) if self._newest_first else (self.position, before)
                self._spans += visibility.clip([rest], after, before)
            live = list(filter(None, await self._time.unexpired(rows)))
            self._found += live
            if len(live) < len(rows):
                self._skips_left -= len(rows) - len(live)
                step = max(step, min(2 * step, _SKIP_STEP))
                await asyncio.sleep(0)  # let other tasks run, if many messages have expired
        taken, self._found = self._found[:count], self._found[count:]
        return taken


async def history(
    reader: Reader,
    naming: Naming,
    user: int,
    key: bytes,
    *,
    before: int | None,
    after: int | None,
    limit: int,
) -> HistoryPage:
    """One fetch makes the page, unless it meets expired messages, a gap or the limit on size."""
    is_group, newest_first = ids.is_group(key), after is None
    if not is_group and user not in ids.participants(key):
        raise visibility.not_a_member(user, key)
    low, high = after or 0, CONVERSATION_SEQ_LIMIT if before is None else before
    store, count = reader.stores.messages, limit + 1  # one more tells whether the page is the last
    found = await store.history_rows(key, user, low, high, count, newest_first)
    span = low, high
    if is_group:
        access = visibility.access(user, key, found.head, found.transitions)
        if len(spans := visibility.clip(access.visible, low, high)) != 1:
            return await _walked_history(reader, naming, user, key, before, after, limit)
        (span,) = spans
    messages, others, size = plain_messages(
        naming.conversation_id, naming.user_id, reader.live_after_ms, user, found.rows, *span
    )
    if others or not reader.has_room_for(size):
        # The rows may have begun where the user was not a member.
        if span[1] < min(high, CONVERSATION_SEQ_LIMIT) if newest_first else span[0] > low:
            before, after = (span[1], None) if newest_first else (before, span[0])
            return await history(reader, naming, user, key, before=before, after=after, limit=limit)
        page = _Unfinished(reader, naming, user, found.rows, messages, others, size)
        return await page.as_history(span, limit, newest_first) or (
            await _walked_history(reader, naming, user, key, before, after, limit)
        )
    next_seq = None
    if len(messages) > limit:
        del messages[limit:]
        next_seq = messages[-1].conversation_seq
    if newest_first:
        messages.reverse()
    return HistoryPage(messages, next_seq)


async def by_seq(
    reader: Reader, naming: Naming, user: int, key: bytes, seqs: Sequence[int]
) -> list[Message | None]:
    access = await access_of(reader.stores.messages, user, key)
    wanted = [seq for seq in set(seqs) if seq <= access.newest_seq() and access.sees(seq)]
    rows = await reader.stores.messages.get_rows([(key, seq) for seq in wanted])
    messages = await messages_of(reader, user, rows, naming)
    if len(messages) < len(wanted):
        limit = f"{reader.page_max_body_bytes:,} bytes"
        raise PayloadTooLarge(f"these messages come to more than {limit}; ask for fewer at a time")
    return list(map(dict(zip(wanted, messages, strict=True)).get, seqs))


async def messages_of(
    reader: Reader, user: int, rows: Rows, naming: Naming = NUMBERS
) -> list[Message | None]:
    """Each row's message, for as many as fit in a page. None if it is absent or has expired.

    The caller has checked that the user may see them.
    """
    messages, others, size = plain_messages(
        naming.conversation_id, naming.user_id, reader.live_after_ms, user, rows, *_EVERY_SEQ
    )
    if not others and reader.has_room_for(size):
        return messages
    page = _Unfinished(reader, naming, user, rows, messages, others, size)
    records = await reader.time.unexpired(page.stored())
    if not page.has_room_for(records):
        page = page._replace(others=list(range(len(messages))), size_bytes=0)
        records = await reader.time.unexpired(page.stored())
    return await page.finished(records)


async def with_bodies(
    reader: Reader, records: Sequence[MessageRecord | None], taken_bytes: int = 0
) -> list[MessageRecord | None]:
    """Fetch the large bodies that a scan left out, for as many records as fit in a page.

    The first record of a page always fits. One that has expired meanwhile becomes None.
    """
    whole, size = list(records), taken_bytes + views.page_bytes(records)
    if size > reader.page_max_body_bytes:
        sizes = list(accumulate((views.page_bytes([own]) for own in records), initial=taken_bytes))
        count = max(1, bisect_right(sizes, reader.page_max_body_bytes) - 1)
        whole, size = whole[:count], sizes[min(count + 1, len(records))]
    reader.check_page_size(size)
    if partial := {at: own for at, own in enumerate(whole) if own is not None and own.body is None}:
        refs = [(record.conversation, record.seq) for record in partial.values()]
        fetched = await reader.stores.messages.get(refs, bodies=True)
        for (index, record), full in zip(partial.items(), fetched, strict=True):
            if full is None and not record.expires_ms:
                raise views.missing_message(record.conversation, record.seq)
            whole[index] = full
    return whole


class _Unfinished(NamedTuple):
    """A page whose plain messages are built. `others` has the indexes of the rest."""

    reader: Reader
    naming: Naming
    user: int
    rows: Rows
    messages: list[Message | None]
    others: list[int]
    size_bytes: int

    def stored(self) -> list[MessageRecord | None]:
        rows = unpacked(self.rows)
        return MESSAGES.optional([rows[at] for at in self.others])

    def has_room_for(self, records: Sequence[MessageRecord | None]) -> bool:
        return self.size_bytes + views.page_bytes(records) <= self.reader.page_max_body_bytes

    async def finished(self, records: Sequence[MessageRecord | None]) -> list[Message | None]:
        """Put in the messages of the first `others`, and end the page before one that won't fit."""
        whole = await with_bodies(self.reader, records, self.size_bytes)
        user, name_of = self.user, ids.conversation_id
        shown = [views.message(r, user, name_of(r.conversation)) if r else None for r in whole]
        for at, message in zip(self.others, await self.naming.outward(shown), strict=False):
            self.messages[at] = message
        is_cut = len(whole) < len(records)
        return self.messages[: self.others[len(whole)]] if is_cut else self.messages

    async def as_history(self, span: Span, limit: int, newest_first: bool) -> HistoryPage | None:
        """None if the page needs more rows, or has no room for all of these."""
        stored = cast(list[MessageRecord], self.stored())
        visible = list(takewhile(lambda record: span[0] < record.seq < span[1], stored))
        count = self.others[len(visible)] if len(visible) < len(stored) else len(self.messages)
        live = await self.reader.time.unexpired(visible)
        records = live[: bisect_left(self.others, limit)]
        if (count > limit and None in live) or not self.has_room_for(records):
            return None
        next_seq = None
        if count > limit:
            last = self.messages[limit - 1]
            next_seq = visible[len(records) - 1].seq if last is None else last.conversation_seq
        shown = list(filter(None, (await self.finished(records))[: min(count, limit)]))
        return HistoryPage(shown[::-1] if newest_first else shown, next_seq)


async def _walked_history(
    reader: Reader,
    naming: Naming,
    user: int,
    key: bytes,
    before: int | None,
    after: int | None,
    limit: int,
) -> HistoryPage:
    access = await access_of(reader.stores.messages, user, key)
    end = min(CONVERSATION_SEQ_LIMIT if before is None else before, access.newest_seq() + 1)
    spans = visibility.clip(access.visible, after or 0, end)
    walk = Walk(reader, key, spans, newest_first=after is None)
    found = await walk.take(limit + 1)
    page = await messages_of(reader, user, rows_of(found[:limit]), naming)
    next_seq = None
    if len(page) < len(found):
        next_seq = found[len(page) - 1].seq
    elif walk.gave_up:
        next_seq = walk.position
    messages = list(filter(None, page))
    return HistoryPage(messages[::-1] if after is None else messages, next_seq)
