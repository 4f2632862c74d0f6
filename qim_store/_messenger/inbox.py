"""What users have pinned, muted, hidden or marked unread. Each user's is one note."""

from collections.abc import Sequence

from msgspec.structs import replace

from qim_store._messenger.core import Core
from qim_store._messenger.messages import accesses_of
from qim_store._model import checks, ids, inbox, notes
from qim_store._model.constants import INBOX_MAX_MARKED
from qim_store._model.errors import OutcomeUnknown, QimError
from qim_store._model.inbox import NO_MARKS
from qim_store._model.records import INBOXES, ChatMarks, CommitEvent, Inbox, Kind, encode
from qim_store._model.results import Event, EventKind, InboxState
from qim_store._model.visibility import Access
from qim_store._pipeline.notes import change_note
from qim_store.contracts import OUTBOX, unbroken


async def marks_of(core: Core, tenant: int, user: int) -> dict[bytes, ChatMarks]:
    (stored,) = await core.stores.messages.notes([notes.inbox_key(tenant, user)])
    return INBOXES.one(stored).marks if stored else {}


async def update(core: Core, user: int, access: Access, changes: dict[str, bool]) -> InboxState:
    key, store, log = access.conversation, core.stores.messages, core.stores.log
    tenant = ids.tenant_of(key)
    if not changes:
        return inbox.state((await marks_of(core, tenant, user)).get(key, NO_MARKS), access)

    async def rule(before: Inbox) -> Inbox:
        marks = before.marks | {
            key: inbox.changed(before.marks.get(key, NO_MARKS), access, changes)
        }
        if marks[key] == NO_MARKS:
            del marks[key]
        return Inbox(marks if len(marks) <= INBOX_MAX_MARKED else await _pruned(core, user, marks))

    with unbroken():
        _, next_id = await core.pipeline.ids.ready()
        event = CommitEvent(Kind.INBOX, next_id(), key, 0, 0, user)
        after = await change_note(store, notes.inbox_key(tenant, user), INBOXES, Inbox(), rule)
        # The event says only where to look, so it comes second. A repeat sends one too, since
        # the call that made the change may have ended here.
        try:
            await log.append({OUTBOX: [encode(event)]})
            await log.barrier()
        except QimError as error:
            raise OutcomeUnknown(
                f"the user's devices may not have been told; repeat the call. The cause: {error}"
            ) from error
    return inbox.state(after.marks.get(key, NO_MARKS), access)


async def with_states(core: Core, tenant: int, user: int, events: Sequence[Event]) -> list[Event]:
    """Gives one user's INBOX events the state as it is now."""
    names = list({event.conversation_id for event in events if event.kind is EventKind.INBOX})
    keys = [ids.parse_conversation(tenant, name) for name in names]
    marks = await marks_of(core, tenant, user)
    accesses = await accesses_of(core.stores.messages, user, keys)
    states = {
        name: inbox.state(marks.get(access.conversation, NO_MARKS), access)
        for name, access in zip(names, accesses, strict=True)
    }
    return [
        replace(event, inbox=states[event.conversation_id])
        if event.kind is EventKind.INBOX
        else event
        for event in events
    ]


async def _pruned(core: Core, user: int, marks: dict[bytes, ChatMarks]) -> dict[bytes, ChatMarks]:
    """Without the hidings that have lapsed."""
    accesses = await accesses_of(core.stores.messages, user, list(marks))
    now = ((a.conversation, inbox.changed(marks[a.conversation], a, {})) for a in accesses)
    kept = {key: own for key, own in now if own != NO_MARKS}
    if len(kept) > INBOX_MAX_MARKED:
        fix = "Unpin, unmute or unhide some."
        raise checks.too_large("this inbox", len(kept), INBOX_MAX_MARKED, "marked chats", fix)
    return kept
