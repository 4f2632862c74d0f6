"""The audit's four passes. Their order is what lets the store stay in use meanwhile.

1. Heads. An event that a head counts is *due*: it is unpublished, or has reached the outbox.
2. Backlogs, from the outbox down. A due event that is in none must have reached its mailboxes.
3. Mailboxes, which are copied into the spill.
4. Messages. A message is stored before its entries, so each entry's message can be found.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, aclosing

from qim_store._base.errors import CorruptEntry, ReadinessFailed
from qim_store._formats import migration_history, users
from qim_store._formats.records import NOTES, Head
from qim_store._messenger.named_ids.names import Names, Subject
from qim_store._messenger.opening import open_for_reading
from qim_store._messenger.options import Settings
from qim_store._runtime.tasks import for_each
from qim_store._storage.membership import Rosters
from qim_store._storage.old_cursors import MigrationHistory
from qim_store._storage.stores import Stores
from qim_store._storage.walking import pages
from qim_store._tools.audit import reading, rules
from qim_store._tools.audit.comparison import Audit, Comparison, MailboxListener
from qim_store._tools.audit.files import FileCheck
from qim_store._tools.audit.members import MemberCheck
from qim_store._tools.audit.notes import NoteCheck
from qim_store._tools.audit.reading import Mailbox, Stage
from qim_store._tools.audit.rules import Defect, DefectKind, Report
from qim_store._tools.audit.spill import UNREADABLE, Spill
from qim_store._write.set_aside import damaged_conversations
from qim_store.contracts import OUTBOX, unbroken

_PAGE = 512
_AT_ONCE = 8
_ENTRIES_IN_A_STEP = 8_192
_DAMAGED = Head(version=UNREADABLE)


async def open_and_audit(settings: Settings, grace_ms: int) -> Report:
    """A store that is too damaged to open gets a report too."""
    async with AsyncExitStack() as cleanup:
        try:
            stores = await open_for_reading(settings, cleanup)
        except CorruptEntry as error:
            report = Report()
            report.add(Defect(DefectKind.DAMAGE, f"the store can't be opened: {error}"))
            return report
        return await audit(stores, settings.backend.now_ms, grace_ms=grace_ms)


async def audit(
    stores: Stores,
    now_ms: Callable[[], int],
    *,
    grace_ms: int = rules.GRACE_MS,
    on_mailboxes: MailboxListener | None = None,
) -> Report:
    """Raises, rather than give a verdict, if a part of the store can't be reached.

    Work that has waited for longer than `grace_ms` is stuck. `on_mailboxes` gets each defect of
    mailbox entries with all the packed users who have it, one call at a time, in any thread.
    """
    report = Report()
    past = await MigrationHistory(stores.mailboxes.backend).migrations()
    partitions = max([stores.log.outbox_partitions, *(own.old_partitions for own in past)])
    async with Spill(partitions) as spill:
        live_epoch = migration_history.live_epoch(past)
        notes = await NoteCheck.start(stores, now_ms, report)
        rosters, files = Rosters(stores.messages), FileCheck(stores, now_ms, report)
        job = Audit(stores, now_ms, spill, rosters, report, live_epoch, notes, files, on_mailboxes)
        members = MemberCheck(stores, report)
        try:
            with unbroken():  # a server that restarts may roll back what an earlier pass read
                await _read_heads(job, grace_ms)
                await _read_backlogs(job, grace_ms)
                await _read_mailboxes(job)
                await members.start()
                await _compare(job, members)
                async for keys in pages(stores.messages.list_notes, 2 * _PAGE):
                    await notes.of_block_indexes(keys)
                    await members.of_note_keys(keys)
        except CorruptEntry as error:
            report.add(Defect(DefectKind.DAMAGE, f"the audit could not go on: {error}"))
    return report


async def _read_heads(job: Audit, grace_ms: int) -> None:
    messages = job.stores.messages

    async def load(keys: Sequence[bytes]) -> None:
        try:
            loaded = await messages.load(keys, [])
        except CorruptEntry as error:
            if len(keys) > 1:
                await for_each(lambda key: load([key]), keys, at_once=_AT_ONCE)
            else:
                job.report.add(Defect(DefectKind.DAMAGE, str(error), conversation=keys[0]))
                await job.spill.set_heads([(keys[0], _DAMAGED)])
            return
        events = [event for event in loaded.unpublished if event.kind is not NOTES]  # it has no id
        for event in events:
            if (age_s := rules.overdue_s(event, job.now_ms(), grace_ms)) is not None:
                detail = f"it was stored {age_s:,.0f} s ago, and is still not published"
                where = event.conversation, event.seq, event.event_id
                job.report.add(Defect(DefectKind.STUCK_COMMIT, detail, None, None, *where))
        await job.spill.add_waiting(OUTBOX, events)
        heads = zip(keys, loaded.heads, strict=True)
        await job.spill.set_heads([(key, head) for key, head in heads if head])

    async for keys in pages(messages.list_conversations, _PAGE):
        await job.spill.add_conversations(keys)
    async for page in _conversations(job.spill):
        await load([key for key, _ in page])
    await messages.barrier()  # `load` also shows what is not durable, and so can't be scanned yet


async def _read_backlogs(job: Audit, grace_ms: int) -> None:
    async def read(stage: Stage) -> None:
        is_first = True
        try:
            async with aclosing(reading.backlog(job.stores, stage)) as batches:
                async for events in batches:
                    age_s = rules.overdue_s(events[0], job.now_ms(), grace_ms)
                    if is_first and age_s is not None:
                        detail = f"{stage} has yet to pass an event from {age_s:,.0f} s ago"
                        where = events[0].conversation, events[0].seq, events[0].event_id
                        job.report.add(Defect(DefectKind.STUCK_STAGE, detail, None, None, *where))
                    if stage.kind not in ("fanout", "mailbox"):  # only these two delay entries
                        return
                    is_first = False
                    await job.spill.add_waiting(max(stage.stream, OUTBOX), events)
        except ReadinessFailed as error:
            job.report.add(Defect(DefectKind.STUCK_STAGE, f"{stage} can't go on: {error}"))
        except CorruptEntry as error:
            job.report.add(Defect(DefectKind.DAMAGE, f"{stage} can't go on: {error}"))

    outbox = job.stores.log.outbox_streams
    await for_each(read, [Stage("fanout", stream) for stream in outbox], at_once=_AT_ONCE)
    # Read after fanout's backlog and before the shards': events that were set aside are in neither.
    for key, why in (await damaged_conversations(job.stores)).items():
        job.report.add(Defect(DefectKind.DAMAGE, why, conversation=key))
        await job.spill.set_heads([(key, _DAMAGED)])
    shards = range(job.stores.mailboxes.shards)
    stages = [Stage(kind, shard) for kind in ("mailbox", "sessions") for shard in shards]
    if job.stores.archiving:
        stages += (Stage("archiver", stream) for stream in outbox)
    await for_each(read, stages, at_once=_AT_ONCE)
    job.report.pending = await job.spill.count_waiting()


async def _read_mailboxes(job: Audit) -> None:
    boxes, spill, report = job.stores.mailboxes, job.spill, job.report
    step: list[tuple[tuple[int, int], int, Mailbox]] = []
    names, checked = await Names.open(job.stores.messages), 0

    async def read(owner: tuple[int, int]) -> None:
        try:
            kept = await reading.whole_mailbox(boxes, *owner)
        except CorruptEntry as error:
            job.found_in(users.pack(owner[1]), Defect(DefectKind.DAMAGE, str(error), *owner))
            kept = Mailbox(UNREADABLE, [])
        report.mailboxes += bool(kept.boundary or kept.entries)
        report.entries += len(kept.entries)
        step.append((owner, boxes.shard_of(*owner), kept))

    def check_step() -> dict[Subject, set[int]]:
        """Returns who holds each event that is not a commit, by its conversation and actor."""
        holders = defaultdict[Subject, set[int]](set)
        for owner, shard, kept in step:
            sound, others, defects = rules.check_mailbox(*owner, kept.entries)
            for event in others:
                holders[event.conversation, event.actor].add(owner[1])
            spill.fill_mailbox(owner, shard, kept.boundary, sound)
            for defect in defects:
                job.found_in(users.pack(owner[1]), defect)
        step.clear()
        return holders

    async for owners in pages(boxes.list_mailboxes, _PAGE):
        await spill.add_mailboxes(owners)
    after = -1, -1
    while page := await spill.mailboxes(after, _PAGE):
        after = page[-1]
        for start in range(0, len(page), _AT_ONCE):
            await for_each(read, page[start : start + _AT_ONCE])
            if report.entries - checked >= _ENTRIES_IN_A_STEP or start + _AT_ONCE >= len(page):
                checked = report.entries
                holders = await spill.run(check_step)
                for key, actor in await names.unnamed(holders):
                    why = "an entry has a str or UUID id that history has lost"
                    defect = Defect(DefectKind.ORPHAN_ENTRY, why, None, actor, key)
                    job.found_in(users.pack(*holders[key, actor]), defect)
    await spill.build_indexes()


async def _compare(job: Audit, members: MemberCheck) -> None:
    async def compare(item: tuple[tuple[bytes, Head], Head | None]) -> None:
        (key, due), head = item
        job.report.conversations += head is not None
        try:
            await Comparison(job, key, due, head).run()
            if head is not None:
                await members.of_conversation(key, head)
        except CorruptEntry as error:
            job.report.add(Defect(DefectKind.DAMAGE, str(error), conversation=key))

    async for page in _conversations(job.spill):
        readable = [(key, due) for key, due in page if due != _DAMAGED]
        heads = await job.stores.messages.heads([key for key, _ in readable])
        await for_each(compare, zip(readable, heads, strict=True), at_once=_AT_ONCE)


async def _conversations(spill: Spill) -> AsyncIterator[list[tuple[bytes, Head]]]:
    after = b""
    while page := await spill.conversations(after, _PAGE):
        after = page[-1][0]
        yield page
