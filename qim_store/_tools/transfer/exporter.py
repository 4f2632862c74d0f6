"""Writes a store, which may be in use, as JSON Lines records.

A conversation is exported only up to the head that was read first, so the file has everything that
its records refer to.
"""

import asyncio
import base64
import json
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.structs import asdict

from qim_store._base.constants import MIB
from qim_store._base.errors import NotFound
from qim_store._formats import ids, notes, users
from qim_store._formats.records import (
    ERASURES,
    GONE,
    Head,
    KeyType,
    MessageRecord,
    Policy,
    State,
)
from qim_store._messenger.named_ids.names import Names
from qim_store._rules import inbox, visibility
from qim_store._storage import walking
from qim_store._storage.membership import accesses_of
from qim_store._storage.notes import cleared_seqs, inbox_of, policy_of
from qim_store._storage.stores import Stores
from qim_store._storage.walking import StoredChange
from qim_store._tools.scratch import Scratch, scratch
from qim_store._tools.transfer import group_members, jsonl
from qim_store._tools.transfer.id_map import StoreIds
from qim_store.contracts import MessageStore, SessionStore, unbroken

Where = dict[str, Any]  # the fields that name a conversation

_COUNTS = "conversations", "messages", "records"
_BODIES_AT_ONCE = 16 * MIB
_WRITE_BYTES = 262_144
_SCHEMA = """
CREATE TABLE chats (key PRIMARY KEY, last_seq) WITHOUT ROWID;
CREATE TABLE policies (key PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE erasures (key PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE inboxes (key PRIMARY KEY) WITHOUT ROWID;
"""


class Scope(Struct, frozen=True):
    """What to export. With a conversation or a user, `tenant` defaults to 0."""

    tenant: int | None = None
    conversation: str | None = None
    user: str | None = None


async def export(
    stores: Stores,
    scope: Scope,
    now_ms: Callable[[], int],
    write: Callable[[bytes], object],
    progress: Callable[[int, int], None] = lambda done, total: None,
    also_expired: Callable[[MessageRecord], bool] = lambda record: False,
) -> dict[str, int]:
    """Returns how much it wrote. The end record is written only if all went well.

    `also_expired` tells whether a message was seen to expire before the clock stepped back.
    """

    def has_expired(record: MessageRecord) -> bool:
        expires_ms = record.expires_ms
        return bool(expires_ms) and (expires_ms <= now_ms() or also_expired(record))

    with unbroken(), scratch(_SCHEMA) as db:
        store_ids = StoreIds(stores.messages, await Names.open(stores.messages))
        job = _Export(stores.messages, stores.sessions, store_ids, db, has_expired, write)
        return await job.run(scope, progress)


class _Export(Struct):
    _store: MessageStore
    _sessions: SessionStore
    _ids: StoreIds
    _db: Scratch
    _has_expired: Callable[[MessageRecord], bool]
    _write: Callable[[bytes], object]
    _unwritten: bytearray = field(default_factory=bytearray)
    _user: int | None = None
    _is_one_conversation: bool = False
    _counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_COUNTS, 0))

    async def run(self, scope: Scope, progress: Callable[[int, int], None]) -> dict[str, int]:
        await self._select(scope)
        header = jsonl.Header(version=jsonl.VERSION, ids=self._ids.kind, sealed=True)
        header.user = scope.user
        self._unwritten += jsonl.encode_lines([header])
        for (key,) in self._db.execute("SELECT key FROM policies"):
            await self._policy(int.from_bytes(key[1:]))
        self._is_one_conversation = scope.conversation is not None
        if not self._is_one_conversation:
            for (key,) in self._db.execute("SELECT key FROM erasures"):
                await self._erasure(int.from_bytes(key[1:9]), int.from_bytes(key[9:]))
        total, done, keys = self._db.count("chats"), 0, [b""]
        query = "SELECT key FROM chats WHERE key > ? ORDER BY key LIMIT ?"
        while keys := [key for (key,) in self._db.execute(query, (keys[-1], walking.STEP))]:
            for key, head in zip(keys, await self._store.heads(keys), strict=True):
                if head is not None:
                    await self._conversation(key, head)
                progress(done := done + 1, total)
        for (key,) in self._db.execute("SELECT key FROM inboxes"):
            await self._inbox(key, is_whole=not self._is_one_conversation)
        self._unwritten += jsonl.encode_lines([jsonl.End(records=self._counts["records"])])
        await self._flush()
        return self._counts

    async def _select(self, scope: Scope) -> None:
        tenant, is_narrow = scope.tenant or 0, (scope.conversation, scope.user) != (None, None)
        prefix = tenant.to_bytes(8) if is_narrow or scope.tenant is not None else b""
        if scope.user is None:
            tables = {"inboxes": notes.INBOX + prefix, "erasures": notes.ERASED + prefix}
            if not is_narrow:  # a policy governs conversations that a narrow file lacks
                tables["policies"] = notes.POLICY + prefix
            await self._list(self._store.list_notes, tables)
        else:
            name = jsonl.id_text(self._ids.kind, "the user", scope.user)
            (self._user,) = await self._ids.numbers(tenant, False, [name], register=False)
            self._add("inboxes", [notes.inbox_key(tenant, self._user)])
        if scope.conversation is not None:
            key = await self._ids.conversation(tenant, scope.conversation)
            if (await self._store.heads([key]))[0] is None:
                raise NotFound(f"tenant {tenant} has no conversation {scope.conversation}")
            self._add("chats", [key])
        elif self._user is not None:
            async for keys in walking.conversation_set(self._sessions, (tenant, self._user)):
                self._add("chats", keys)
        else:
            await self._list(self._store.list_conversations, {"chats": prefix})

    async def _list(self, listing: walking.Listing[bytes], tables: dict[str, bytes]) -> None:
        """Each table takes the keys that have its prefix."""
        async for keys in walking.pages(listing, 4 * walking.STEP):
            for table, prefix in tables.items():
                self._add(table, [key for key in keys if key.startswith(prefix)])

    def _add(self, table: str, keys: Sequence[bytes]) -> None:
        self._db.executemany(f"INSERT OR IGNORE INTO {table} (key) VALUES (?)", zip(keys))

    async def _emit(self, found: Sequence[jsonl.Line]) -> None:
        self._counts["records"] += len(found)
        self._unwritten += jsonl.encode_lines(found)
        if len(self._unwritten) >= _WRITE_BYTES:
            await self._flush()

    async def _flush(self) -> None:
        """In a thread, since a slow reader must not keep this process from giving up the store."""
        data, self._unwritten = bytes(self._unwritten), bytearray()
        await asyncio.to_thread(self._write, data)

    async def _policy(self, tenant: int) -> None:
        if (own := await policy_of(self._store, tenant)) != Policy():
            line = jsonl.PolicyLine(
                **_tenant(tenant), default_ms=own.default_ms, custom_ms=own.custom_ms, held=own.held
            )
            await self._emit([line])

    async def _erasure(self, tenant: int, user: int) -> None:
        (stored,) = await self._store.notes([notes.erased_key(tenant, user)])
        if stored and await self._ids.has_name(tenant, user):
            name = (await self._ids.texts(tenant, [user]))[user]
            at = jsonl.time_text(ERASURES.one(stored).at_ms)
            await self._emit([jsonl.ErasureLine(**_tenant(tenant), user=name, erased_at=at)])

    async def _erased_in(self, key: bytes, names: Mapping[int, str], last_seq: int) -> None:
        """Write how far erasures have taken this conversation out of its users' lists."""
        tenant, query = ids.tenant_of(key), "SELECT 1 FROM erasures WHERE key = ?"
        for user, name in names.items():
            if self._db.value(query, notes.erased_key(tenant, user)):
                if self._is_one_conversation:
                    await self._erasure(tenant, user)
                if seq := min(last_seq, *await cleared_seqs(self._store, user, [key])):
                    await self._emit(
                        [jsonl.ClearedLine(**await self._where(key), user=name, seq=seq)]
                    )

    async def _is_held(self, key: bytes, head: Head) -> bool:
        """A file of one conversation has no policy, so a tenant's hold is written as its own."""
        if head.held or not self._is_one_conversation:
            return head.held
        return (await policy_of(self._store, ids.tenant_of(key))).held

    async def _where(self, key: bytes) -> Where:
        tenant = ids.tenant_of(key)
        if ids.is_group(key):
            (name,) = (await self._ids.texts(tenant, [ids.group_id_of(key)], "group")).values()
            return _tenant(tenant) | {"group": name}
        pair = sorted((await self._ids.texts(tenant, ids.participants(key))).values())
        return _tenant(tenant) | {"direct": (pair[0], pair[-1])}

    async def _conversation(self, key: bytes, head: Head) -> None:
        tenant, changes = ids.tenant_of(key), list[StoredChange]()
        if ids.is_group(key):
            changes = await walking.changes_of_members(self._store, key, head.membership_version)
        everyone = group_members.ever_members(key, changes)
        access = None
        if self._user is not None:
            if not users.contains(everyone, self._user):
                return
            everyone = users.pack(self._user)
            own = [c.transition for c in changes if users.contains(c.users, self._user)]
            changes = [StoredChange(transition, everyone) for transition in own]
            access = visibility.access(self._user, key, head, own)
        where, members = await self._where(key), users.unpack(everyone)
        names = await self._ids.texts(tenant, [*members, head.owner])
        if ids.is_group(key):
            await self._emit([_group_record(where, head, names)])
        # One user's export shows no holds, since a hold may be secret from that user.
        if access is None and await self._is_held(key, head):
            await self._emit([jsonl.HoldLine(**where)])
        left, last_seq = deque(_membership_record(where, one, names) for one in changes), 0
        async for records in self._messages(key, head, access):
            named = (user for record in records for user in (record.sender, *record.mentions))
            known, found = await self._ids.texts(tenant, named), list[jsonl.Line]()
            for record in records:
                while left and (left[0].seq or 0) < record.seq:
                    found.append(left.popleft())
                if not self._has_expired(record):
                    with_key, last_seq = self._user in (None, record.sender), record.seq
                    line = _message_record(where, record, known, with_key=with_key)
                    line.held &= access is None
                    found.append(line)
                    self._counts["messages"] += 1
            await self._emit(found)
        await self._emit(list(left))
        # Write positions of 0 too, since an import takes a missing record to mean "all read".
        for start in range(0, len(members) if last_seq else 0, walking.STEP):
            step = members[start : start + walking.STEP].tolist()
            seqs = await self._sessions.read_positions([(key, user) for user in step])
            reads = zip(map(names.__getitem__, step), seqs, strict=True)
            await self._emit(
                [jsonl.ReadLine(**where, user=u, seq=min(s, last_seq)) for u, s in reads]
            )
        in_it = {user: names[user] for user in members}
        await self._erased_in(key, in_it, max(last_seq, head.membership_version if changes else 0))
        self._db.execute("UPDATE chats SET last_seq = ? WHERE key = ?", (head.last_seq, key))
        self._counts["conversations"] += 1

    def _messages(
        self, key: bytes, head: Head, access: visibility.Access | None
    ) -> AsyncIterator[list[MessageRecord]]:
        def is_wanted(record: MessageRecord) -> bool:
            return access is None or access.sees(record.seq) or record.sender == self._user

        before = head.last_message_seq + 1
        return walking.whole_messages(
            self._store, key, 0, before, wanted=is_wanted, step_bytes=_BODIES_AT_ONCE
        )

    async def _inbox(self, note_key: bytes, *, is_whole: bool) -> None:
        tenant, user = int.from_bytes(note_key[1:9]), int.from_bytes(note_key[9:])
        marks, cuts = (await inbox_of(self._store, tenant, user)).marks, {}
        for key in sorted(marks):
            row = self._db.execute("SELECT last_seq FROM chats WHERE key = ?", (key,)).fetchone()
            if row or (is_whole and not ids.is_group(key)):  # an empty chat can be pinned
                cuts[key] = (row and row[0]) or 0
        for access in await accesses_of(self._store, user, list(cuts)) if cuts else ():
            key = access.conversation
            fields = asdict(inbox.state(marks[key], access))
            if any(fields.values()) and access.while_member[0][0] <= cuts[key]:
                name = (await self._ids.texts(tenant, [user]))[user]
                await self._emit([jsonl.InboxLine(**await self._where(key), user=name, **fields)])


def _tenant(tenant: int) -> Where:
    return {"tenant": str(tenant)} if tenant else {}


def _group_record(where: Where, head: Head, names: Mapping[int, str]) -> jsonl.GroupLine:
    return jsonl.GroupLine(
        **where,
        history="shared" if head.shared_history else "joined",
        delivery="mention_only" if head.mention_only else "all",
        owner=None if head.owner is None else names[head.owner],
    )


def _membership_record(
    where: Where, stored: StoredChange, names: Mapping[int, str]
) -> jsonl.MembershipLine:
    """The store keeps no time for a leave."""
    one = stored.transition
    changed: list[jsonl.Id] = [*sorted(names[user] for user in users.unpack(stored.users))]
    if not one.joined:
        return jsonl.MembershipLine(**where, seq=one.seq, removed=changed)
    at = jsonl.time_text(jsonl.time_of(one.activity))
    return jsonl.MembershipLine(**where, seq=one.seq, added=changed, created_at=at)


def _message_record(
    where: Where, record: MessageRecord, names: Mapping[int, str], *, with_key: bool
) -> jsonl.MessageLine:
    body, due_ms = record.body or b"", record.expires_ms or record.due_ms
    key, key_type = record.client_key if with_key else b"", record.client_key_type
    state: Any = None if record.state is State.NORMAL else record.state.name.lower()
    type_name: Any = key_type.name.lower() if key and key_type is not KeyType.STR else None
    return jsonl.MessageLine(
        **where,
        seq=record.seq,
        sender=None if record.sender is None else names[record.sender],
        created_at=jsonl.time_text(record.created_ms),
        text=body.decode() if record.is_text else None,
        base64=None if record.is_text or record.state in GONE else body,
        message_id=record.message_id.hex(),
        message_type=None if record.type == "text" else record.type,
        state=state,
        revision=record.revision or None,
        edited_at=jsonl.time_text(record.edited_ms) if record.edited_ms else None,
        expires_at=jsonl.time_text(due_ms) if due_ms else None,
        held=record.held,
        mentions=[names[user] for user in record.mentions],
        reply_to=record.reply_to,
        metadata=None if record.metadata is None else json.loads(record.metadata),
        counts_as_unread=(record.imported or record).counts_as_unread,
        client_message_id=(base64.b64encode(key) if key_type is KeyType.BYTES else key).decode()
        or None,
        client_message_id_type=type_name,
    )
