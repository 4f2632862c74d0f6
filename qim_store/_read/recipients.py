"""Narrows the users who got some messages to those who are to be notified, and adds their badges.

Each kind of state is read in one batch for the whole page. Only the badges are read user by user.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from qim_store._base.errors import CorruptEntry, PermissionDenied
from qim_store._base.results import Recipient, Unread
from qim_store._formats import ids, notes, users
from qim_store._formats.commit_notes import Hidden, record_in
from qim_store._formats.records import CLEARED, INBOXES, Head, Inbox, MessageRecord
from qim_store._read import unread
from qim_store._read.reader import Reader
from qim_store._rules import blocking, hiding, notifying
from qim_store._rules.hidden_set import HiddenSet
from qim_store._rules.inbox import NO_MARKS
from qim_store._runtime.tasks import for_each

_BADGES_AT_ONCE = 16
_NO_INBOX = Inbox()


class Part(NamedTuple):
    """A message, and some of the users who got it."""

    message: MessageRecord
    head: Head
    candidates: bytes  # packed


class _Pair(NamedTuple):
    part: int  # its index
    message: MessageRecord
    head: Head
    key: bytes
    tenant: int
    user: int


async def recipients_of(reader: Reader, parts: Sequence[Part]) -> list[list[Recipient]]:
    pairs = [
        _Pair(at, message, head, message.conversation, ids.tenant_of(message.conversation), user)
        for at, (message, head, candidates) in enumerate(parts)
        for user in users.unpack(candidates)
    ]
    for narrow in _wanting, _not_hiding, _not_blocking:
        pairs = await narrow(reader, pairs) if pairs else pairs
    badges = await _badges(reader, pairs)
    found: list[list[Recipient]] = [[] for _ in parts]
    for own in pairs:
        is_mentioned = own.user in own.message.mentions
        found[own.part].append(Recipient(own.user, is_mentioned, badges[own.tenant, own.user]))
    return found


async def _wanting(reader: Reader, pairs: list[_Pair]) -> list[_Pair]:
    store = reader.stores.messages
    owners = list({(own.tenant, own.user) for own in pairs})
    stored = await store.notes([notes.inbox_key(*owner) for owner in owners])
    inboxes = dict(zip(owners, map(_inbox_in, stored), strict=True))
    places = list({(own.key, own.user) for own in pairs})
    read_seqs = dict(zip(places, await reader.stores.sessions.read_positions(places), strict=True))
    if erased := list({(p.key, p.user) for p in pairs if inboxes[p.tenant, p.user].erased}):
        stored = await store.notes([notes.cleared_key(*place) for place in erased])
        for place, value in zip(erased, stored, strict=True):
            if value:
                read_seqs[place] = max(read_seqs[place], CLEARED.one(value).through_seq)

    def is_wanted(own: _Pair) -> bool:
        marks = inboxes[own.tenant, own.user].marks.get(own.key, NO_MARKS)
        return notifying.is_wanted(own.message, own.user, marks, read_seqs[own.key, own.user])

    return list(filter(is_wanted, pairs))


def _inbox_in(stored: bytes | None) -> Inbox:
    try:
        return INBOXES.one(stored) if stored else _NO_INBOX
    except CorruptEntry:  # that user's own calls report the damage; the other users go on
        return _NO_INBOX


async def _not_hiding(reader: Reader, pairs: list[_Pair]) -> list[_Pair]:
    if not (places := list({(own.key, own.user) for own in pairs if own.head.last_hide})):
        return pairs
    stored = await reader.stores.messages.notes([hiding.key_of(*place) for place in places])
    hidden = {
        place: HiddenSet(record_in(value, Hidden))
        for place, value in zip(places, stored, strict=True)
        if value
    }
    return [own for own in pairs if own.message.seq not in hidden.get((own.key, own.user), ())]


async def _not_blocking(reader: Reader, pairs: list[_Pair]) -> list[_Pair]:
    """A block is in the head of the two users' direct chat."""
    chats = [
        None
        if (sender := own.message.sender) is None
        else ids.key_of(own.tenant, (own.user, sender))
        for own in pairs
    ]
    heads: dict[bytes | None, Head | None] = {own.key: own.head for own in pairs}
    if keys := list({key for key in chats if key is not None and key not in heads}):
        heads.update(zip(keys, await reader.stores.messages.heads(keys), strict=True))
    with_chats = zip(pairs, chats, strict=True)
    return [own for own, chat in with_chats if not blocking.blocks(heads.get(chat), own.user)]


async def _badges(reader: Reader, pairs: list[_Pair]) -> dict[tuple[int, int], Unread | None]:
    conversations = defaultdict[tuple[int, int], set[bytes]](set)
    for own in pairs:
        conversations[own.tenant, own.user].add(own.key)

    async def badge(owner: tuple[int, int]) -> Unread | None:
        await asyncio.sleep(0)  # an embedded store's reads never wait
        try:
            return await unread.badge(reader, *owner, including=conversations[owner])
        except (CorruptEntry, PermissionDenied):  # damage, or a lost join, in any of their chats
            return None

    found = await for_each(badge, conversations, at_once=_BADGES_AT_ONCE)
    return dict(zip(conversations, found, strict=True))
