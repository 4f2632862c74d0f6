"""Compares one conversation with the entries that were found for it, in both directions."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from msgspec import Struct

from qim_store._formats import ids, routing, users
from qim_store._formats.records import (
    EVENTS,
    GONE,
    MEMBERSHIP,
    MESSAGE,
    CommitEvent,
    Head,
    Kind,
    MessageRecord,
    State,
    decode_record,
)
from qim_store._rules import streaming
from qim_store._rules.views import MESSAGE_KINDS
from qim_store._runtime.tasks import for_each
from qim_store._storage import walking
from qim_store._storage.membership import Rosters
from qim_store._storage.stores import Stores
from qim_store._tools.audit import reading, rules
from qim_store._tools.audit.files import FileCheck
from qim_store._tools.audit.notes import NoteCheck
from qim_store._tools.audit.rules import (
    Defect,
    DefectKind,
    DueEvent,
    Oldest,
    Place,
    Report,
    Verdict,
)
from qim_store._tools.audit.spill import UNREADABLE, Spill
from qim_store._write.trimming import ProgressMark
from qim_store.contracts import OUTBOX
from qim_store.contracts.shard_state import PROGRESS_MARK_FACT

_SCAN_STEP = 256
_NAMES = {
    Kind.MESSAGE: "a message",
    Kind.EDIT: "an edit",
    Kind.RECALL: "a recall",
    Kind.MEMBERSHIP: "a change of members",
    Kind.REACTION: "a change of reactions",
    Kind.STREAM: "more of a stream's text",
    Kind.SETTINGS: "a change of settings",
    Kind.ROLE: "a change of roles",
    Kind.BLOCK: "a block or its end",
    Kind.HIDE: "a hiding of messages",
    Kind.CLEAR: "a clearing of history",
    Kind.DELETION: "a conversation's deletion",
    Kind.RETENTION: "a change of expiries",
}


MailboxListener = Callable[[Defect, bytes], None]


class Audit(Struct, frozen=True):
    """What the passes of one audit share."""

    stores: Stores
    now_ms: Callable[[], int]
    spill: Spill
    rosters: Rosters
    report: Report
    live_epoch: int
    notes: NoteCheck
    files: FileCheck
    on_mailboxes: MailboxListener | None = None

    def found_in(self, owners: bytes, defect: Defect) -> None:
        """Report a defect that the mailboxes of all these packed users have."""
        self.report.add(defect, users.count(owners))
        if self.on_mailboxes is not None:
            self.on_mailboxes(defect, owners)


class Comparison:
    """`due` is the head as read before the mailboxes, and `head` as read after them."""

    def __init__(self, audit: Audit, key: bytes, due: Head, head: Head | None) -> None:
        self._audit = audit
        self._key = key
        self._due = due
        self._head = head
        self._missing = _MissingEntries(audit, key)
        self._waiting: dict[bytes, set[int]] = defaultdict(set)  # event id: streams it waits in
        self._revisions: dict[int, set[bytes]] = defaultdict(set)  # seq: event ids of its revisions
        self._delivered: dict[bytes, Kind] = {}  # the current message's revisions that have entries
        self._changes: set[int] = set()  # seqs of the changes of members that were found
        self._rosters = {head.membership_version} if head else set()  # and of those referred to

    async def run(self) -> None:
        if self._audit.report.pending:
            for event_id, stream, seq, kind in await self._audit.spill.waiting(self._key):
                self._waiting[event_id].add(stream)
                self._note(Kind(kind), seq, event_id)
        async with aclosing(self._messages()) as messages:
            record, has_entries = await anext(messages, None), False
            async with aclosing(self._audit.spill.by_payload(self._key)) as by_payload:
                async for payload, holders in by_payload:
                    event = EVENTS.one(payload)
                    while record is not None and record.seq > event.seq:
                        await self._finish_message(record, has_entries)
                        record, has_entries = await anext(messages, None), False
                    own = record if record is not None and record.seq == event.seq else None
                    has_entries |= await self._check(event, holders, own)
            while record is not None:
                await self._finish_message(record, has_entries)
                record, has_entries = await anext(messages, None), False
        if self._head is not None:
            await self._audit.notes.of_head(self._key, self._head)
        imported = self._head.imported_changes if self._head else ()
        for seq in self._rosters - self._changes:
            if 0 < seq <= self._due.last_seq and not any(a <= seq <= b for a, b in imported):
                await self._check_undelivered_change(seq)

    async def _messages(self) -> AsyncGenerator[MessageRecord, None]:
        store, before = self._audit.stores.messages, self._head.last_seq + 1 if self._head else 0
        steps = walking.scan(store, self._key, 0, before, newest_first=True, step=_SCAN_STEP)
        async for records in steps:
            self._audit.report.messages += len(records)
            await self._audit.notes.of_messages(self._key, records)
            await self._audit.files.of_messages(records)
            for record in records:
                yield record

    async def _check(
        self, event: CommitEvent, holders: bytes, record: MessageRecord | None
    ) -> bool:
        """Check the entries of one event. Returns whether the event is the sending of `record`."""
        if why := await self._why_orphaned(event, record):
            self._found(DefectKind.ORPHAN_ENTRY, why, event, holders)
            return False
        self._note(event.kind, event.seq, event.event_id)
        if record is not None and event.kind in (Kind.EDIT, Kind.RECALL):
            self._delivered[event.event_id] = event.kind
        if event.kind not in (Kind.DELETION, Kind.RETENTION):  # theirs only means "from the start"
            self._rosters.add(event.previous_roster)
        own = record if event.kind is MESSAGE else None
        if own is not None:
            audience = allowed = await self._members(own)
        else:
            audience = allowed = await reading.audience_of(self._audit.rosters, event)
        if event.kind is Kind.REACTION:
            if event.changed is None:
                audience, allowed = rules.reaction_audience(audience, event.actor, record)
        elif self._head and self._head.mention_only and rules.is_for_the_mentioned(event):
            audience, allowed = rules.mention_only_audience(audience, event.actor, record)
        if holders != audience:
            if strays := users.difference(holders, allowed):
                self._found(DefectKind.STRAY_ENTRY, "it was not meant for this user", event, strays)
            if event.version <= self._due.version:
                is_revision = event.kind not in (MESSAGE, MEMBERSHIP)
                what = _NAMES[event.kind]
                missing = DueEvent(what, event.seq, event.event_id, event.version, is_revision)
                await self._check_missing(missing, users.difference(audience, holders))
        return own is not None

    async def _why_orphaned(self, event: CommitEvent, record: MessageRecord | None) -> str | None:
        head, now_ms = self._head, self._audit.now_ms()
        is_absent = head is not None and record is None and event.kind in MESSAGE_KINDS
        if is_absent and rules.why_orphaned(event, head, record, now_ms):
            # A deletion or a new policy may have taken the message since the head was read.
            (head,) = await self._audit.stores.messages.heads([self._key])
        if why := rules.why_orphaned(event, head, record, now_ms):
            return why
        is_lost = await reading.unstored_changes(self._audit.stores.messages, [event])
        return rules.NO_SUCH_CHANGE if is_lost else None

    async def _finish_message(self, record: MessageRecord, has_entries: bool) -> None:
        """Check a message, once all the entries at its sequence have been seen."""
        self._rosters.add(record.membership_version)
        revisions = len(self._revisions.pop(record.seq, ()))
        if self._delivered:
            if why := rules.why_stale(record, self._delivered.values(), self._audit.now_ms()):
                where = self._key, record.seq, record.message_id
                self._audit.report.add(Defect(DefectKind.STALE_MESSAGE, why, None, None, *where))
            self._delivered.clear()
        if record.seq > self._due.last_seq:
            return
        if record.imported is not None:
            revisions += record.imported.revision
        elif not has_entries:
            missing = DueEvent(_NAMES[MESSAGE], record.seq, record.message_id)
            audience = await self._members(record)
            if self._head and self._head.mention_only:
                audience, _ = rules.mention_only_audience(audience, record.sender, record)
            await self._check_missing(missing, audience)
        head = self._head or Head()
        if record.seq <= head.deleted_seq:  # its erasure is a revision that has no event
            return
        # With shared history, an author who has left is not told of a deletion or an ending.
        is_told = not (head.shared_history and record.state is State.DELETED)
        has_ending = streaming.has_ended(record) and record.state not in GONE
        due = record.revision + (has_ending and not head.shared_history)
        due -= rules.may_lack_commit(record, is_encrypted=self._audit.stores.is_encrypted)
        if revisions < due and record.sender is not None and is_told:
            await self._check_undelivered_revisions(
                record, users.pack(record.sender), due - revisions
            )

    async def _check_undelivered_revisions(
        self, record: MessageRecord, author: bytes, lacking: int
    ) -> None:
        """Check the author's mailbox only, since who else was due the revisions is not stored."""
        missing = DueEvent("an edit or recall", record.seq, is_revision=True)
        holes, _ = await self._missing.split_by_doubt(missing, author)
        if holes:
            (head,) = await self._audit.stores.messages.heads([self._key])
            # Any commit since the audit began may be a revision that is not due yet.
            if head and lacking > head.version - self._due.version:
                await self._missing.judge(missing, author)

    async def _check_undelivered_change(self, seq: int) -> None:
        """Check those who joined or left. They are due the event, however large the group."""
        rosters = self._audit.rosters
        before = await rosters.at(self._key, seq - 1) if seq > 1 else b""
        after = await rosters.at(self._key, seq)
        changed = users.difference(after, before) or users.difference(before, after)
        await self._missing.judge(DueEvent(_NAMES[MEMBERSHIP], seq), changed)

    async def _check_missing(self, missing: DueEvent, lacking: bytes) -> None:
        if streams := self._waiting.get(missing.event_id or b""):
            if OUTBOX in streams:
                return
            shards = self._audit.stores.mailboxes.shards
            split = routing.split_by_shard(ids.tenant_of(self._key), lacking, shards)
            lacking = users.normalize(b"".join(own for shard, own in split if shard not in streams))
        if lacking:
            await self._missing.judge(missing, lacking)

    async def _members(self, record: MessageRecord) -> bytes:
        if ids.is_group(self._key):
            return await self._audit.rosters.at(self._key, record.membership_version)
        return ids.packed_participants(self._key)

    def _note(self, kind: Kind, seq: int, event_id: bytes) -> None:
        if kind is MEMBERSHIP:
            self._changes.add(seq)
        elif kind in (Kind.EDIT, Kind.RECALL):
            self._revisions[seq].add(event_id)

    def _found(self, kind: DefectKind, why: str, event: CommitEvent, holders: bytes) -> None:
        count = users.count(holders)
        others = f"; {count - 1:,} more have the same" if count > 1 else ""
        detail = f"this mailbox has an entry for {_NAMES[event.kind]}, but {why}{others}"
        where = users.unpack(holders)[0], self._key, event.seq, event.event_id
        self._audit.found_in(holders, Defect(kind, detail, None, *where))


class _MissingEntries:
    """Decides whether users who lack an event lost it or trimmed it.

    It serves one conversation, whose messages and changes of members must come newest first.
    """

    def __init__(self, audit: Audit, key: bytes) -> None:
        self._audit = audit
        self._key = key
        self._tenant = ids.tenant_of(key)
        self._boundaries: dict[int, int] = {}
        self._oldest: dict[int, Oldest] | None = None
        # A user who trimmed an event trimmed all older ones, so those need no check for that user.
        self._trimmed = {Verdict.TRIMMED: b"", Verdict.PRESUMED_TRIMMED: b""}

    async def judge(self, missing: DueEvent, lacking: bytes) -> None:
        """`lacking` is packed users who were due the event, and don't have it."""
        is_in_order = missing.event_id is not None and not missing.is_revision
        if is_in_order:
            for verdict, past in self._trimmed.items():
                rest = users.difference(lacking, past) if past else lacking
                self._count_trimmed(verdict, users.count(lacking) - users.count(rest))
                lacking = rest
        if not lacking:
            return
        holes, doubtful = await self.split_by_doubt(missing, lacking)
        verdicts = {Verdict.LOST: holes, Verdict.TRIMMED: [], Verdict.PRESUMED_TRIMMED: []}
        split = routing.split_by_shard(self._tenant, doubtful, self._audit.stores.mailboxes.shards)
        places = await for_each(lambda part: self._place(missing, part[0]), split)
        for (_, packed), place in zip(split, places, strict=True):
            for user in users.unpack(packed):
                verdict = rules.verdict(place, self._boundaries[user], self._audit.live_epoch)
                verdicts[verdict].append(user)
        if lost := verdicts.pop(Verdict.LOST):
            self._report_lost(missing, lost)
        for verdict, own in verdicts.items():
            self._count_trimmed(verdict, len(own))
            if own and is_in_order:
                self._trimmed[verdict] = users.union(self._trimmed[verdict], users.pack(*own))

    async def split_by_doubt(self, missing: DueEvent, lacking: bytes) -> tuple[list[int], bytes]:
        """Returns the users who can't have trimmed the event, and the packed users who may have."""
        spill, boundaries, everyone = self._audit.spill, self._boundaries, users.unpack(lacking)
        if unknown := [user for user in everyone if user not in boundaries]:
            found = await spill.boundaries(self._tenant, unknown)
            boundaries.update(zip(unknown, found, strict=True))
        if self._oldest is None and any(boundaries[user] for user in everyone):
            self._oldest = await spill.oldest(self._key)
        oldest, holes, doubtful = self._oldest or {}, list[int](), list[int]()
        for user in everyone:
            if boundaries[user] != UNREADABLE:  # an unreadable one is reported as damage
                is_hole = rules.is_hole(missing, boundaries[user], oldest.get(user))
                (holes if is_hole else doubtful).append(user)
        return holes, users.pack(*doubtful)

    async def _place(self, missing: DueEvent, shard: int) -> Place:
        audit, event_id = self._audit, missing.event_id
        if event_id is None:
            return Place()
        if (place := await audit.spill.place(event_id, shard)).at is not None:
            return place
        if (at := await reading.position_in(audit.stores.mailboxes, shard, event_id)) is not None:
            return Place(at=at)
        # An inline write leaves no progress, so there its absence proves nothing.
        if not audit.stores.may_write_inline() and rules.is_remembered(event_id, 0, audit.now_ms()):
            # Read after the progress, so it is at least as new as any forgetting that hid it.
            mark = await audit.stores.registry.fact(PROGRESS_MARK_FACT)
            forgetting_ms = 0 if mark is None else decode_record(mark, ProgressMark).at_ms
            if rules.is_remembered(event_id, forgetting_ms, audit.now_ms()):
                return rules.NEVER_ARRIVED
        return place

    def _count_trimmed(self, verdict: Verdict, count: int) -> None:
        report = self._audit.report
        report.trimmed += count
        report.presumed_trimmed += count if verdict is Verdict.PRESUMED_TRIMMED else 0

    def _report_lost(self, missing: DueEvent, lost: list[int]) -> None:
        others = f"; nor is it in {len(lost) - 1:,} more" if len(lost) > 1 else ""
        detail = f"{missing.what} is not in this mailbox, and was not trimmed{others}"
        where = self._tenant, lost[0], self._key, missing.seq, missing.event_id
        self._audit.found_in(users.pack(*lost), Defect(DefectKind.MISSING_ENTRY, detail, *where))
