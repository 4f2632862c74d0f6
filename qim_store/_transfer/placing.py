"""The rules of importing: from a conversation's state and its next items, one commit.

No marker says how far an import got, since one could disagree with the store after a crash.

- A message is known by its id, which stays on its tombstone too.
- A change of members is known by its place among the store's, as `matching` describes.
- A message is stored only once its conversation is in its users' lists, where erasure looks.
- Sequences only rise, so a message lands among the group's present members. Under "joined"
  history it is stored only if those are the members that it had in the file.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from qim_store._bulk.walking import StoredChange
from qim_store._model import ids, revising, users, visibility
from qim_store._model.constants import CONVERSATION_SEQ_LIMIT
from qim_store._model.records import Head, Imported, MessageRecord, Transition
from qim_store._transfer import matching, membership, times
from qim_store._transfer.drafts import Change, Draft
from qim_store._transfer.matching import Position
from qim_store._transfer.report import Report

_OTHER_MEMBERS = (
    "the group's members are not those who could see this message; import it into a new group"
)
_OTHER_HISTORY = "the group is in use, or has another history; use add_members or remove_members"
_JUMP_MAX = CONVERSATION_SEQ_LIMIT // 2  # which leaves room for later messages


class Row(Struct, frozen=True, gc=False):
    rank: int
    line: int
    item: Change | Draft
    is_stored: bool


class Source(Protocol):
    """One conversation of the file."""

    key: bytes
    changes: list[StoredChange]  # the store's
    members: bytes  # the store's
    keeps_seqs: bool  # each message in the store is the file's, at its seq in the file
    last_live_seq: int
    unlisted: bytes  # users whose lists may lack it

    def number(self, user: str) -> int: ...

    def replied_to(self, draft: Draft) -> bytes | None:
        """The id of the message in the file."""

    def stored_seq(self, message_id: bytes) -> int | None: ...

    def first_ms(self) -> int: ...


class Terms(Struct, frozen=True):
    now_ms: int
    seq_floor: int
    is_held: bool  # in the store
    was_held: bool  # in the file
    keep_unread: bool
    erased_ms: Mapping[str, int]  # when senders were erased


class Placement:
    """Nothing here counts unless the store accepts the commit."""

    def __init__(self, source: Source, position: Position, head: Head, terms: Terms) -> None:
        self._source = source
        self._terms = terms
        self._members = source.members
        self._last_seq = head.last_seq
        self._placed: dict[bytes, int] = {}
        self._newest: tuple[int, bytes] | None = None
        self.position = position
        self.head = head
        self.change: StoredChange | None = None
        self.messages: list[MessageRecord] = []
        self.report = Report()
        self.taken = 0
        self.leapt_to = 0  # the last sequence that the file gave beyond the next one
        self.awaits_lists = False
        self.is_finished = False

    def take(self, rows: Sequence[Row], *, is_last: bool) -> None:
        """As many as fit in a commit, which holds one change of members, before its messages."""
        for row in rows:
            if isinstance(row.item, Draft):
                self._take_message(row, row.item)
                if self.awaits_lists:
                    break
            elif self.change or self.messages:
                break
            else:
                self._take_change(row, row.item)
            self.taken += 1
        if self.taken:
            last = rows[self.taken - 1]
            self.position = replace(self.position, rank=last.rank, line=last.line)
        if is_last and not self.awaits_lists:
            self._finish()
        self.head = replace(self.head, last_seq=self._last_seq)
        if self._newest is not None:
            activity = max(self.head.activity, self._activity(*self._newest))
            self.head = replace(self.head, last_message_seq=self._last_seq, activity=activity)

    def _finish(self) -> None:
        self._create_if_missing()
        self.awaits_lists = self.head.importing and self._has_unlisted()
        self.is_finished = not self.awaits_lists
        # A file that stops short of the store's changes is not the one that was interrupted.
        if self.is_finished and self._is_importing_and_level():
            self.head = replace(self.head, importing=False)

    def _has_unlisted(self) -> bool:
        change = self.change
        return bool(self._source.unlisted or (change and change.transition.joined and change.users))

    def _stored(self) -> matching.Stored:
        return matching.Stored(self.head, self._source.changes, self._source.last_live_seq)

    def _is_importing_and_level(self) -> bool:
        return self.head.importing and self._stored().is_level(self.position)

    def _take_change(self, row: Row, change: Change) -> None:
        named = users.pack(*map(self._source.number, change.users))
        found = self._stored().match(self.position, change.joined, named)
        self.position = found.position
        self.report.counts["already_there"] += found.is_already_there
        if found.to_make:
            self._change(change, found.to_make)
        if found.is_left_out:
            self.report.leave_out(row.line, _OTHER_HISTORY)

    def _change(self, change: Change, changed: bytes) -> None:
        head, seq = self.head, self._next_seq(change.seq)
        activity = head.activity
        if change.joined and change.at_ms is not None:
            activity = self._activity(change.at_ms, b"")
        elif change.joined:
            activity = activity or self._activity(self._source.first_ms(), b"")
        self.change = StoredChange(Transition(seq, change.joined, activity), changed)
        self._members = membership.after(self._members, change.joined, changed)
        self.head = membership.head_after(head, self.change, users.count(self._members))
        self.report.counts["membership_changes"] += bool(changed)

    def _create_if_missing(self) -> None:
        if ids.is_group(self._source.key) and not self.head.membership_version:
            self._change(Change(None, None, True, []), b"")

    def _take_message(self, row: Row, draft: Draft) -> None:
        record, terms, counts = draft.record, self._terms, self.report.counts
        if row.is_stored:
            counts["already_there"] += 1
        # A hold that the file knows nothing of must not bring back what has expired.
        elif visibility.has_expired(record.expires_ms, terms.now_ms) and not (
            terms.is_held and terms.was_held
        ):
            counts["expired"] += 1
        elif not self._fits(draft):
            self.report.leave_out(row.line, _OTHER_MEMBERS)
        elif self._has_unlisted():
            self.awaits_lists = True
            if not self.head.activity:  # its place in those lists
                self.head = replace(self.head, activity=self._activity(record.created_ms, b""))
        else:
            self._create_if_missing()
            self.messages.append(self._record(draft))
            self._newest = max(self._newest or (0, b""), (record.created_ms, record.message_id))
            counts["messages"] += 1

    def _fits(self, draft: Draft) -> bool:
        if self._members == self.position.members:
            return True
        if not (self.head.shared_history or self._is_importing_and_level()):
            return False
        if draft.sender is None:
            return True
        # Erasure finds a user's messages through their groups.
        sender = self._source.number(draft.sender)
        return any(users.contains(change.users, sender) for change in self._source.changes)

    def _record(self, draft: Draft) -> MessageRecord:
        record, terms, number = draft.record, self._terms, self._source.number
        seq = self._next_seq(draft.seq)
        reply_to = self._reply_to(draft)
        self._placed[record.message_id] = seq
        counts = terms.keep_unread and bool(record.imported and record.imported.counts_as_unread)
        record = replace(
            record,
            conversation=self._source.key,
            seq=seq,
            sender=None if draft.sender is None else number(draft.sender),
            expires_ms=0 if terms.is_held else record.expires_ms,
            due_ms=record.expires_ms if terms.is_held else 0,
            membership_version=self.head.membership_version,
            counts_as_unread=counts,
            mentions=tuple(map(number, draft.mentions)),
            reply_to=reply_to,
        )
        is_erased = record.created_ms <= terms.erased_ms.get(draft.sender or "", -1)
        if not is_erased or terms.is_held or record.held or revising.is_erased(record):
            return record
        self.report.counts["erased"] += 1
        record = revising.erased(record)
        return replace(record, imported=Imported(record.revision, counts_as_unread=False))

    def _reply_to(self, draft: Draft) -> int | None:
        if draft.reply_to is None and draft.reply_to_id is None:
            return None
        if draft.reply_to is not None and not 0 < draft.reply_to < (draft.seq or 0):
            self.report.counts["replies_dropped"] += 1
            return None
        target = self._source.replied_to(draft)
        if target and (found := self._placed.get(target) or self._source.stored_seq(target)):
            return found
        # What it names may have expired. The number is harmless while it can name nothing else.
        keeps_seqs = self._source.keeps_seqs and not self.report.counts["renumbered"]
        if draft.reply_to is not None and keeps_seqs:
            return draft.reply_to
        self.report.counts["replies_dropped"] += 1
        return None

    def _next_seq(self, given: int | None) -> int:
        wanted = given if given and given <= _JUMP_MAX else 0
        self._last_seq = max(self._last_seq, self._terms.seq_floor) + 1
        if wanted > self._last_seq:
            self._last_seq = self.leapt_to = wanted
        self.report.counts["renumbered"] += given not in (None, self._last_seq)
        return self._last_seq

    def _activity(self, at_ms: int, tail: bytes) -> bytes:
        """From the time, since a given id may be anything. Live messages must sort above it."""
        return times.id_at(min(at_ms, self._terms.now_ms - 1), tail)
