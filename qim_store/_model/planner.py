"""The rules of committing: from a command and a conversation's state, what to store.

Nothing here is final until the store accepts the Commit. If another writer got in first, the
caller loads the state again and plans afresh.
"""

from collections.abc import Callable, Sequence

from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from qim_store._model import ids, users, visibility
from qim_store._model.commands import ChangeMembers, CreateGroup, Revise, Send
from qim_store._model.commit import Commit
from qim_store._model.constants import GROUP_MAX_MEMBERS, MEMBERSHIP_BROADCAST_MAX
from qim_store._model.errors import (
    Conflict,
    NotFound,
    PayloadTooLarge,
    PermissionDenied,
    QimError,
    Unavailable,
)
from qim_store._model.records import (
    MESSAGE,
    Claim,
    CommitEvent,
    Head,
    Kind,
    MessageRecord,
    State,
    Transition,
)


class Sent(Struct, frozen=True, gc=False):
    message_id: bytes
    seq: int
    duplicate: bool


Outcome = Sent | MessageRecord | QimError | None
Plan = tuple[Commit | None, Sequence[Outcome]]


class Planner:
    """Plans one round, in which each conversation has a run of sends or one other command."""

    def __init__(
        self,
        now_ms: int,
        dedup_window_ms: int,
        next_id: Callable[[], bytes],
        claims: dict[bytes, Claim | None],
        seq_floor: int,
    ) -> None:
        self._seq_floor = seq_floor
        self._now_ms = now_ms
        self._claims_expire_ms = now_ms + dedup_window_ms
        self._next_id = next_id
        self._claims = claims

    def sends(
        self, conversation: bytes, head: Head | None, sends: Sequence[Send], members: bytes
    ) -> Plan:
        """`members` is packed, and holds at least those of the senders who are members now."""
        missing = head is None and ids.is_group(conversation)
        head = head or visibility.NO_HEAD
        now_ms, audience = self._now_ms, head.membership_version
        version, seq, activity = head.version, head.last_seq, head.activity
        if seq < self._seq_floor:
            seq = self._seq_floor
        outcomes: list[Outcome] = []
        events, messages, claims = [], [], {}
        for send in sends:
            held = self._claims[send.claim_key]
            if held is not None and held.expires_ms <= now_ms:
                held = None
            # A retry is answered before membership is checked: its sender may have left since.
            if held is not None and (answer := _answer_retry(send, held)) is not None:
                outcomes.append(answer)
                continue
            if missing:
                outcomes.append(visibility.no_such_group(conversation))
                continue
            if send.sender is not None and not users.contains(members, send.sender):
                outcomes.append(visibility.not_a_member(send.sender, conversation))
                continue
            message_id = self._next_id() if held is None else held.message_id
            version, seq = version + 1, seq + 1
            if message_id > activity:
                activity = message_id
            message = _new_message(send, seq, message_id, now_ms, audience)
            messages.append(message)
            events.append(_message_event(MESSAGE, message_id, version, message, audience))
            claims[send.claim_key] = self._claims[send.claim_key] = Claim(
                conversation, send.fingerprint, message_id, seq, self._claims_expire_ms
            )
            outcomes.append(Sent(message_id, seq, False))
        if not events:
            return None, outcomes
        after = replace(
            head, version=version, last_seq=seq, last_message_seq=seq, activity=activity
        )
        return Commit(conversation, head.version, after, events, messages, claims), outcomes

    def revise(
        self, command: Revise, access: visibility.Access, target: MessageRecord | None
    ) -> Plan:
        self._check_deadline(command)
        if command.body is not None and not access.is_member:
            raise visibility.not_a_member(command.user, command.conversation)
        if (
            target is None
            or not access.sees(command.seq)
            or visibility.has_expired(target.expires_ms, self._now_ms)
        ):
            name = ids.conversation_id(command.conversation)
            raise NotFound(f"user {command.user} sees no message {command.seq} in {name}")
        if target.sender != command.user:
            raise PermissionDenied("only its author may edit or recall a message")
        if command.body is None:
            if target.state is State.RECALLED:
                return None, [None]
            kind, revised = Kind.RECALL, _recalled(target)
        else:
            kind, revised = Kind.EDIT, _edited(target, command, command.body, self._now_ms)
        head = access.head
        audience = head.membership_version if head.shared_history else target.membership_version
        after = replace(head, version=head.version + 1)
        event = _message_event(kind, self._next_id(), after.version, revised, audience)
        return Commit(command.conversation, head.version, after, [event], [revised], {}), [revised]

    def create_group(self, command: CreateGroup, head: Head | None) -> Plan:
        origin = blake3(bytes([command.shared_history]) + command.users).digest(16)
        if head is None:
            empty = Head(shared_history=command.shared_history, origin=origin, owner=command.actor)
            return self._transition(command, empty, command.users, joined=True)
        if (head.origin, head.owner) != (origin, command.actor):
            raise Conflict(
                f"group {ids.group_id_of(command.conversation)} was created with other members, "
                "another actor or another history mode; use add_members and remove_members to "
                "change it"
            )
        return None, [None]

    def change_members(self, command: ChangeMembers, head: Head, members: bytes) -> Plan:
        self._check_deadline(command)
        _check_actor(command, head, members)
        select = users.difference if command.joining else users.intersection
        if changed := select(command.users, members):
            return self._transition(command, head, changed, joined=command.joining)
        return None, [None]

    def _check_deadline(self, command: Revise | ChangeMembers) -> None:
        """A writer that wakes from a stall must not undo what its caller has done since.

        If it stalls after this, a later change has replaced the head, and it plans again.
        """
        if 0 < command.not_after_ms < self._now_ms:
            raise Unavailable("this change waited too long, and was not made; try again")

    def _transition(
        self, command: CreateGroup | ChangeMembers, head: Head, changed: bytes, *, joined: bool
    ) -> Plan:
        conversation = command.conversation
        count = head.member_count + (users.count(changed) if joined else -users.count(changed))
        if count > GROUP_MAX_MEMBERS:
            raise PayloadTooLarge(
                f"the group would have {count:,} members; the limit is {GROUP_MAX_MEMBERS:,}"
            )
        event_id, seq = self._next_id(), max(head.last_seq, self._seq_floor) + 1
        after = replace(
            head, version=head.version + 1, last_seq=seq, membership_version=seq, member_count=count
        )
        tell_all = max(count, head.member_count) <= MEMBERSHIP_BROADCAST_MAX
        event = CommitEvent(
            Kind.MEMBERSHIP,
            event_id,
            conversation,
            after.version,
            seq,
            actor=command.actor,
            audience_version=seq if tell_all else 0,
            previous_membership_version=head.membership_version,
            joined=joined,
            changed=changed,
        )
        transition = Transition(seq, joined, event_id if joined else head.activity)
        commit = Commit(conversation, head.version, after, [event], [], {}, transition, changed)
        return commit, [None]


def _check_actor(command: ChangeMembers, head: Head, members: bytes) -> None:
    """Checked here, against the head that the commit replaces, so a removal can't be raced."""
    actor = command.actor
    if actor is None or (not command.joining and command.users == users.pack(actor)):
        return
    if not users.contains(members, actor):
        raise visibility.not_a_member(actor, command.conversation)
    if not command.joining and actor != head.owner:
        raise PermissionDenied("only the group's creator may remove others; anyone may leave")


def _answer_retry(send: Send, held: Claim) -> Sent | Conflict | None:
    """None when the key is only reserved, and this attempt should finish the send."""
    if held.conversation != send.conversation or held.fingerprint != send.fingerprint:
        other = "conversation" if held.conversation != send.conversation else "body"
        return Conflict(
            f"this client_message_id was already used with another {other}; "
            "give each new message a new one"
        )
    return Sent(held.message_id, held.seq, True) if held.seq else None


def _new_message(
    send: Send, seq: int, message_id: bytes, now_ms: int, membership_version: int
) -> MessageRecord:
    return MessageRecord(
        send.conversation,
        seq,
        message_id,
        send.sender,
        send.client_key,
        send.client_key_type,
        send.type,
        now_ms,
        send.retention_ms and now_ms + send.retention_ms,
        membership_version,
        send.counts_as_unread,
        send.mentions,
        send.reply_to,
        send.metadata,
        send.is_text,
        len(send.body),
        send.body,
    )


def _message_event(
    kind: Kind, event_id: bytes, version: int, message: MessageRecord, audience_version: int
) -> CommitEvent:
    return CommitEvent(
        kind,
        event_id,
        message.conversation,
        version,
        message.seq,
        message.sender,
        audience_version,
        message.created_ms if message.expires_ms else 0,
        message.expires_ms,
        None if kind is MESSAGE else message.message_id,
    )


def _recalled(target: MessageRecord) -> MessageRecord:
    return replace(
        target,
        state=State.RECALLED,
        revision=target.revision + 1,
        body=b"",
        body_size=0,
        is_text=False,
        mentions=(),
        metadata=None,
    )


def _edited(target: MessageRecord, command: Revise, body: bytes, now_ms: int) -> MessageRecord:
    if target.state is State.RECALLED:
        raise Conflict("the message was recalled, so it can't be edited")
    if command.if_revision not in (None, target.revision):
        raise Conflict(
            f"the message is at revision {target.revision}, not {command.if_revision}; "
            "read it again before editing"
        )
    return replace(
        target,
        state=State.EDITED,
        revision=target.revision + 1,
        body=body,
        body_size=len(body),
        is_text=command.is_text,
        edited_ms=now_ms,
    )
