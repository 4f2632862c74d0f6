"""Takes the events that history has lost out of `changes` and `notifications`.

A log can't drop a record from its middle, so they are listed as lost. Their consumers learn of it
by the rebase. Run this before anything that commits, since a commit raises its head's version.
"""

from collections.abc import Sequence

from qim_store._base.errors import CorruptEntry
from qim_store._formats.records import (
    EVENTS,
    HOLD,
    MEMBERSHIP,
    NOTES,
    CommitEvent,
    MessageRecord,
    encode,
)
from qim_store._messenger.named_ids.names import Names
from qim_store._rules import notifying, streaming
from qim_store._storage import lost_events, walking
from qim_store._tools.audit.reading import unstored_changes
from qim_store._tools.audit.rules import why_orphaned
from qim_store._tools.repair.job import Job

# A store that was used after a loss gave the lost events' versions to new ones. Of two events that
# share a version, one that history can't prove may be the lost one.
_DOUBTFUL = """
SELECT event FROM commits AS own WHERE NOT is_proven AND EXISTS (
    SELECT 1 FROM commits WHERE key = own.key AND version = own.version AND id != own.id
)
"""


async def drop_lost(job: Job) -> None:
    log, names = job.stores.log, await Names.open(job.stores.messages)
    for stream, bounds in zip(log.outbox_streams, await log.outbox_bounds(), strict=True):
        offset = bounds.first
        while offset < bounds.end:
            batch = await log.read(stream, offset, walking.STEP)
            offset = batch.offsets[-1] + 1
            events = [own for own in EVENTS.many(batch.records) if own.kind is not NOTES]
            listed = await lost_events.lost_among(job.stores.messages, events)
            events = [own for own in events if own.event_id not in listed]
            lost = await _orphans(job, [own for own in events if own.version])
            others = [own for own in events if not own.version]
            unnamed = await names.unnamed((own.conversation, own.actor) for own in others)
            lost += (own for own in others if (own.conversation, own.actor) in unnamed)
            await _drop(job, lost)
    for rows in job.spill.steps(walking.STEP, _DOUBTFUL):
        await _drop(job, EVENTS.many(event for (event,) in rows))


async def _orphans(job: Job, events: Sequence[CommitEvent]) -> list[CommitEvent]:
    """It adds the others to the table `commits`."""
    if not events:
        return []
    store, keys = job.stores.messages, list({own.conversation for own in events})
    try:
        records = await store.get([(own.conversation, own.seq) for own in events])
        heads = dict(zip(keys, await store.heads(keys), strict=True))
        unstored = await unstored_changes(store, events)
    except CorruptEntry:  # what can't be read is not lost; the audit reports it
        singly = events if len(events) > 1 else ()
        return [lost for event in singly for lost in await _orphans(job, [event])]
    orphans, rows = [], []
    for event, record in zip(events, records, strict=True):
        key, name = event.conversation, event.event_id
        if name in unstored or why_orphaned(event, heads[key], record, job.now_ms()):
            orphans.append(event)
        else:
            rows.append((key, event.version, name, _is_proven(event, record), encode(event)))
    job.spill.add("commits", rows)
    return orphans


def _is_proven(event: CommitEvent, record: MessageRecord | None) -> bool:
    """Of an event that is no orphan: whether history shows that it, or its like, took place."""
    if record is None:
        return event.kind is MEMBERSHIP
    ends_its_stream = notifying.finishes_a_message(event) and streaming.has_ended(record)
    return record.message_id == event.event_id or ends_its_stream


async def _drop(job: Job, events: Sequence[CommitEvent]) -> None:
    if shown := {own.event_id: own for own in events if own.kind is not HOLD}:
        await job.rebase()
        await lost_events.list_as_lost(job.stores.messages, list(shown.values()))
        job.report.lost_events += len(shown)
