"""Reads of messages on a server's behalf: for pushes, and for notices to other systems."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self, cast

from msgspec.structs import replace

from qim_store._base.id_types import ConversationId, MessageId
from qim_store._base.results import Event, Unread
from qim_store._formats import ids, users
from qim_store._formats.commits import Entries
from qim_store._formats.records import (
    EVENTS,
    MESSAGE,
    MESSAGES,
    READ,
    CommitEvent,
    MessageRecord,
    State,
)
from qim_store._formats.rows import unpacked
from qim_store._messenger.core import Core
from qim_store._rules import views
from qim_store._rules.building import plain_events
from qim_store._rules.commands import client_message_id
from qim_store._rules.inbox import UnreadCounter
from qim_store._write.meters import trace
from qim_store.hosting.limits import INLINE_BODY_BUDGET_BYTES, INLINE_BODY_MAX_BYTES

Entry = tuple[int, Sequence[int], bytes]  # tenant, users, and a payload of `Entries`
Preview = tuple[int, Sequence[int], Event | None]  # None: these users must sync to see it

_NOBODY = -1
_NORMAL = State.NORMAL
_SHOWN = State.NORMAL, State.EDITED


class MessageRef(NamedTuple):
    """Names a stored message."""

    tenant: int
    conversation_id: ConversationId
    conversation_seq: int
    message_id: MessageId
    sender: int | None

    @classmethod
    def of(cls, entries: Entries) -> Self | None:
        """The new message that a dispatch delivers, or None for another kind of event.

        Raises CorruptEntry if the dispatch can't be decoded.
        """
        event = EVENTS.one(entries.payload)
        if event.kind is not MESSAGE:
            return None
        conversation, name = ids.conversation_id(event.conversation), event.event_id.hex()
        return cls(entries.tenant_id, conversation, event.seq, MessageId(name), event.actor)


class StoredMessage(NamedTuple):
    """A message as it stands in the store, rather than as one reader sees it."""

    ref: MessageRef
    type: str
    body: str | bytes | None  # None if it was left out for its size
    body_size: int
    mentions: tuple[int, ...]
    reply_to: int | None
    metadata_json: bytes | None
    counts_as_unread: bool
    revision: int
    created_ms: int
    expires_ms: int | None


async def previews(core: Core, entries: Sequence[Entry]) -> list[Preview]:
    payloads = [payload for _, _, payload in entries]
    events = EVENTS.many(payloads)
    places = [(event.conversation, event.seq) for event in events if event.kind is MESSAGE]
    stored = iter(unpacked(await core.stores.messages.get_rows(places)) if places else ())
    rows = [next(stored) if event.kind is MESSAGE else None for event in events]
    outdated = await _sent_before_members_changed(core, events)
    now_ms = core.now_ms()
    plain = plain_events(ids.conversation_id, None, lambda: now_ms, _NOBODY, payloads, rows)[0]
    found: list[Preview] = []
    for (tenant, readers, _), event, record, shown in zip(
        entries, events, MESSAGES.optional(rows), plain, strict=True
    ):
        if event.kind is READ:
            found.append((tenant, readers, views.event(event, None, readers[0], now_ms)))
        elif record is None or not _fits_in_a_push(record) or event.event_id in outdated:
            found.append((tenant, readers, None))
        elif shown is None or record.mentions:
            for alike in _seeing_alike(readers, record):
                found.append((tenant, alike, views.event(event, record, alike[0], now_ms)))
        else:
            others = list(readers)
            if record.sender in others:
                others.remove(record.sender)
                found.append((tenant, [record.sender], _with_retry_key(shown, record)))
            if others:
                found.append((tenant, others, shown))
    trace("push", events)
    return found


def _seeing_alike(readers: Sequence[int], record: MessageRecord) -> Iterator[list[int]]:
    """Split the readers, since the sender and those mentioned each see a message differently."""
    others = set(readers)
    for special in (record.sender,), record.mentions:
        if alike := list(others.intersection(special)):
            others.difference_update(alike)
            yield alike
    if others:
        yield list(others)


def _with_retry_key(shown: Event, record: MessageRecord) -> Event:
    """The event as its sender sees it."""
    if shown.message is None or not record.client_key:
        return shown
    key = client_message_id(record.client_key, record.client_key_type)
    return replace(shown, message=replace(shown.message, client_message_id=key))


async def _sent_before_members_changed(core: Core, events: Sequence[CommitEvent]) -> set[bytes]:
    """The ids of the messages in groups with shared history whose members have changed since.

    Someone who has left such a group may not see them any more.
    """
    sent = [e for e in events if e.kind is MESSAGE and ids.is_group(e.conversation)]
    if not sent:
        return set()
    keys = list({event.conversation for event in sent})
    heads = zip(keys, await core.stores.messages.heads(keys), strict=True)
    changed_at = {key: h.membership_version for key, h in heads if h and h.shared_history}
    return {e.event_id for e in sent if changed_at.get(e.conversation, 0) > e.seq}


def _fits_in_a_push(record: MessageRecord) -> bool:
    small = record.body is not None and record.body_size <= INLINE_BODY_MAX_BYTES
    small = small and len(record.metadata or b"") < INLINE_BODY_BUDGET_BYTES
    return small and record.state is _NORMAL


async def current(
    core: Core, refs: Iterable[MessageRef], bodies_max_bytes: int
) -> list[StoredMessage]:
    store, places = core.stores.messages, {ref: _place(ref) for ref in refs}
    found = dict(zip(places, await store.get(list(places.values())), strict=True))
    large, room = [], bodies_max_bytes
    for ref, record in found.items():
        if record is not None and record.body is None and record.body_size <= room:
            large.append(ref)
            room -= record.body_size
    if large:
        whole = await store.get([places[ref] for ref in large], bodies=True)
        found.update(zip(large, whole, strict=True))
    shown, room = [], bodies_max_bytes
    for ref, record in zip(found, await core.time.unexpired(list(found.values())), strict=True):
        if record is not None and _is_shown(ref, record):
            fits = record.body is not None and record.body_size <= room
            room -= record.body_size if fits else 0
            shown.append(_stored(ref, record if fits else replace(record, body=None)))
    return shown


async def still_visible(
    core: Core, audiences: Mapping[MessageRef, bytes]
) -> list[tuple[StoredMessage, bytes]]:
    records = await core.stores.messages.get(list(map(_place, audiences)))
    shown = []
    for (ref, readers), record in zip(audiences.items(), records, strict=True):
        if record is not None and _is_shown(ref, record):
            if await core.pipeline.rosters.with_shared_history([record.conversation]):
                readers = await _members_among(core, record.conversation, readers)
            shown.append((ref, record, readers))
    live = await core.time.unexpired([record for _, record, _ in shown])
    return [
        (_stored(ref, record), readers)
        for (ref, _, readers), record in zip(shown, live, strict=True)
        if record is not None
    ]


async def _members_among(core: Core, group: bytes, readers: bytes) -> bytes:
    (head,) = await core.stores.messages.heads([group])
    if head is None:
        return b""
    members = await core.pipeline.rosters.at(group, head.membership_version)
    return users.intersection(readers, members)


def _place(ref: MessageRef) -> tuple[bytes, int]:
    return ids.conversation_key(ref.tenant, ref.conversation_id), ref.conversation_seq


def _is_shown(ref: MessageRef, record: MessageRecord) -> bool:
    # If only the message store was restored from a backup, the sequence may be another message's.
    return record.message_id.hex() == ref.message_id and record.state in _SHOWN


def _stored(ref: MessageRef, record: MessageRecord) -> StoredMessage:
    return StoredMessage(
        ref,
        record.type,
        record.body.decode() if record.is_text and record.body is not None else record.body,
        record.body_size,
        record.mentions,
        record.reply_to,
        record.metadata,
        record.counts_as_unread,
        record.revision,
        record.created_ms,
        record.expires_ms or None,
    )


class _Countable(NamedTuple):
    """The fields of a MessageRecord that UnreadCounter reads."""

    sender: int | None
    counts_as_unread: bool
    state: State
    mentions: tuple[int, ...]


def count_unread(user: int, messages: Iterable[tuple[int | None, bool, bool, bool]]) -> Unread:
    """Count unread messages as the store does, for a client that keeps its own copy of them.

    Give those after the read position, newest first, each as (sender, counts_as_unread,
    is_recalled, mentions_the_user). It stops taking them once the count can't be exact.
    """
    counter = UnreadCounter(user)
    for sender, counts, is_recalled, is_mentioned in messages:
        state = State.RECALLED if is_recalled else State.NORMAL
        record = _Countable(sender, counts, state, (user,) if is_mentioned else ())
        if not counter.add([cast(MessageRecord, record)]):
            break
    return counter.result(finished=True)
