"""Makes each user's set of conversations agree with history.

A set has every group that the user ever joined, and every direct chat of theirs that has had a
message. Nothing can be taken out of it, so a conversation that history has lost is stored again,
as one that was deleted.
"""

from contextlib import suppress
from functools import partial
from itertools import compress, groupby, repeat

from msgspec.structs import replace

from qim_store._base.constants import CONVERSATION_SEQ_LIMIT
from qim_store._base.errors import CorruptEntry
from qim_store._formats import ids, notes, users
from qim_store._formats.records import Head, Inbox
from qim_store._messenger.named_ids.names import Names
from qim_store._rules import deleting
from qim_store._runtime.tasks import for_each
from qim_store._storage import walking
from qim_store._storage.notes import change_note
from qim_store._tools.audit.rules import Defect, DefectKind
from qim_store._tools.repair.job import Job
from qim_store._tools.repair.sequences import store_heads

_STEP = 4_096
_UNMATCHED = "SELECT key, user FROM {} EXCEPT SELECT key, user FROM {} ORDER BY 1, 2"


async def mend(job: Job) -> None:
    """It adds what it can't mend to the job's `damage`."""
    await _read_members(job)
    await _read_sets(job)
    await _drop_unnamed_marks(job)
    for rows in job.spill.steps(_STEP, _UNMATCHED.format("members", "listed")):
        await job.rebase()
        by_key = groupby(rows, lambda row: row[0])
        joins = [(key, users.pack(*(user for _, user in own))) for key, own in by_key]
        await job.stores.sessions.update(joins=joins)
        await job.stores.sessions.barrier()
        job.report.listed += len(rows)
    for rows in job.spill.steps(walking.STEP, _UNMATCHED.format("listed", "members")):
        keys = list({key: None for key, _ in rows})
        heads = dict(zip(keys, await job.stores.messages.heads(keys), strict=True))
        lost = [key for key in keys if heads[key] is None]
        agrees = await for_each(partial(_check_archive, job, 0), lost, at_once=walking.AT_ONCE)
        await _store_as_deleted(job, list(compress(lost, agrees)))
        for key, user in rows:
            if (head := heads[key]) and ids.is_group(key) and not head.is_deleted:
                why = "history has lost this user's join, so their list fails; add them again"
                job.damage.add(Defect(DefectKind.DAMAGE, why, None, user, key))


async def _read_members(job: Job) -> None:
    messages, spill = job.stores.messages, job.spill

    async def read(item: tuple[bytes, Head | None]) -> None:
        key, head = item
        tenant = ids.tenant_of(key)
        if head is None:
            return
        await _check_archive(job, head.last_seq, key)
        if ids.is_group(key):
            async for page in walking.pages(partial(messages.list_transitions, key), _STEP):
                spill.add("members", ((tenant, user, key) for user, joins in page if joins))
        elif head.last_message_seq:
            spill.add("members", zip(repeat(tenant), ids.participants(key), repeat(key)))

    async for keys in walking.pages(messages.list_conversations):
        pairs = zip(keys, await messages.heads(keys), strict=True)
        await for_each(read, pairs, at_once=walking.AT_ONCE)


async def _check_archive(job: Job, last_seq: int, key: bytes) -> bool:
    """Returns whether it has nothing after `last_seq`. If it has, that is reported as damage."""
    if (tiers := job.stores.archiving) is None:
        return True
    later = await tiers.archive.scan(key, last_seq, CONVERSATION_SEQ_LIMIT, 1, newest_first=False)
    if later:
        why = "the archive has later messages than history knows of; restore newer messages"
        job.damage.add(Defect(DefectKind.DAMAGE, why, None, None, key))
        job.spill.add("kept", [(key,)])  # a higher sequence would hide this from the next repair
    return not later


async def _read_sets(job: Job) -> None:
    """No store lists its sets, so read those of the members, and of whoever has a mailbox."""
    spill = job.spill

    async def read(owner: walking.Owner) -> None:
        async for keys in walking.conversation_set(job.stores.sessions, owner):
            spill.add("listed", ((*owner, key) for key in keys))

    spill.execute("INSERT OR IGNORE INTO owners SELECT tenant, user FROM members")
    async for page in walking.pages(job.stores.mailboxes.list_mailboxes):
        spill.add("owners", page)
    for owners in spill.steps(_STEP, "SELECT tenant, user FROM owners"):
        await for_each(read, owners, at_once=walking.AT_ONCE)


async def _store_as_deleted(job: Job, keys: list[bytes]) -> None:
    await store_heads(job, [(key, deleting.head_of_lost(key)) for key in keys])
    job.report.lost_conversations += len(keys)


async def _drop_unnamed_marks(job: Job) -> None:
    """Fanout may have applied a change of an inbox to a copy that lacks the ids in it."""
    store, names = job.stores.messages, await Names.open(job.stores.messages)

    async def drop(owner: walking.Owner) -> None:
        async def rule(before: Inbox) -> Inbox:
            lost = {key for key, _ in await names.unnamed(zip(before.marks, repeat(owner[1])))}
            if lost:
                await job.rebase()
            return replace(before, marks={k: v for k, v in before.marks.items() if k not in lost})

        with suppress(CorruptEntry):  # `sequences` reports it
            await change_note(store, notes.inbox_key(*owner), Inbox, rule)

    if names.id_type is not int:
        for owners in job.spill.steps(_STEP, "SELECT tenant, user FROM owners"):
            await for_each(drop, owners, at_once=walking.AT_ONCE)
