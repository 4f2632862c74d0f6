"""What the audit takes for a defect, and its report of those that it found. No I/O."""

from collections import Counter
from collections.abc import Collection, Sequence
from enum import Enum, StrEnum, auto
from typing import Any

from msgspec import Struct, field
from msgspec.structs import asdict

from qim_store._base.constants import (
    CONVERSATION_SEQ_LIMIT,
    DISPATCH_PROGRESS_RETENTION_MILLIS,
    ID_LIMIT,
)
from qim_store._base.errors import CorruptEntry
from qim_store._formats import ids, users
from qim_store._formats.hlc import issued_ms
from qim_store._formats.records import (
    EVENTS,
    HOLD,
    MEMBERSHIP,
    NOTES,
    READ,
    CommitEvent,
    Head,
    Kind,
    MessageRecord,
)
from qim_store._rules import revising, streaming
from qim_store._rules.views import MESSAGE_KINDS
from qim_store.contracts.mailbox_types import MailboxEntry

GRACE_MS = 60_000
CLOCK_SKEW_MS = 60_000  # allowed between any two of the store's processes, and the audit
EXAMPLES_OF_A_KIND = 10


class DefectKind(StrEnum):
    MISSING_ENTRY = "missing_entry"
    DUPLICATE_ENTRY = "duplicate_entry"
    OUT_OF_ORDER = "out_of_order"
    STRAY_ENTRY = "stray_entry"
    ORPHAN_ENTRY = "orphan_entry"
    STALE_MESSAGE = "stale_message"
    BAD_POSITION = "bad_position"
    BAD_NOTE = "bad_note"
    BAD_FILE = "bad_file"
    STUCK_COMMIT = "stuck_commit"
    STUCK_STAGE = "stuck_stage"
    DAMAGE = "damage"


class Defect(Struct, frozen=True):
    kind: DefectKind
    detail: str
    tenant: int | None = None
    user: int | None = None
    conversation: bytes | None = None
    seq: int | None = None
    event_id: bytes | None = None

    def tenant_id(self) -> int | None:
        key = self.conversation
        return ids.tenant_of(key) if key and self.tenant is None else self.tenant

    def to_dict(self) -> dict[str, Any]:
        key, tenant = self.conversation, self.tenant_id()
        return {
            "kind": self.kind.value,
            "tenant": None if tenant is None else str(tenant),
            "user": None if self.user is None else str(self.user),
            "conversation_id": key and ids.conversation_id(key),
            "seq": self.seq,
            "trace_id": self.event_id and self.event_id.hex(),
            "detail": self.detail,
        }


class Report(Struct):
    conversations: int = 0
    messages: int = 0
    files: int = 0  # counted once for each message that has it
    mailboxes: int = 0
    entries: int = 0
    pending: int = 0  # events on their way
    trimmed: int = 0  # entries that were due, and lie below their mailboxes' trim boundaries
    presumed_trimmed: int = 0  # those of them for which that is not proven
    defects: Counter[DefectKind] = field(default_factory=Counter)
    examples: list[Defect] = []

    @property
    def ok(self) -> bool:
        return not self.defects

    def add(self, defect: Defect, count: int = 1) -> None:
        """`defect` stands for `count` that are alike."""
        if sum(shown.kind is defect.kind for shown in self.examples) < EXAMPLES_OF_A_KIND:
            self.examples.append(defect)
        self.defects[defect.kind] += count

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            **asdict(self),
            "defects": {kind.value: count for kind, count in self.defects.items()},
            "examples": [defect.to_dict() for defect in self.examples],
        }


class DueEvent(Struct, frozen=True, gc=False):
    """A committed event that mailboxes should have. Its id and version may be unknown."""

    what: str
    seq: int
    event_id: bytes | None = None
    version: int | None = None
    is_revision: bool = False  # it came at some unknown time after the message at `seq`


class Oldest(Struct, frozen=True, gc=False):
    """The oldest entry that a user's mailbox still has of one conversation."""

    version: int
    seq: int | None  # of a message or a change of members


class Place(Struct, frozen=True, gc=False):
    """Where an event lies in a shard: exactly at `at`, or else somewhere above `above`."""

    at: int | None = None
    above: int = 0


NO_SUCH_CHANGE = "the group has no such change of members"
NEVER_ARRIVED = Place(above=ID_LIMIT)  # it never came to the shard


class Verdict(Enum):
    LOST = auto()
    TRIMMED = auto()
    PRESUMED_TRIMMED = auto()


def check_mailbox(
    tenant: int, user: int, entries: Sequence[MailboxEntry]
) -> tuple[list[tuple[MailboxEntry, CommitEvent]], list[CommitEvent], list[Defect]]:
    """Returns a mailbox's sound commits, its other events, and the defects that it shows alone."""
    sound, others, defects = [], [], []
    seen: set[bytes] = set()
    versions: dict[bytes, int] = {}

    def found(kind: DefectKind, detail: str, event: CommitEvent) -> None:
        where = tenant, user, event.conversation, event.seq, event.event_id
        defects.append(Defect(kind, f"the entry at {entry.mailbox_seq} {detail}", *where))

    for entry in entries:
        if (event := _event_in(entry.payload)) is None:
            detail = f"the entry at {entry.mailbox_seq} is not an event"
            defects.append(Defect(DefectKind.DAMAGE, detail, tenant, user))
        elif (home := ids.tenant_of(event.conversation)) != tenant:
            found(DefectKind.STRAY_ENTRY, f"belongs to tenant {home}", event)
        elif event.event_id in seen:
            found(DefectKind.DUPLICATE_ENTRY, "repeats an earlier one", event)
        else:
            seen.add(event.event_id)
            if event.kind in (READ, Kind.INBOX):
                if event.actor != user:
                    found(DefectKind.STRAY_ENTRY, "is another user's own state", event)
                others.append(event)
                continue
            if event.kind is Kind.RECEIPT:  # it is no commit, and its audience is not kept
                key = event.conversation
                if not (ids.is_group(key) or user in ids.participants(key)):
                    found(DefectKind.STRAY_ENTRY, "is a receipt from others' direct chat", event)
                others.append(event)
                continue
            if event.version < versions.get(event.conversation, 0):
                found(DefectKind.OUT_OF_ORDER, "follows one that was committed later", event)
            elif event.version and event.version == versions.get(event.conversation):
                why = "has the version of an earlier one, which history has therefore lost"
                found(DefectKind.ORPHAN_ENTRY, why, event)
            versions[event.conversation] = event.version
            sound.append((entry, event))
    return sound, others, defects


def _event_in(payload: bytes) -> CommitEvent | None:
    try:
        event = EVENTS.one(payload)
    except CorruptEntry:
        return None
    numbers = event.seq | event.version | event.audience_version | event.previous_membership_version
    is_sound = (
        event.kind not in (HOLD, NOTES)
        and len(event.conversation) == 24
        and len(event.event_id) == 16
        and 0 <= numbers < CONVERSATION_SEQ_LIMIT
        and not len(event.changed or b"") % 8
    )
    return event if is_sound else None


def why_orphaned(
    event: CommitEvent, head: Head | None, record: MessageRecord | None, now_ms: int
) -> str | None:
    """Why an entry matches no commit, or None. Read `head` and `record` after the entry."""
    if head is None:
        return "its conversation does not exist"
    if event.kind is MEMBERSHIP:
        if record is not None or event.seq > head.membership_version:
            return NO_SUCH_CHANGE
    elif event.kind not in MESSAGE_KINDS:
        if event.kind is Kind.DELETION and event.seq > head.deleted_seq:
            return "its conversation is not deleted"
    elif record is None:
        is_removed = event.seq <= max(head.deleted_seq, head.retimed_seq)
        if not is_removed and not 0 < event.expires_ms <= now_ms + CLOCK_SKEW_MS:
            return "its message is missing"
    elif record.message_id != (event.message_id or event.event_id):
        return f"the message at its sequence is another, {record.message_id.hex()}"
    rosters = max(event.audience_version, event.previous_roster)
    if event.version > head.version or rosters > head.membership_version:
        return "its conversation has not reached it"
    return None


def why_stale(record: MessageRecord, revisions: Collection[Kind], now_ms: int) -> str | None:
    """Why a message is older than its entries show, or None.

    `revisions` has the kind of each edit or recall whose entry was read before `record`.
    """
    if 0 < record.expires_ms <= now_ms + CLOCK_SKEW_MS:  # an archive's older copy may outlast it
        return None
    # Each raised it by one, but for the edit that ends a stream.
    if len(revisions) > record.revision + streaming.has_ended(record):
        return f"it is at revision {record.revision}, but mailboxes show {len(revisions)} or later"
    if Kind.RECALL in revisions and (record.body_size or record.body):
        return "it has a body, but mailboxes show that it was recalled"
    return None


def may_lack_commit(record: MessageRecord, *, is_encrypted: bool) -> bool:
    """Whether the message may be a tombstone only because its key was destroyed.

    That is how an older copy of a store shows an erasure. No event or note there tells of it.
    """
    return is_encrypted and revising.is_erased(record)


def mention_only_audience(
    members: bytes, sender: int | None, record: MessageRecord | None
) -> tuple[bytes, bytes]:
    """For an event that went only to those mentioned: who is due it, and who may have it.

    An entry doesn't list them, and an edit or a recall may have replaced the record's mentions.
    """
    is_as_sent = record is not None and not record.revision
    named = [
        *(record.mentions if record and is_as_sent else ()),
        *(() if sender is None else (sender,)),
    ]
    due = users.intersection(members, users.pack(*named))
    return due, due if is_as_sent else members


def is_for_the_mentioned(entry: CommitEvent) -> bool:
    """Whether an entry of a mention_only group had a list of users, which fanout took off it."""
    return entry.kind in MESSAGE_KINDS and (entry.changed is None or not entry.audience_version)


def reaction_audience(
    members: bytes, reactor: int | None, record: MessageRecord | None
) -> tuple[bytes, bytes]:
    """For a reaction that went only to the two concerned: who is due it, and who may have it."""
    named = (user for user in (reactor, record.sender if record else None) if user is not None)
    due = users.intersection(members, users.pack(*named))
    return due, due if record else members


def is_hole(event: DueEvent, boundary: int, oldest: Oldest | None) -> bool:
    """Whether trimming, which takes the oldest entries first, can't explain a missing event."""
    if not boundary:
        return True
    if oldest is None:
        return False
    if event.version is not None:
        return oldest.version < event.version
    return oldest.seq is not None and oldest.seq < event.seq + event.is_revision


def verdict(place: Place, boundary: int, live_epoch: int) -> Verdict:
    epoch = ids.split_mailbox_seq(place.at or place.above)[0]
    if ids.split_mailbox_seq(boundary)[0] < epoch < live_epoch:
        return Verdict.PRESUMED_TRIMMED  # shards that a migration merged have no common order
    if place.at is not None:
        return Verdict.TRIMMED if place.at <= boundary else Verdict.LOST
    return Verdict.LOST if place.above >= boundary else Verdict.PRESUMED_TRIMMED


def is_remembered(event_id: bytes, forgetting_ms: int, now_ms: int) -> bool:
    """Whether each shard that got the event still has its dispatch progress.

    No shard has forgotten a dispatch that came after `forgetting_ms`.
    """
    horizon_ms = max(forgetting_ms, now_ms - DISPATCH_PROGRESS_RETENTION_MILLIS)
    return issued_ms(event_id) > horizon_ms + CLOCK_SKEW_MS


def overdue_s(event: CommitEvent, now_ms: int, grace_ms: int) -> float | None:
    """The event's age, if it should not be waiting any more."""
    age_ms = now_ms - issued_ms(event.event_id)
    return age_ms / 1000 if age_ms > grace_ms else None
