"""Deleting a conversation. One commit hides all of it, and later ones erase its messages."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from qim_store._base.errors import PermissionDenied
from qim_store._base.results import Role
from qim_store._formats.ids import is_group
from qim_store._formats.records import CommitEvent, Head, Kind, MessageRecord
from qim_store._rules import dispatching, roles, streaming, visibility
from qim_store._rules.commands import Change, Found, Needs, Plan, Planning, announced
from qim_store._rules.retention import rewriting
from qim_store._rules.revising import erased
from qim_store._rules.visibility import NO_HEAD

_LONG_AGO_MS = 1


def head_of_lost(key: bytes) -> Head:
    """What a repair stores for a conversation that lists have, and history has lost."""
    return Head(last_seq=1, deleted_seq=1, erased_seq=1, is_deleted=is_group(key))


def is_lost(key: bytes, head: Head) -> bool:
    """Whether it has only that head. Its str or UUID ids may then be lost too."""
    return bool(head.erased_seq) and replace(head, version=0, last_seq=1) == head_of_lost(key)


class DeleteConversation(Change):
    actor: int | None
    # No message through this is held by its class. None only asks whether the rest would pass.
    checked_seq: int | None
    not_after_ms: int = 0

    def needs(self) -> Needs:
        return Needs(transitions_of=self.actor)

    def users_named(self) -> Iterable[int | None]:
        return (self.actor,)

    def plan(self, planning: Planning, found: Found) -> Plan:
        conversation, actor = self.conversation, self.actor
        if found.head is not None and found.head.is_deleted and actor in (None, found.head.owner):
            return None, None
        head = visibility.existing(conversation, found.head)
        roles.check_actor(conversation, found, actor, Role.OWNER, "delete it")
        if head.importing:
            raise visibility.half_imported(conversation)
        is_group = head.membership_version > 0
        if not is_group and head.last_message_seq <= head.deleted_seq and head.info is None:
            return None, None
        if planning.is_held(conversation, head):
            raise is_held()
        if self.checked_seq is None:
            return None, None
        planning.check_deadline(self.not_after_ms)
        if head.last_held_seq > self.checked_seq:
            raise is_held()
        for seq, _ in head.streams:
            head = streaming.dropped(found.notes, conversation, head, seq)
        seq = head.last_seq
        after = deleted(head, seq, planning.now_ms)
        everyone = dispatching.with_former_members(head)
        return announced(
            planning, conversation, after, Kind.DELETION, actor, seq=seq, **everyone
        ), None


class EraseDeleted(Change):
    """Erase all of a deleted conversation's messages through a sequence, and let them expire."""

    seqs: Sequence[int]
    through_seq: int

    def needs(self) -> Needs:
        return Needs(messages=self.seqs)

    def plan(self, planning: Planning, found: Found) -> Plan:
        conversation, head = self.conversation, found.head or NO_HEAD
        if not head.erased_seq < self.through_seq <= head.deleted_seq:
            return None, None
        messages = list(map(remains_of, filter(None, found.messages)))
        after = replace(head, erased_seq=self.through_seq)
        return rewriting(planning, conversation, after, messages), None


def deleted(head: Head, seq: int, at_ms: int) -> Head:
    """The head once its conversation is deleted, with the messages through `seq`."""
    return replace(
        head,
        is_deleted=head.membership_version > 0,
        deleted_seq=seq,
        deleted_ms=max(at_ms, head.deleted_ms),
        info=None,
        first_settings=b"",
    )


def remains_of(message: MessageRecord) -> MessageRecord:
    """What is stored in place of a deleted conversation's message, until the backend drops it."""
    return replace(erased(message), expires_ms=_LONG_AGO_MS, due_ms=0, held=False)


def is_held() -> PermissionDenied:
    return PermissionDenied(
        "this conversation, or a message in it, is under a compliance hold, so it can't be deleted"
    )


def removes(head: Head, entry: CommitEvent) -> bool:
    """Whether a deletion has taken this event out of mailboxes and the feed of changes."""
    if entry.kind is Kind.DELETION:
        return entry.seq < head.deleted_seq
    return head.is_deleted or 0 < entry.seq <= head.deleted_seq
