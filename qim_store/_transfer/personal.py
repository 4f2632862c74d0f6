"""Imports what belongs to one user: their list, read positions and inbox state."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from qim_store._messenger.messages import accesses_of
from qim_store._model import inbox, notes, users
from qim_store._model.constants import INBOX_MAX_MARKED
from qim_store._model.records import INBOXES, ChatMarks, Codec, Inbox
from qim_store._pipeline.notes import change_note
from qim_store._pipeline.sharing import for_each
from qim_store._pipeline.stores import Stores
from qim_store._transfer.conversation import Conversation
from qim_store._transfer.report import Report

_STEP = 2_048
_USERS_AT_ONCE = 64
_MARKS = Codec(ChatMarks)
_Marked = tuple[bytes, int, ChatMarks]  # with its conversation and line

_LAST = "SELECT max(seq) FROM stored WHERE chat = ? AND imported"
_LAST_THROUGH = """
SELECT stored.seq FROM items INDEXED BY in_order CROSS JOIN stored USING (chat, message_id)
WHERE chat = ? AND rank <= ? AND {} <= ? AND imported ORDER BY rank DESC, line DESC LIMIT 1
"""
_FIRST_UNREAD = """
SELECT min(seq) FROM stored WHERE chat = ? AND counts AND seq > ? AND sender IS NOT ?
"""


async def enter_in_lists(stores: Stores, chats: Sequence[Conversation]) -> None:
    """Their heads must be durable: a list that names a missing conversation is damage."""
    listed = [c for c in chats if c.head.last_message_seq or c.head.membership_version]
    wanted: list[tuple[Conversation, int, int]] = []
    for chat in listed:
        wanted += _wanted_positions(chat)
        while len(wanted) >= _STEP:
            await _raise_positions(stores, wanted[-_STEP:])
            del wanted[-_STEP:]
    await _raise_positions(stores, wanted)
    joins = [(chat.key, everyone) for chat in listed if (everyone := chat.everyone())]
    if joins:
        await stores.sessions.update(joins=joins)


def _wanted_positions(chat: Conversation) -> list[tuple[Conversation, int, int]]:
    """Whoever has no read record has read it all, so no unread count has to scan through it."""
    (last,) = chat.db.execute(_LAST, (chat.id,)).fetchone()
    if last is None:
        return []
    wanted = dict.fromkeys(users.unpack(chat.everyone()), last)
    query = "SELECT user, through, by_seq FROM reads WHERE chat = ?"
    for name, through, by_seq in chat.db.execute(query, (chat.id,)):
        if by_seq and chat.keeps_seqs:
            seq = min(through, last)
        else:
            found = _LAST_THROUGH.format("rank" if by_seq else "at_ms")
            (seq,) = chat.db.execute(found, (chat.id, through, through)).fetchone() or (0,)
        if (user := chat.number(name)) in wanted:
            wanted[user] = seq
    return [(chat, user, seq) for user, seq in wanted.items() if seq]


async def _raise_positions(stores: Stores, wanted: Sequence[tuple[Conversation, int, int]]) -> None:
    if not wanted:
        return
    present = await stores.sessions.read_positions([(chat.key, user) for chat, user, _ in wanted])
    reads = []
    for (chat, user, seq), position in zip(wanted, present, strict=True):
        (unread,) = chat.db.execute(_FIRST_UNREAD, (chat.id, position, user)).fetchone()
        if position < seq and (unread is None or seq < unread):
            reads.append((chat.key, user, seq))
    if reads:
        await stores.sessions.update(reads=reads)


async def mark_inboxes(stores: Stores, chats: Sequence[Conversation], report: Report) -> None:
    by_user: dict[tuple[int, int], list[_Marked]] = defaultdict(list)
    for chat in chats:
        everyone, query = chat.everyone(), "SELECT user, line, marks FROM marks WHERE chat = ?"
        for name, line, marks in chat.db.execute(query, (chat.id,)):
            if users.contains(everyone, user := chat.number(name)):
                by_user[chat.tenant, user].append((chat.key, line, _MARKS.one(marks)))
            else:
                report.leave_out(line, "this user was never in the store's group")
    work = list(by_user.items())
    for start in range(0, len(work), _USERS_AT_ONCE):
        await for_each(partial(_mark_inbox, stores, report), work[start : start + _USERS_AT_ONCE])


async def _mark_inbox(
    stores: Stores, report: Report, work: tuple[tuple[int, int], list[_Marked]]
) -> None:
    """Unpinning leaves no trace, so a note keeps a rerun from pinning again."""
    ((tenant, user), marked), store = work, stores.messages
    done = await store.notes([notes.imported_marks_key(key, user) for key, _, _ in marked])
    if not (marked := [one for one, note in zip(marked, done, strict=True) if note is None]):
        return
    accesses, wanted = await accesses_of(store, user, [key for key, _, _ in marked]), {}
    for (key, _, marks), access in zip(marked, accesses, strict=True):
        own = inbox.changed(marks, access, {"hidden": marks.hidden_through is not None})
        if own != inbox.NO_MARKS:
            wanted[key] = own

    async def rule(before: Inbox) -> Inbox:
        marks = wanted | before.marks
        return Inbox(marks) if len(marks) <= INBOX_MAX_MARKED else before

    after = await change_note(store, notes.inbox_key(tenant, user), INBOXES, Inbox(), rule)
    if wanted.keys() <= after.marks.keys():
        await store.swap_notes(
            [(notes.imported_marks_key(k, user), None, b"1") for k, *_ in marked]
        )
    else:
        why = f"a user may mark {INBOX_MAX_MARKED:,} conversations at most"
        report.leave_out(marked[0][1], why, len(marked))
