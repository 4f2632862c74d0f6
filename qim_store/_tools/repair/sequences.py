"""Raises each conversation's last sequence to the highest position that a user holds in it.

A position never goes back. If history has, new messages would take sequences that count as read or
hidden already. What users have cleared, and single hidden messages, are kept with the messages,
and so go back with them.
"""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from qim_store._base.errors import Conflict, CorruptEntry
from qim_store._formats.hlc import unreserved_id
from qim_store._formats.records import HOLD, CommitEvent, Head
from qim_store._runtime.tasks import for_each
from qim_store._storage import walking
from qim_store._storage.notes import inbox_of
from qim_store._tools.audit.rules import Defect, DefectKind
from qim_store._tools.repair.job import Job
from qim_store.contracts import Commit

_STEP = 4_096
_PAIRS = "SELECT key, user FROM members UNION SELECT key, user FROM listed"
_HIGHEST = "SELECT key, max(seq) FROM positions WHERE key NOT IN kept GROUP BY key"


async def raise_heads(job: Job) -> None:
    """Call it after `lists.mend`, which finds the users and gives each conversation a head."""
    await _read_positions(job)
    for rows in job.spill.steps(walking.STEP, _HIGHEST):
        loaded = await job.stores.messages.load([key for key, _ in rows], [])
        raised = [
            (key, replace(head, last_seq=seq))
            for (key, seq), head in zip(rows, loaded.heads, strict=True)
            if head is not None and seq > head.last_seq
        ]
        await store_heads(job, raised)
        job.report.sequences += len(raised)


async def store_heads(job: Job, heads: Sequence[tuple[bytes, Head]]) -> None:
    """Each head has the version of the one that it replaces, or 0 if there is none."""
    if not heads:
        return
    await job.rebase()
    messages, commits = job.stores.messages, []
    for key, head in heads:
        after = replace(head, version=head.version + 1)
        # A commit needs an event. One of this kind reaches no mailbox and no feed.
        name = unreserved_id(job.now_ms(), os.urandom(10))
        event = CommitEvent(HOLD, name, key, after.version, 0, None)
        commits.append(Commit(key, head.version, after, [event], (), {}))
    if not all(await messages.commit(commits, job.now_ms())):
        raise Conflict("another process is writing to this store; stop it, and run this again")
    await messages.confirm([commit.events[0] for commit in commits])
    await messages.barrier()


async def _read_positions(job: Job) -> None:
    spill = job.spill

    async def read_marks(owner: walking.Owner) -> None:
        try:
            marks = (await inbox_of(job.stores.messages, *owner)).marks.items()
        except CorruptEntry as error:
            job.damage.add(Defect(DefectKind.DAMAGE, str(error), *owner))
            return
        spill.add("positions", ((k, own.hidden_through) for k, own in marks if own.hidden_through))

    for pairs in spill.steps(_STEP, _PAIRS):
        found = zip(pairs, await job.stores.sessions.read_positions(pairs), strict=True)
        spill.add("positions", ((key, seq) for (key, _), seq in found if seq))
    for owners in spill.steps(_STEP, "SELECT tenant, user FROM owners"):
        await for_each(read_marks, owners, at_once=walking.AT_ONCE)
