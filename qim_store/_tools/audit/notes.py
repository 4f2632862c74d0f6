"""Checks notes against each other, and against the messages and heads that they go with.

A note is stored a moment after its commit. So a disagreement counts only if it is seen a second
time, while the conversation has no unpublished event and takes no commit.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import filterfalse
from typing import NamedTuple, Self

from msgspec import Struct

from qim_store._formats import ids, notes, users
from qim_store._formats.commit_notes import (
    Banned,
    Extras,
    Hidden,
    Reactors,
    StreamPiece,
    StreamState,
    ThreadPage,
    record_in,
)
from qim_store._formats.records import GONE, Blocked, Head, MessageRecord, decode_record
from qim_store._rules import blocking, extras, groups, hiding, reactions, streaming, threads
from qim_store._rules.notebook import Notebook
from qim_store._rules.visibility import NO_HEAD, has_expired
from qim_store._storage.commit_notes import with_notes
from qim_store._storage.stores import Stores
from qim_store._storage.viewers import blocking_pairs, is_indexed
from qim_store._tools.audit.rules import CLOCK_SKEW_MS, Defect, DefectKind, Report, may_lack_commit
from qim_store._write.old_replies import THREADS_FACT
from qim_store.contracts import MessageStore

_NOTES_AT_ONCE = 64


class _Fault(NamedTuple):
    detail: str
    seq: int | None = None
    user: int | None = None


class NoteCheck(Struct, frozen=True):
    _store: MessageStore
    _now_ms: Callable[[], int]
    _report: Report
    _has_every_thread: bool  # if not, the replies of version 0.1.0 have yet to be listed
    _is_encrypted: bool

    @classmethod
    async def start(cls, stores: Stores, now_ms: Callable[[], int], report: Report) -> Self:
        has_every_thread = await stores.message_facts().fact(THREADS_FACT) is not None
        return cls(stores.messages, now_ms, report, has_every_thread, stores.is_encrypted)

    async def of_messages(self, key: bytes, records: Sequence[MessageRecord]) -> None:
        async def look_again(head: Head) -> list[_Fault]:
            refs = {(key, fault.seq or 0) for fault in faults}
            found = filter(None, await self._store.get(sorted(refs)))
            return await self._message_faults([own for own in found if own.seq > head.deleted_seq])

        if faults := await self._message_faults(records):
            await self._confirm(key, look_again)

    async def of_head(self, key: bytes, head: Head) -> None:
        if await self._head_faults(key, head):
            await self._confirm(key, partial(self._head_faults, key))

    async def of_block_indexes(self, note_keys: Sequence[bytes]) -> None:
        """Find the users whom an index lists, and no head blocks. `of_head` finds the reverse."""
        store = self._store
        for key in (own for own in note_keys if own.startswith(notes.BLOCKED)):
            tenant, user = int.from_bytes(key[1:9]), int.from_bytes(key[9:17])
            (stored,) = await store.notes([key])
            others = users.unpack(decode_record(stored, Blocked).users if stored else b"")
            pairs = {(user, other) for other in others}
            for pair in sorted(pairs.difference(await blocking_pairs(store, tenant, pairs))):
                chat = ids.key_of(tenant, pair)
                await self._confirm(chat, partial(self._block_faults, chat, user))

    async def _confirm(self, key: bytes, look: Callable[[Head], Awaitable[list[_Fault]]]) -> None:
        before = await self._store.load([key], [])
        await self._store.barrier()  # `load` also shows what other reads can't see yet
        faults = [] if before.unpublished else await look(before.heads[0] or NO_HEAD)
        if faults and (await self._store.load([key], [])).heads[0] == before.heads[0]:
            for detail, seq, user in faults:
                self._report.add(Defect(DefectKind.BAD_NOTE, detail, None, user, key, seq))

    async def _head_faults(self, key: bytes, head: Head) -> list[_Fault]:
        faults = []
        if head.has_bans and not record_in(await self._note(groups.bans_key(key)), Banned).users:
            faults.append(_Fault("the group has bans, but their list is missing"))
        if head.last_hide is not None:
            user, event_id = head.last_hide
            if record_in(await self._note(hiding.key_of(key, user)), Hidden).event_id != event_id:
                faults.append(_Fault("the messages that this user last hid are shown", None, user))
        for user in users.unpack(head.blocked_by):
            faults += await self._block_faults(key, user, head)
        return faults

    async def _block_faults(self, key: bytes, user: int, head: Head) -> list[_Fault]:
        is_listed = await is_indexed(self._store, ids.tenant_of(key), user, ids.peer_of(key, user))
        if is_listed == blocking.blocks(head, user):
            return []
        detail = "has one that this chat doesn't honour" if is_listed else "lacks this chat's"
        return [_Fault(f"this user's list of blocks {detail}", None, user)]

    async def _message_faults(self, records: Sequence[MessageRecord]) -> list[_Fault]:
        """A purge drops the notes of expired messages with no commit, so those are left alone."""
        soon_ms = self._now_ms() + CLOCK_SKEW_MS
        live = [own for own in records if not has_expired(own.expires_ms, soon_ms)]
        faults = await self._reply_faults(live) if self._has_every_thread else []
        marked = list(filter(extras.may_have_any, live))
        keys = [extras.key_of(own.conversation, own.seq) for own in marked]
        for record, stored in zip(
            marked, await self._store.notes(keys) if keys else (), strict=True
        ):
            if why := await self._why_extras_are_wrong(record, stored):
                faults.append(_Fault(why, record.seq))
        for record in live:
            if record.streaming and not await self._has_whole_text(record):
                faults.append(_Fault("part of this stream's text is missing", record.seq))
        return faults

    async def _reply_faults(self, records: Sequence[MessageRecord]) -> list[_Fault]:
        def unlisted(open_notebook: Callable[[], Notebook]) -> list[MessageRecord]:
            book = open_notebook()
            replies = filter(threads.is_reply, filterfalse(self._may_lack_commit, records))
            return [reply for reply in replies if not threads.is_in_step(book, reply)]

        if not (replies := await with_notes(self._store, unlisted)):
            return []
        # Version 0.1.0 took a reply to a message that does not exist. That one has no thread.
        parents = await self._store.get([(own.conversation, own.reply_to or 0) for own in replies])
        soon_ms = self._now_ms() + CLOCK_SKEW_MS
        return [
            _Fault(
                f"the thread of message {parent.seq} lacks this reply, or a change of it", own.seq
            )
            for own, parent in zip(replies, parents, strict=True)
            if parent is not None and not has_expired(parent.expires_ms, soon_ms)
        ]

    async def _why_extras_are_wrong(
        self, record: MessageRecord, stored: bytes | None
    ) -> str | None:
        if stored is None:  # only a revision marks a message that has none
            is_lost = record.has_extras and not record.revision
            return "its counts of reactions and replies are missing" if is_lost else None
        key, seq, summary = record.conversation, record.seq, record_in(stored, Extras)
        if summary.reactions and record.state in GONE and not self._may_lack_commit(record):
            return "it is a tombstone, and still has reactions"
        counts = Counter[str]()
        for own in await self._notes(reactions.reactors_keys(key, seq, summary)):
            if own is None:
                return "part of the list of who has reacted is missing"
            counts.update(
                {k: users.count(who) for k, who in record_in(own, Reactors).by_key.items()}
            )
        if dict(counts) != summary.reactions:
            return "its counts of reactions disagree with the list of who has reacted"
        count, keys = 0, [threads.page_key(key, seq, page) for page in summary.thread_pages]
        for start in range(0, len(keys), _NOTES_AT_ONCE):
            for own in await self._notes(keys[start : start + _NOTES_AT_ONCE]):
                if own is None:
                    return "part of its thread is missing"
                page = record_in(own, ThreadPage)
                count += len(page.expiries) - len(page.gone)
        return (
            None
            if count == summary.reply_count
            else "its count of replies disagrees with its thread"
        )

    async def _has_whole_text(self, record: MessageRecord) -> bool:
        key, seq = record.conversation, record.seq
        state = record_in(await self._note(streaming.state_key(key, seq)), StreamState)
        pieces = await self._notes(streaming.piece_keys(key, seq, state))
        size = sum(len(record_in(own, StreamPiece).text) for own in pieces)
        return size + len(state.tail) == state.size

    def _may_lack_commit(self, record: MessageRecord) -> bool:
        return may_lack_commit(record, is_encrypted=self._is_encrypted)

    async def _note(self, key: bytes) -> bytes | None:
        return (await self._store.notes([key]))[0]

    async def _notes(self, keys: Sequence[bytes]) -> Sequence[bytes | None]:
        return await self._store.notes(keys) if keys else ()
