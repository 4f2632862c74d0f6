"""Takes the events that history has lost out of `changes` and `notifications`.

A log can't drop a record from its middle, so they are listed as lost. Their consumers learn of it
by the rebase. Run this before anything that commits, since a commit raises its head's version.
"""

from collections.abc import Sequence

from qim_store._base.errors import CorruptEntry
from qim_store._formats.records import EVENTS, HOLD, NOTES, CommitEvent
from qim_store._storage import lost_events, walking
from qim_store._tools.audit.rules import why_orphaned
from qim_store._tools.repair.job import Job


async def drop_lost(job: Job) -> None:
    log = job.stores.log
    for stream, bounds in zip(log.outbox_streams, await log.outbox_bounds(), strict=True):
        offset = bounds.first
        while offset < bounds.end:
            batch = await log.read(stream, offset, walking.STEP)
            offset = batch.offsets[-1] + 1
            await _drop_among(job, list(filter(_is_shown_commit, EVENTS.many(batch.records))))


def _is_shown_commit(event: CommitEvent) -> bool:
    return event.version > 0 and event.kind not in (HOLD, NOTES)


async def _drop_among(job: Job, events: Sequence[CommitEvent]) -> None:
    if not events:
        return
    store, keys = job.stores.messages, list({own.conversation for own in events})
    try:
        records = await store.get([(own.conversation, own.seq) for own in events])
        heads = dict(zip(keys, await store.heads(keys), strict=True))
    except CorruptEntry:  # what can't be read is not lost; the audit reports it
        for event in events if len(events) > 1 else ():
            await _drop_among(job, [event])
        return
    orphans = [
        event
        for event, record in zip(events, records, strict=True)
        if why_orphaned(event, heads[event.conversation], record, job.now_ms())
    ]
    listed = await lost_events.lost_among(store, orphans)
    if new := {own.event_id: own for own in orphans if own.event_id not in listed}:
        await job.rebase()
        await lost_events.list_as_lost(store, list(new.values()))
        job.report.lost_events += len(new)
