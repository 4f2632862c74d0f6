"""Writes a store, which may be in use, as JSON Lines records. `_messenger/export` reads most."""

import asyncio
from collections.abc import Callable, Sequence

from msgspec import Struct, field

from qim_store._base.errors import NotFound
from qim_store._formats import export_lines as lines
from qim_store._formats import ids, notes
from qim_store._formats.records import ERASURES, Head, MessageRecord, Policy
from qim_store._messenger.export.conversation import ConversationExport, Exporting, Steps
from qim_store._messenger.export.personal import UserRecords, inbox_steps
from qim_store._messenger.export.store_ids import StoreIds, in_tenant
from qim_store._messenger.named_ids.names import Names
from qim_store._rules import deleting
from qim_store._storage import walking
from qim_store._storage.notes import cleared_seqs, inbox_of, policy_of
from qim_store._storage.stores import Stores
from qim_store._tools.scratch import Scratch, scratch
from qim_store._tools.transfer import jsonl
from qim_store._tools.transfer.file_export import FileExport
from qim_store.contracts import unbroken

_COUNTS = "conversations", "messages", "attachments", "records"
_WRITE_BYTES = 262_144
_SCHEMA = """
CREATE TABLE chats (key PRIMARY KEY, last_seq) WITHOUT ROWID;
CREATE TABLE policies (key PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE erasures (key PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE inboxes (key PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE blobs (name PRIMARY KEY) WITHOUT ROWID;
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
        chunks_of = FileExport(stores, store_ids, db).chunks_of
        job = Exporting(stores.messages, stores.sessions, store_ids, has_expired, chunks_of)
        return await _Export(job, db, write).run(scope, progress)


class _Export(Struct):
    _job: Exporting
    _db: Scratch
    _write: Callable[[bytes], object]
    _unwritten: bytearray = field(default_factory=bytearray)
    _only: bytes | None = None  # the key, in an export of one conversation
    _counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_COUNTS, 0))

    async def run(self, scope: Scope, progress: Callable[[int, int], None]) -> dict[str, int]:
        job, tenant = self._job, scope.tenant or 0
        name = None if scope.user is None else jsonl.id_text(job.ids.kind, "the user", scope.user)
        if scope.conversation is not None:
            self._only = await job.ids.conversation(tenant, scope.conversation)
            if (await job.store.heads([self._only]))[0] is None:
                raise NotFound(f"tenant {tenant} has no conversation {scope.conversation}")
        header = lines.Header(version=lines.VERSION, ids=job.ids.kind, sealed=True, user=name)
        self._unwritten += lines.encode_lines([header])
        if name is None:
            await self._select(tenant if self._only else scope.tenant)
            await self._selected(progress)
        else:
            await self._emit_all((own := UserRecords(job, tenant, name, self._only)).steps())
            self._counts["conversations"] = own.conversations
        self._unwritten += lines.encode_lines([lines.End(records=self._counts["records"])])
        await self._flush()
        return self._counts

    async def _select(self, tenant: int | None) -> None:
        store, prefix = self._job.store, b"" if tenant is None else tenant.to_bytes(8)
        tables = {"inboxes": notes.INBOX + prefix, "erasures": notes.ERASED + prefix}
        if self._only is None:  # a policy governs conversations that a narrow file lacks
            await self._list(store.list_notes, tables | {"policies": notes.POLICY + prefix})
            await self._list(store.list_conversations, {"chats": prefix})
        else:
            await self._list(store.list_notes, tables)
            self._add("chats", [self._only])

    async def _selected(self, progress: Callable[[int, int], None]) -> None:
        for (key,) in self._db.execute("SELECT key FROM policies"):
            await self._policy(int.from_bytes(key[1:]))
        if self._only is None:
            for (key,) in self._db.execute("SELECT key FROM erasures"):
                await self._erasure(int.from_bytes(key[1:9]), int.from_bytes(key[9:]))
        total, done, keys = self._db.count("chats"), 0, [b""]
        query = "SELECT key FROM chats WHERE key > ? ORDER BY key LIMIT ?"
        while keys := [key for (key,) in self._db.execute(query, (keys[-1], walking.STEP))]:
            for key, head in zip(keys, await self._job.store.heads(keys), strict=True):
                if head is not None and not deleting.is_lost(key, head):
                    await self._conversation(key, head)
                progress(done := done + 1, total)
        for (key,) in self._db.execute("SELECT key FROM inboxes"):
            await self._inbox(int.from_bytes(key[1:9]), int.from_bytes(key[9:]))

    async def _list(self, listing: walking.Listing[bytes], tables: dict[str, bytes]) -> None:
        """Each table takes the keys that have its prefix."""
        async for keys in walking.pages(listing, 4 * walking.STEP):
            for table, prefix in tables.items():
                self._add(table, [key for key in keys if key.startswith(prefix)])

    def _add(self, table: str, keys: Sequence[bytes]) -> None:
        self._db.executemany(f"INSERT OR IGNORE INTO {table} (key) VALUES (?)", zip(keys))

    async def _emit_all(self, steps: Steps) -> None:
        async for step in steps:
            await self._emit(step)

    async def _emit(self, found: Sequence[lines.Line]) -> None:
        self._counts["records"] += len(found)
        messages = [line for line in found if isinstance(line, lines.MessageLine)]
        self._counts["messages"] += len(messages)
        self._counts["attachments"] += sum(len(line.attachments) for line in messages)
        self._unwritten += lines.encode_lines(found)
        if len(self._unwritten) >= _WRITE_BYTES:
            await self._flush()

    async def _flush(self) -> None:
        """In a thread, since a slow reader must not keep this process from giving up the store."""
        data, self._unwritten = bytes(self._unwritten), bytearray()
        await asyncio.to_thread(self._write, data)

    async def _policy(self, tenant: int) -> None:
        if (own := await policy_of(self._job.store, tenant)) != Policy():
            times = {"default_ms": own.default_ms, "custom_ms": own.custom_ms}
            await self._emit([lines.PolicyLine(**in_tenant(tenant) | times, held=own.held)])

    async def _erasure(self, tenant: int, user: int) -> None:
        (stored,) = await self._job.store.notes([notes.erased_key(tenant, user)])
        if stored and await self._job.ids.has_name(tenant, user):
            name = (await self._job.ids.texts(tenant, [user]))[user]
            at = lines.time_text(ERASURES.one(stored).at_ms)
            await self._emit([lines.ErasureLine(**in_tenant(tenant), user=name, erased_at=at)])

    async def _conversation(self, key: bytes, head: Head) -> None:
        await self._emit_all((own := ConversationExport(self._job, key, head)).steps())
        if not head.is_deleted and await self._is_held(key, head):
            await self._emit([lines.HoldLine(**await self._job.ids.where(key))])
        await self._erased_in(key, own.names, max(own.last_message_seq, head.membership_version))
        self._db.execute("UPDATE chats SET last_seq = ? WHERE key = ?", (head.last_seq, key))
        self._counts["conversations"] += 1

    async def _is_held(self, key: bytes, head: Head) -> bool:
        """A file of one conversation has no policy, so a tenant's hold is written as its own."""
        if head.held or self._only is None:
            return head.held
        return (await policy_of(self._job.store, ids.tenant_of(key))).held

    async def _erased_in(self, key: bytes, names: dict[int, str], last_seq: int) -> None:
        """Write how far erasures have taken this conversation out of its users' lists."""
        tenant, query = ids.tenant_of(key), "SELECT 1 FROM erasures WHERE key = ?"
        for user, name in sorted(names.items()):
            if self._db.value(query, notes.erased_key(tenant, user)):
                if self._only is not None:
                    await self._erasure(tenant, user)
                if seq := min(last_seq, *await cleared_seqs(self._job.store, user, [key])):
                    where = await self._job.ids.where(key)
                    await self._emit([lines.ClearedLine(**where, user=name, seq=seq)])

    async def _inbox(self, tenant: int, user: int) -> None:
        marks, exported = (await inbox_of(self._job.store, tenant, user)).marks, {}
        for key in marks:
            row = self._db.execute("SELECT last_seq FROM chats WHERE key = ?", (key,)).fetchone()
            if row or (self._only is None and not ids.is_group(key)):  # an empty chat can be pinned
                exported[key] = (row and row[0]) or 0
        await self._emit_all(inbox_steps(self._job, user, marks, exported))
