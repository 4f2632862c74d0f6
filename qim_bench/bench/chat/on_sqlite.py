"""The chat store that a good engineer would write on SQLite, and the workloads' way into it.

Senders await their own acknowledgement, as in a server. Transactions run on the event loop. That
blocks it, but saves each one a round trip to a thread.
"""

import asyncio
import sqlite3
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qim_bench.bench.chat.subject import (
    PAIR_SHIFT,
    UNREAD_EXACT,
    Chat,
    Listed,
    Refused,
    Seen,
    Send,
    Subject,
    User,
    of_list_rows,
    of_rows,
)

_CACHE_KIB = 1 << 20
_BUSY_TIMEOUT_S = 60

_ALONE = "PRAGMA locking_mode=EXCLUSIVE;"
# Another process's commit empties this one's page cache. Mapped pages need not be read again.
_SHARED = f"PRAGMA mmap_size={_CACHE_KIB * 1024};"

_SCHEMA = f"""
    PRAGMA journal_mode=WAL;
    PRAGMA synchronous=FULL;
    PRAGMA secure_delete=OFF;
    PRAGMA temp_store=MEMORY;
    PRAGMA cache_size=-{_CACHE_KIB};
    CREATE TABLE IF NOT EXISTS heads(chat INTEGER PRIMARY KEY, seq INT, message INT);
    CREATE TABLE IF NOT EXISTS members(
        chat INT, user INT, read_seq INT DEFAULT 0, PRIMARY KEY(chat, user)
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS chats_of_user ON members(user, chat, read_seq);
    CREATE TABLE IF NOT EXISTS messages(
        id INTEGER PRIMARY KEY, chat INT, seq INT, sender INT, body TEXT, created_ms INT,
        UNIQUE(chat, seq)
    );
    CREATE TABLE IF NOT EXISTS keys(
        sender INT, key BLOB, message INT, PRIMARY KEY(sender, key)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS inbox(
        user INT, message INT, PRIMARY KEY(user, message)
    ) WITHOUT ROWID;
"""
_LAST_ID = "SELECT coalesce(max(id), 0) FROM messages"
# All that a send must know, in one statement. A direct chat's members are in its number.
_LOOK_UP = """
    SELECT (SELECT message FROM keys WHERE sender=?1 AND key=?2),
           (SELECT seq FROM heads WHERE chat=?3),
           ?3 >= 0 OR EXISTS(SELECT 1 FROM members WHERE chat=?3 AND user=?1)
"""
# The rows never pass through Python. OR FAIL spares SQLite a statement journal.
_FAN_OUT = """
    INSERT OR FAIL INTO inbox
    SELECT user, id FROM messages CROSS JOIN members USING(chat) WHERE id>?
"""
_COLUMNS = "m.seq, m.sender, m.body, m.id, m.chat, m.created_ms"
_SYNC = f"""
    SELECT {_COLUMNS} FROM inbox CROSS JOIN messages m ON m.id=message
    WHERE user=? AND message>? ORDER BY message LIMIT ?
"""
_HISTORY = f"SELECT {_COLUMNS} FROM messages m WHERE chat=? ORDER BY seq DESC LIMIT ?"
_CONVERSATIONS = f"""
    SELECT {_COLUMNS}, (
        SELECT count(*) FROM (
            SELECT 1 FROM messages WHERE chat=m.chat AND sender!=?1
            AND seq>(SELECT read_seq FROM members WHERE chat=m.chat AND user=?1)
            LIMIT {UNREAD_EXACT}
        )
    )
    FROM (
        SELECT message FROM members CROSS JOIN heads USING(chat)
        WHERE user=?1 ORDER BY message DESC LIMIT ?2
    ) CROSS JOIN messages m ON m.id=message ORDER BY m.id DESC
"""
_BADGE = f"""
    SELECT coalesce(sum((
        SELECT count(*) FROM (
            SELECT 1 FROM messages WHERE chat=h.chat AND seq>read_seq AND sender!=?1
            LIMIT {UNREAD_EXACT}
        )
    )), 0)
    FROM members CROSS JOIN heads h USING(chat) WHERE user=?1 AND h.seq>read_seq
"""
_MARK_READ = "UPDATE members SET read_seq=max(read_seq, ?) WHERE chat=? AND user=?"

Row = tuple[Any, ...]  # starts with _COLUMNS

# A short WAL is soon reused, and overwriting syncs faster than appending. Big transactions gain
# more from a long one, where a page that many of them changed is checkpointed once.
CHECKPOINT_PAGES_EACH = 1_000
_CHECKPOINT_PAGES_BATCHED = 65_536


class Database:
    def __init__(self, directory: Path, *, checkpoint_pages: int, is_shared: bool = False) -> None:
        self._is_shared = is_shared
        self._db = sqlite3.connect(
            directory / "chat.db", timeout=_BUSY_TIMEOUT_S, isolation_level=None
        )
        self._db.executescript(_SHARED if is_shared else _ALONE)
        self._db.executescript(f"{_SCHEMA} PRAGMA wal_autocheckpoint={checkpoint_pages};")
        (self._last_id,) = self._db.execute(_LAST_ID).fetchone()

    def create_groups(self, groups: Sequence[Chat]) -> None:
        with self._db as db:
            db.execute("BEGIN IMMEDIATE")
            rows = ((group.number, user) for group in groups for user in group.members)
            db.executemany("INSERT INTO members(chat, user) VALUES(?,?)", rows)

    def commit(self, sends: Sequence[Send]) -> list[int | Refused]:
        """One transaction, inbox rows included. Gives each send's seq."""
        answers: list[int | Refused] = []
        messages: list[Row] = []
        keys: dict[tuple[User, bytes], int] = {}
        heads: dict[int, tuple[int, int, int]] = {}
        joined: set[tuple[int, int]] = set()
        now_ms = int(time.time() * 1000)
        with self._db as db:
            execute = db.cursor().execute
            execute("BEGIN IMMEDIATE")
            if self._is_shared:
                (self._last_id,) = execute(_LAST_ID).fetchone()
            message = self._last_id
            for sender, (_, chat, _, _), text, key in sends:
                earlier, seq, is_member = execute(_LOOK_UP, (sender, key, chat)).fetchone()
                pair = divmod(chat, 1 << PAIR_SHIFT)
                if earlier := earlier or keys.get((sender, key)):
                    answers.append(self._repeat(earlier, messages, chat, text))
                elif not is_member or (chat >= 0 and sender not in pair):
                    answers.append(Refused(f"user {sender} is not a member"))
                else:
                    if seq is None and chat >= 0:
                        joined.update(((chat, pair[0]), (chat, pair[1])))
                    seq = 1 + (heads[chat][1] if chat in heads else seq or 0)
                    keys[sender, key] = message = message + 1
                    heads[chat] = chat, seq, message
                    messages.append((message, chat, seq, sender, text, now_ms))
                    answers.append(seq)
            if joined:
                db.executemany("INSERT INTO members(chat, user) VALUES(?,?)", sorted(joined))
            db.executemany("INSERT INTO messages VALUES(?,?,?,?,?,?)", messages)
            db.executemany("INSERT INTO keys VALUES(?,?,?)", [(*k, m) for k, m in keys.items()])
            db.executemany("REPLACE INTO heads VALUES(?,?,?)", heads.values())
            # Sorted, the rows of many messages visit each page of the inbox once.
            execute(
                _FAN_OUT if len(messages) == 1 else f"{_FAN_OUT} ORDER BY 1, 2", (self._last_id,)
            )
        self._last_id = message
        return answers

    def sync(self, user: User, after: int, limit: int) -> list[Row]:
        return self._db.execute(_SYNC, (user, after, limit)).fetchall()

    def history(self, user: User, chat: int, limit: int) -> list[Row]:
        is_member = "SELECT 1 FROM members WHERE chat=? AND user=?"
        if self._db.execute(is_member, (chat, user)).fetchone() is None:
            raise Refused(f"user {user} is not a member")
        return self._db.execute(_HISTORY, (chat, limit)).fetchall()[::-1]

    def conversations(self, user: User, limit: int) -> list[Row]:
        """Each row is the last message, then the unread count."""
        return self._db.execute(_CONVERSATIONS, (user, limit)).fetchall()

    def badge(self, user: User) -> int:
        return int(self._db.execute(_BADGE, (user,)).fetchone()[0])

    def mark_read(self, user: User, chat: int, seq: int) -> None:
        self._db.execute(_MARK_READ, (seq, chat, user))

    def close(self) -> None:
        self._db.close()

    def _repeat(self, message: int, unwritten: list[Row], chat: int, text: str) -> int | Refused:
        if message > self._last_id:
            row = unwritten[message - self._last_id - 1]
        else:
            row = self._db.execute("SELECT * FROM messages WHERE id=?", (message,)).fetchone()
        _, first_chat, seq, _, first_text, _ = row
        if (first_chat, first_text) != (chat, text):
            return Refused("the key was used for another message")
        return int(seq)


class OnSqlite(Subject):
    def __init__(self, directory: Path, *, batched: bool) -> None:
        self._directory, self._batched = directory, batched
        self._waiting: deque[tuple[Send, asyncio.Future[int]]] = deque()

    async def open(self) -> None:
        pages = _CHECKPOINT_PAGES_BATCHED if self._batched else CHECKPOINT_PAGES_EACH
        self._database = Database(self._directory, checkpoint_pages=pages)
        self._loop = asyncio.get_running_loop()

    async def create_groups(self, groups: Sequence[Chat]) -> None:
        self._database.create_groups(groups)

    async def send(self, send: Send) -> int:
        if not self._waiting:
            self._loop.call_soon(self._commit)
        acknowledged: asyncio.Future[int] = self._loop.create_future()
        self._waiting.append((send, acknowledged))
        return await acknowledged

    async def send_alone(self, send: Send) -> int:
        (answer,) = self._database.commit([send])
        if isinstance(answer, Refused):
            raise answer
        return answer

    def _commit(self) -> None:
        taken = [self._waiting.popleft() for _ in range(len(self._waiting) if self._batched else 1)]
        answers: Sequence[int | Exception]
        try:
            answers = self._database.commit([send for send, _ in taken])
        except Exception as error:
            answers = [error] * len(taken)
        for (_, acknowledged), answer in zip(taken, answers, strict=True):
            if acknowledged.cancelled():
                continue
            if isinstance(answer, Exception):
                acknowledged.set_exception(answer)
            else:
                acknowledged.set_result(answer)
        if self._waiting:
            self._loop.call_soon(self._commit)

    async def settle(self) -> None:
        """Inbox rows are part of the send's transaction."""

    async def mark_read(self, user: User, chat: Chat, seq: int) -> None:
        self._database.mark_read(user, chat.number, seq)

    async def sync(self, user: User, limit: int) -> list[Seen]:
        return of_rows(self._database.sync(user, 0, limit))

    async def history(self, user: User, chat: Chat, limit: int) -> list[Seen]:
        return of_rows(self._database.history(user, chat.number, limit))

    async def conversations(self, user: User, limit: int) -> list[Listed]:
        return of_list_rows(self._database.conversations(user, limit))

    async def badge(self, user: User) -> int:
        return self._database.badge(user)

    async def mailbox(self, user: User) -> list[Seen]:
        return await self.sync(user, limit=-1)

    async def close(self) -> None:
        self._database.close()
