"""The events in the outbox that history has lost. A repair lists them, and the feeds omit them.

The list is in notes, so it goes with the copy of the messages that it is true of.
"""

from collections.abc import Sequence

from qim_store._base.errors import Conflict
from qim_store._formats import notes
from qim_store._formats.records import CommitEvent
from qim_store.contracts import MessageStore

_LISTED = b"\x01"  # the format


async def lost_among(store: MessageStore, events: Sequence[CommitEvent]) -> set[bytes]:
    """The ids of those that are listed."""
    (last,) = await store.notes([notes.LAST_LOST_EVENT]) if events else (None,)
    if last is None or not (older := [own for own in events if own.event_id <= last]):
        return set()
    found = await store.notes(list(map(_key_of, older)))
    return {own.event_id for own, note in zip(older, found, strict=True) if note is not None}


async def list_as_lost(store: MessageStore, events: Sequence[CommitEvent]) -> None:
    (last,) = await store.notes([notes.LAST_LOST_EVENT])
    highest = max(last or b"", *(own.event_id for own in events))
    if not all(await store.swap_notes([(notes.LAST_LOST_EVENT, last, highest)])):
        raise Conflict("another process is changing this store; stop it, and run this again")
    await store.add_notes(dict.fromkeys(map(_key_of, events), _LISTED))
    await store.barrier()


def _key_of(event: CommitEvent) -> bytes:
    return notes.lost_event_key(event.conversation, event.event_id)
