"""Writes what the server has said into the local store, inside one transaction.

Anything may come twice or late, so each write keeps the later of two states. Membership has no
such order to go by, and follows the mailbox, whose events come in order.
"""

from bisect import bisect
from collections.abc import Sequence
from sqlite3 import Connection

from qim_servers._wire import payloads
from qim_servers._wire import qim_pb2 as pb
from qim_servers.client import _outbox, _queries, _rules
from qim_store import Event

EVENTS_KEPT = 10_000
_PURGE_STEP = 10_000

_PUT_MESSAGE = """
INSERT INTO local_message VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (conversation, seq) DO UPDATE SET
    (freshness, counts_as_unread, recalled, mentioned, expires_ms, message) = (
        excluded.freshness, excluded.counts_as_unread, excluded.recalled, excluded.mentioned,
        excluded.expires_ms, excluded.message)
-- Of one revision, the shorter copy had its body withheld while the user was out of the group.
WHERE (excluded.freshness, length(excluded.message)) > (freshness, length(message))
"""
_HOLDS_ANOTHER = (
    "SELECT 1 FROM local_message WHERE conversation = ? AND seq = ? AND message_id != ?"
)
_HAS_LEFT = "SELECT 1 FROM local_conversation WHERE conversation = ? AND is_member = 0"
_DROP_MESSAGES = "DELETE FROM local_message WHERE conversation = ?"
# A count at its cap may need older messages once some are gone.
_REFILL = """
UPDATE local_conversation AS own SET wants_backfill = 1
WHERE conversation IN ({}) AND gap_seq > coalesce(
    (SELECT read_seq FROM local_read WHERE conversation = own.conversation), 0)
"""
_EXPIRED = "SELECT {} FROM local_message WHERE expires_ms <= ? LIMIT ?"
_TOUCH_CONVERSATION = """
INSERT INTO local_conversation (conversation, activity, last_seq, mention_only)
VALUES (?1, ?2, ?3, CASE WHEN ?1 GLOB 'd_*' THEN 0 END)
ON CONFLICT (conversation) DO UPDATE SET activity = max(activity, ?2), last_seq = max(last_seq, ?3)
"""


class Cache:
    """Collects the new `events`, and the `acks` of pending sends, to announce after the commit."""

    def __init__(self, db: Connection, user: int, now_ms: int) -> None:
        self.db, self._user, self._now_ms = db, user, now_ms
        self._me = str(user)
        self.events: list[Event] = []
        self.acks: list[pb.SendAck] = []
        self.wants_backfill = self.has_diverged = False

    def batch(self, batch: pb.MailboxBatch) -> None:
        fresh = []
        for event in batch.events:
            self._event(event)
            remember = "INSERT OR IGNORE INTO local_dedup VALUES (NULL, ?)"
            if self.db.execute(remember, (event.id,)).rowcount:
                fresh.append(event)
        self.events += payloads.unpack_events(fresh)
        self.db.execute(
            "DELETE FROM local_dedup WHERE position <= (SELECT max(position) FROM local_dedup) - ?",
            (EVENTS_KEPT,),
        )
        self.db.execute("UPDATE local_cursor SET cursor = ?, rebuilding = 0", (batch.cursor,))
        self.purge()

    def pushes(self, events: Sequence[pb.Event]) -> None:
        for event in events:
            # A late push must not bring back a body that leaving the group has dropped.
            has_left = self.db.execute(_HAS_LEFT, (event.conversation_id,)).fetchone()
            if event.kind != pb.Event.MEMBERSHIP and not has_left:
                self._event(event)

    def history(self, conversation: str, page: pb.HistoryBatch) -> None:
        edges = list(page.membership_edges)
        for message in page.messages:
            was_member = bisect(edges, message.conversation_seq) % 2 == 1
            self.message(message, while_member=was_member)
        if edges:
            self.db.execute(
                "UPDATE local_conversation SET is_member = coalesce(is_member, ?), "
                "mention_only = max(coalesce(mention_only, 0), ?) WHERE conversation = ?",
                (len(edges) % 2, page.mention_only, conversation),
            )

    def backfill(self, conversation: str, page: pb.HistoryBatch, *, is_last: bool) -> bool:
        """Takes pages from the newest back. True while older ones could change the unread count."""
        self.history(conversation, page)
        edges = page.membership_edges
        has_left = bool(edges) and not len(edges) % 2
        if has_left and not page.messages and not page.HasField("next"):  # its history is shared
            self.db.execute(_DROP_MESSAGES, (conversation,))
        gap_seq = page.next - 1 if page.next > (edges[0] if edges else 0) else 0
        read_seq = _queries.read_seq(self.db, conversation)
        wants_older = (
            not (is_last or has_left)
            and gap_seq > read_seq
            and _queries.count(self.db, self._user, conversation, gap_seq, self._now_ms).exact
        )
        self.db.execute(
            "UPDATE local_conversation SET gap_seq = ?, wants_backfill = ? WHERE conversation = ?",
            (gap_seq, wants_older, conversation),
        )
        return wants_older

    def skip_backfill(self, conversation: str) -> None:
        skip = "UPDATE local_conversation SET wants_backfill = 0 WHERE conversation = ?"
        self.db.execute(skip, (conversation,))

    def listed(self, cursor: str) -> None:
        """The rebuild ends with the next batch, so that a crash before then still announces it."""
        self.db.execute("UPDATE local_cursor SET cursor = ?", (cursor,))

    def sessions(self, sessions: Sequence[pb.Session]) -> None:
        # The list doesn't say when a group was joined, only that it was after the next item.
        activities = [""]
        for session in reversed(sessions):
            activities.append(max(activities[-1], session.last_message.message_id))
        for session in sessions:
            conversation, last_seq = session.conversation_id, session.last_message.conversation_seq
            self.db.execute(_TOUCH_CONVERSATION, (conversation, activities.pop(), last_seq))
            self.read(conversation, session.read_seq)
            if session.HasField("last_message"):
                self.message(session.last_message, while_member=False)
            self.db.execute(
                "UPDATE local_conversation SET mention_only = ? WHERE conversation = ?",
                (session.HasField("delivered_conversation_seq"), conversation),
            )
            if session.unread.count or not session.unread.exact:
                self.db.execute(
                    "UPDATE local_conversation SET gap_seq = last_seq, wants_backfill = 1 "
                    "WHERE conversation = ?",
                    (conversation,),
                )

    def sent(self, request: pb.SendMessage, ack: pb.SendAck) -> None:
        _outbox.confirm(self.db, ack, _rules.fingerprint(request))
        if ack.duplicate:  # it may have been edited or recalled since
            return
        message = pb.Message(
            message_id=ack.message_id,
            conversation_id=ack.conversation_id,
            conversation_seq=ack.conversation_seq,
            sender=self._me,
            type=request.type,
            mentions=request.mentions,
            reply_to=request.reply_to,
            metadata=request.metadata,
            created_ms=self._now_ms,
            expires_ms=request.retention_ms and self._now_ms + request.retention_ms,
            client_message_id=request.client_message_id,
            silent=request.silent,
        )
        payloads.pack_body(message, payloads.unpack_body(request))
        self._put(message, _rules.OWN_COPY, while_member=True)

    def recalled(self, conversation: str, seq: int) -> None:
        """Applies this device's own recall, before its event arrives."""
        for message in _queries.held(self.db, conversation, seq - 1, seq + 1, 1, self._now_ms):
            for field in "body", "mentions", "metadata":
                message.ClearField(field)
            message.state = pb.Message.RECALLED
            self.message(message, while_member=False)

    def message(self, message: pb.Message, *, while_member: bool) -> None:
        """`while_member` is False where it is not known."""
        self._put(message, _rules.freshness(message), while_member=while_member)
        if message.client_message_id and (ack := _outbox.recognise(self.db, message)):
            self.acks.append(ack)

    def read(self, conversation: str, read_seq: int) -> None:
        self.db.execute(
            "INSERT INTO local_read VALUES (?1, ?2, 0) "
            "ON CONFLICT (conversation) DO UPDATE SET read_seq = max(read_seq, ?2)",
            (conversation, read_seq),
        )

    def purge(self) -> None:
        due = self._now_ms, _PURGE_STEP
        if self.db.execute(_EXPIRED.format(1), due).fetchone():
            refilled = self.db.execute(_REFILL.format(_EXPIRED.format("conversation")), due)
            self.wants_backfill |= refilled.rowcount > 0
            rows = _EXPIRED.format("rowid")
            self.db.execute(f"DELETE FROM local_message WHERE rowid IN ({rows})", due)

    def reset(self, *, rebased: bool) -> None:
        """Drops what the server can give again. Event ids stay, so that none is yielded twice."""
        self.clear()
        self.db.execute(
            "UPDATE local_cursor "
            "SET old_cursor = coalesce(cursor, old_cursor), cursor = NULL, rebuilding = 1"
        )
        if rebased:  # the sequences that we know may now be other messages'
            self.db.execute("UPDATE local_cursor SET old_cursor = NULL, diverged = 0")
            self.db.execute("DELETE FROM local_read")
            self.db.execute("DELETE FROM local_client_message_id")
            self.db.execute("UPDATE local_pending SET after_seq = 0")

    def clear(self) -> None:
        self.db.execute("DELETE FROM local_message")
        self.db.execute("DELETE FROM local_conversation")
        self.db.execute("DELETE FROM local_read WHERE NOT unsent_seq")

    def _event(self, event: pb.Event) -> None:
        conversation = event.conversation_id
        if event.kind == pb.Event.READ:
            self.read(conversation, event.read_seq)
        elif event.kind == pb.Event.MEMBERSHIP:
            if (joined := self._me in event.added) or self._me in event.removed:
                # Only history shows what is unread from before a rejoin, or hidden by leaving.
                self.wants_backfill = True
                self.db.execute(
                    "INSERT INTO local_conversation VALUES (?1, ?2, 0, ?3, 0, 1, NULL) "
                    "ON CONFLICT (conversation) DO UPDATE "
                    "SET activity = max(activity, ?2), is_member = ?3, wants_backfill = 1",
                    (conversation, event.id if joined else "", joined),
                )
                if event.shared_history:  # no later recall will reach us
                    self.db.execute(_DROP_MESSAGES, (conversation,))
        elif event.HasField("message"):
            self.message(event.message, while_member=event.kind == pb.Event.MESSAGE)
            if event.kind == pb.Event.RECALL:
                refilled = self.db.execute(_REFILL.format("?"), (conversation,))
                self.wants_backfill |= refilled.rowcount > 0

    def _put(self, message: pb.Message, freshness: int, *, while_member: bool) -> None:
        place = conversation, seq = message.conversation_id, message.conversation_seq
        is_group = conversation.startswith("g_")
        row = (
            *place,
            message.message_id,
            freshness,
            while_member or not is_group,
            payloads.unpack_id(message.sender) if message.sender else None,
            not message.silent,
            _rules.is_recalled(message),
            self._me in message.mentions,
            message.expires_ms or None,
            None if message.state == pb.Message.EXPIRED else message.SerializeToString(),
        )
        # Pushes, acks and history run ahead of the cursor, so a restore can fall between them.
        if self.db.execute(_HOLDS_ANOTHER, row[:3]).fetchone():
            self.db.execute("UPDATE local_cursor SET diverged = 1")
            self.has_diverged = True
        self.db.execute(_PUT_MESSAGE, row)
        if while_member and is_group:
            self.db.execute(
                "UPDATE local_message SET while_member = 1 "
                "WHERE conversation = ? AND seq = ? AND NOT while_member",
                place,
            )
        self.db.execute(_TOUCH_CONVERSATION, (conversation, message.message_id, seq))
