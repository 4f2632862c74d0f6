"""The records of what belongs to one user, and all the records that one user may ask for."""

from collections.abc import AsyncIterator, Mapping, Sequence

from msgspec.structs import asdict

from qim_store._formats import export_lines as lines
from qim_store._formats import ids, users
from qim_store._formats.records import ChatMarks
from qim_store._messenger.export.conversation import ConversationExport, Exporting, Steps
from qim_store._messenger.export.store_ids import in_tenant
from qim_store._rules import deleting, inbox
from qim_store._storage import walking
from qim_store._storage.membership import accesses_of
from qim_store._storage.notes import inbox_of
from qim_store._storage.viewers import blocked_by, viewer_of


async def inbox_steps(
    job: Exporting, user: int, marks: Mapping[bytes, ChatMarks], exported: Mapping[bytes, int]
) -> Steps:
    """`exported` has the conversations to write, each with the sequence that its records reach."""
    keys = sorted(exported)
    for start in range(0, len(keys), walking.STEP):
        found = []
        for access in await accesses_of(job.store, user, keys[start : start + walking.STEP]):
            key = access.conversation
            fields = asdict(inbox.state(marks[key], access))
            has_joined = not access.head.is_deleted and (
                not ids.is_group(key) or access.while_member[0][0] <= exported[key]
            )
            if has_joined and any(fields.values()):
                name = (await job.ids.texts(ids.tenant_of(key), [user]))[user]
                found.append(lines.InboxLine(**await job.ids.where(key), user=name, **fields))
        yield found


class UserRecords:
    """All between the header and the end. With `only`, it is those of that one conversation."""

    def __init__(self, job: Exporting, tenant: int, name: str, only: bytes | None = None) -> None:
        self._job = job
        self._tenant = tenant
        self._name = name
        self._only = only
        self.conversations = 0  # so far

    async def steps(self) -> Steps:
        job, tenant, only = self._job, self._tenant, self._only
        (user,) = await job.ids.numbers(tenant, False, [self._name], register=False)
        if not await job.ids.has_name(tenant, user):  # another user may yet get this number
            return
        marks = (await inbox_of(job.store, tenant, user)).marks
        # A direct chat can be pinned before it has a message, and so before it is in the list.
        marked = {key: 0 for key in marks if not ids.is_group(key) and only in (None, key)}
        async for keys in self._conversations(user):
            for key, head in zip(keys, await job.store.heads(keys), strict=True):
                if head is None or deleting.is_lost(key, head):
                    continue
                export = ConversationExport(job, key, head, user)
                async for step in export.steps():
                    yield step
                if export.names:
                    self.conversations += 1
                    if key in marks:
                        marked[key] = head.last_seq
            yield ()
        async for step in inbox_steps(job, user, marks, marked):
            yield step
        blocked = await blocked_by(
            job.store, tenant, user, await viewer_of(job.store, tenant, user)
        )
        others = [o for o in users.unpack(blocked) if only in (None, ids.key_of(tenant, (user, o)))]
        yield [
            lines.BlockLine(**in_tenant(tenant), user=self._name, other=other)
            for other in sorted((await job.ids.texts(tenant, others)).values())
        ]

    async def _conversations(self, user: int) -> AsyncIterator[Sequence[bytes]]:
        if self._only is not None:
            yield [self._only]
            return
        async for keys in walking.conversation_set(self._job.sessions, (self._tenant, user)):
            yield keys
