"""One conversation of a staged file, beside what the store is known to have of it."""

import sqlite3
from collections.abc import Callable, Sequence

import msgspec

from qim_store._bulk import walking
from qim_store._bulk.walking import StoredChange
from qim_store._model import ids, users
from qim_store._model.constants import KIB
from qim_store._model.records import GONE, Head, MessageRecord
from qim_store._transfer import membership
from qim_store._transfer.drafts import Draft, Group, decode_chat, decode_item
from qim_store._transfer.matching import Position
from qim_store._transfer.placing import Placement, Row
from qim_store.contracts import MessageStore

COMMIT_MAX_ITEMS = 512

_COMMIT_MAX_BYTES = 112 * KIB
_NEXT = """
SELECT rank, line, item, stored.seq IS NOT NULL FROM items LEFT JOIN stored USING (chat, message_id)
WHERE chat = ? AND (rank, line) > (?, ?) ORDER BY rank, line LIMIT ?
"""
_IN_FILE = "SELECT seq FROM items WHERE chat = ? AND message_id = ?"


class Conversation:
    def __init__(
        self,
        db: sqlite3.Connection,
        row: tuple[int, bytes, int, bytes | None, int | None],
        number_of: Callable[[int, bool, str], int],
    ) -> None:
        self.db = db
        self.id, name, self.line, settings, self.hold_line = row
        tenant, *names = decode_chat(name)
        self.tenant, self._number_of = int(tenant), number_of
        numbers = [number_of(self.tenant, settings is not None, str(one)) for one in names]
        self.new_head = Head(held=self.hold_line is not None)
        if settings is None:
            self.key = ids.conversation_key(self.tenant, ids.direct(*numbers))
        else:
            self.key = ids.conversation_key(self.tenant, ids.group(*numbers))
            group = msgspec.msgpack.decode(settings, type=Group)
            self.new_head = Head(
                shared_history=group.shared_history,
                owner=None if group.owner is None else self.number(group.owner),
                mention_only=group.mention_only,
                held=self.new_head.held,
            )
        self.head = Head()  # the last that was seen
        self.position = Position()
        self.changes: list[StoredChange] = []
        self.members = b""
        self.keeps_seqs = True
        self.has_others = False  # messages that are not the file's
        self.is_appended_to = False
        self.last_live_seq = 0  # of a message that no import brought
        self.listed = b""  # users whose lists are known to have it
        self.unlisted = ids.packed_participants(self.key) if settings is None else b""

    def number(self, user: str) -> int:
        return self._number_of(self.tenant, False, user)

    def next_rows(self) -> tuple[list[Row], bool]:
        """About a commit's worth, and whether they are the last."""
        rows, size, at = list[Row](), 0, self.position
        found = self.db.execute(_NEXT, (self.id, at.rank, at.line, COMMIT_MAX_ITEMS + 1))
        for rank, line, packed, is_stored in found:
            item, size = decode_item(packed), size + len(packed)
            is_full = len(rows) == COMMIT_MAX_ITEMS or size > _COMMIT_MAX_BYTES
            if rows and (is_full or not isinstance(item, Draft)):
                return rows, False
            rows.append(Row(rank, line, item, is_stored))
        return rows, True

    def count_items(self) -> int:
        return self._value("SELECT count(*) FROM items WHERE chat = ?") or 0

    def first_ms(self) -> int:
        return self._value("SELECT min(at_ms) FROM items WHERE chat = ?") or 0

    def replied_to(self, draft: Draft) -> bytes | None:
        column, value = (
            ("ref", draft.reply_to_id) if draft.reply_to is None else ("seq", draft.reply_to)
        )
        query = f"SELECT message_id FROM items WHERE chat = ? AND {column} = ?"
        found: tuple[bytes | None] = self.db.execute(query, (self.id, value)).fetchone() or (None,)
        return found[0]

    def stored_seq(self, message_id: bytes) -> int | None:
        return self._value("SELECT seq FROM stored WHERE chat = ? AND message_id = ?", message_id)

    def everyone(self) -> bytes:
        return membership.everyone(self.key, self.changes)

    async def catch_up(self, store: MessageStore, head: Head) -> None:
        """Learn what other writers, and earlier imports, have stored. It must be durable."""
        if head.membership_version != self.head.membership_version:
            self.changes, self.members = [], b""
            for change in await walking.changes_of_members(
                store, self.key, head.membership_version
            ):
                self._add_change(change)
        after, before = self.head.last_seq, head.last_message_seq + 1
        async for records in walking.scan(store, self.key, after, before):
            for record in records:
                own = self.db.execute(_IN_FILE, (self.id, record.message_id)).fetchone()
                self.has_others |= own is None
                if record.imported is None:
                    self.last_live_seq = record.seq
                self.keeps_seqs &= own == (record.seq,)
                self._remember([record], is_own=own is not None)
        self.head = head

    def accept(self, placement: Placement, head: Head) -> None:
        self.position, self.head = placement.position, head
        self.keeps_seqs &= not placement.report.counts["renumbered"]
        self.is_appended_to |= self.has_others and bool(placement.messages)
        if placement.change is not None and placement.change.users:
            self._add_change(placement.change)
        self._remember(placement.messages, is_own=True)

    def _add_change(self, change: StoredChange) -> None:
        self.changes.append(change)
        self.unlisted = users.union(self.unlisted, users.difference(change.users, self.listed))
        self.members = membership.after(self.members, change.transition.joined, change.users)

    def _remember(self, records: Sequence[MessageRecord], *, is_own: bool) -> None:
        """`counts` is for what may have been unread before the import."""
        rows = []
        for record in records:
            is_imported = is_own and record.imported is not None
            counts = record.counts_as_unread and record.state not in GONE and not is_imported
            rows.append(
                (self.id, record.message_id, record.seq, record.sender, counts, is_imported)
            )
        self.db.executemany("INSERT OR IGNORE INTO stored VALUES (?, ?, ?, ?, ?, ?)", rows)

    def _value(self, query: str, *values: object) -> int | None:
        found: tuple[int | None] = self.db.execute(query, (self.id, *values)).fetchone() or (None,)
        return found[0]
