"""Reads that the audit and the lookups share. Each may run while the store is in use."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from itertools import islice

from msgspec import Struct

from qim_store._base.constants import MAILBOX_MAX_ENTRIES_LIMIT, PAGE_MAX_ITEMS
from qim_store._base.errors import CursorExpired, ReadinessFailed, Unavailable
from qim_store._formats import routing, users
from qim_store._formats.records import DISPATCHES, EVENTS, MEMBERSHIP, CommitEvent
from qim_store._rules import dispatching
from qim_store._storage import walking
from qim_store._storage.membership import Rosters
from qim_store._storage.stores import Stores
from qim_store._storage.tiers import watermark_of
from qim_store._write.materializer import replay_from
from qim_store.contracts import OUTBOX, MailboxEntry, MailboxRangeQuery, MailboxStore, MessageStore

_LOG_BATCH = 1_024
_LOG_PATIENCE_S = 30.0


class Stage(Struct, frozen=True):
    """One consumer of one stream."""

    kind: str  # fanout, archiver, mailbox or sessions
    stream: int

    def __str__(self) -> str:
        if self.stream < 0:
            return routing.partition_name(self.kind, OUTBOX - self.stream)
        return f"{self.kind}/{self.stream}"


class Mailbox(Struct, frozen=True):
    """Every visible entry above a mailbox's trim boundary."""

    boundary: int
    entries: list[MailboxEntry]


async def backlog(stores: Stores, stage: Stage) -> AsyncGenerator[list[CommitEvent], None]:
    """The events that the stage has yet to process. Some that it processes meanwhile are missed.

    Raises ReadinessFailed if the stage's position is outside its log.
    """
    log, stream = stores.log, stage.stream
    offset = await _position(stores, stage)
    bounds = await log.bounds_reaching(stream, offset)
    if offset > bounds.end:
        bounds.check(stream, offset)
    while offset < bounds.end:
        try:
            async with asyncio.timeout(_LOG_PATIENCE_S):
                batch = await log.read(stream, offset, _LOG_BATCH)
        except TimeoutError:
            raise Unavailable(f"the log of {stage} does not answer; try again") from None
        except ReadinessFailed:  # no fault if the stage has moved on, and the log was trimmed
            await log.barrier()  # an inline write moves the log's start before it is durable
            if (moved := await _position(stores, stage)) <= offset:
                raise
            offset = moved
            continue
        offset = batch.offsets[-1] + 1
        if stream < 0:
            yield EVENTS.many(batch.records)
        else:
            yield EVENTS.many(dispatch.payload for dispatch in DISPATCHES.many(batch.records))


async def _position(stores: Stores, stage: Stage) -> int:
    if stage.kind == "mailbox":
        return replay_from(await stores.mailboxes.lane_watermarks(stage.stream))
    if stage.kind == "sessions":
        return await stores.sessions.checkpoint(stage.stream)
    if stage.kind == "fanout":
        return (await stores.log.bounds(stage.stream)).checkpoint
    point = await watermark_of(stores.message_facts(), OUTBOX - stage.stream)
    if point and point.offset:
        token = await stores.log.stretch_token(stage.stream, point.offset - 1)
        if token == point.token:
            return point.offset
    return (
        await stores.log.bounds(stage.stream)
    ).first  # where an archiver with no position starts


async def whole_mailbox(mailboxes: MailboxStore, tenant: int, user: int) -> Mailbox:
    entries: list[MailboxEntry] = []
    after: int | None = 0
    is_trimmed = False
    while True:
        query = MailboxRangeQuery(tenant, user, after, PAGE_MAX_ITEMS)
        try:
            page = await mailboxes.range_scan(query)
        except CursorExpired:
            entries, after, is_trimmed = [], None, True
            continue
        entries += page.entries
        if not page.has_more:
            break
        if len(entries) > 2 * MAILBOX_MAX_ENTRIES_LIMIT:
            raise Unavailable(f"user {user}'s mailbox grows faster than it can be read; try again")
        after = page.covered_through_seq
    if not is_trimmed:
        return Mailbox(0, entries)
    # Read the boundary last, so that it covers whatever was trimmed while the pages were read.
    boundary = await walking.trim_boundary(mailboxes, tenant, user)
    return Mailbox(boundary, [entry for entry in entries if entry.mailbox_seq > boundary])


async def position_in(mailboxes: MailboxStore, shard: int, event_id: bytes) -> int | None:
    """The event's `mailbox_seq` in a shard. None if it never came there, or that is forgotten."""
    (dispatch_id,) = routing.dispatch_ids([event_id], [shard])
    lanes = await mailboxes.event_progress(shard, dispatch_id, event_id)
    return lanes[0].mailbox_seq if lanes else None


async def audience_of(rosters: Rosters, event: CommitEvent) -> bytes:
    """Who should get a committed event, as packed users."""
    key = event.conversation
    if event.kind is MEMBERSHIP and event.changed is None:  # too many for an entry to list
        previous = event.previous_membership_version
        before = await rosters.at(key, previous) if previous else b""
        after = await rosters.at(key, event.seq)
        return users.difference(after, before) if event.joined else users.difference(before, after)
    return dispatching.audience(event, await rosters.for_event(event))


async def unstored_changes(store: MessageStore, events: Sequence[CommitEvent]) -> set[bytes]:
    """The ids of the changes of members that history lacks for any of their users.

    The head can't show that, once another change has taken a lost one's sequence.
    """
    changes = (own for own in events if own.kind is MEMBERSHIP)
    named = ((own, user) for own in changes for user in users.unpack(own.changed or b""))
    unstored = set[bytes]()
    while step := list(islice(named, walking.STEP)):
        pairs = [(own.conversation, user) for own, user in step]
        histories = await store.transitions(pairs, latest=True)
        unstored.update(
            own.event_id
            for (own, _), history in zip(step, histories, strict=True)
            if not any((one.seq, one.joined) == (own.seq, own.joined) for one in history)
        )
    return unstored
