"""What each of several processes runs: a blocking handle, or a connection to a SQLite file."""

import fcntl
import gc
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import NamedTuple

import qim_store
from qim_bench.bench.catalog import SQLITE_LOCK_FILE_PEER
from qim_bench.bench.chat.on_messenger import of_events
from qim_bench.bench.chat.on_sqlite import CHECKPOINT_PAGES_EACH, Database
from qim_bench.bench.chat.subject import Refused, Seen, Send, User, of_rows
from qim_bench.bench.job import Job
from qim_bench.bench.meter import Meter
from qim_store.lsm._backend import LsmBackend

_PAGE_EVENTS = 200

Step = tuple[Send, User]  # a message to send, and then a user to sync


class Done(NamedTuple):
    """Times are from `monotonic`, which all the processes of a machine share."""

    seq: int
    started_s: float
    ended_s: float


class Client(ABC):
    def __init__(self, job: Job) -> None:
        self._job, self._meter = job, Meter()
        self._steps: Sequence[Step] = ()
        self._synced: dict[User, list[Seen]] = defaultdict(list)
        self._is_stopped = False

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def send(self, send: Send) -> int:
        """Durable on return. Gives the message's seq in its conversation."""

    @abstractmethod
    def sync(self, user: User) -> list[Seen]:
        """One page, from where this client's last one for the user ended."""

    @abstractmethod
    def settle(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def prepare(self, steps: Sequence[Step]) -> None:
        """Take the input of `send_and_sync`. Call it before `open`."""
        self._steps = steps
        self._meter.workload_is_built()

    def send_and_sync(self, indexes: range, cap_s: float) -> list[Done]:
        """Take these steps in order, until the cap or `stop_loop`. It takes at least one."""
        done, synced = [], self._synced
        with self._meter.timing():
            deadline_s = (started_s := monotonic()) + cap_s
            for index in indexes:
                send, user = self._steps[index]
                seq = self.send(send)
                synced[user] += self.sync(user)
                done.append(Done(seq, started_s, started_s := monotonic()))
                if self._is_stopped or started_s > deadline_s:
                    break
        return done

    def stop_loop(self) -> None:
        self._is_stopped = True

    def catch_up(self, users: Iterable[User]) -> dict[User, list[Seen]]:
        """Sync each user to the end. Gives all that this client has ever synced."""
        for user in users:
            while page := self.sync(user):
                self._synced[user] += page
        return self._synced

    def timed_send(self, send: Send) -> Done:
        started_s = monotonic()
        return Done(self.send(send), started_s, monotonic())

    def peak_mib(self) -> float:
        return self._meter.peak_mib


class StoreClient(Client):
    def open(self) -> None:
        url, parts = self._job.url, self._job.parts
        assert url is not None
        self._im = qim_store.open_blocking(url, log=parts.get("log"), archive=parts.get("archive"))
        self._cursors: dict[User, str] = {}

    def send(self, send: Send) -> int:
        sender, chat, text, key = send
        ack = self._im.send(sender, chat.conversation, text, client_message_id=key)
        return ack.conversation_seq

    def send_many(self, sends: Sequence[Send]) -> list[int]:
        seqs = []
        for answer in self._im.send_many(
            qim_store.Outgoing(sender, chat.conversation, text, client_message_id=key)
            for sender, chat, text, key in sends
        ):
            if isinstance(answer, qim_store.QimError):
                raise answer
            seqs.append(answer.conversation_seq)
        return seqs

    def sync(self, user: User) -> list[Seen]:
        page = self._im.sync(user, self._cursors.get(user), limit=_PAGE_EVENTS)
        self._cursors[user] = page.cursor
        return of_events(page.events)

    def settle(self) -> None:
        self._im.settle()

    def close(self) -> None:
        self._im.close()

    def memtables(self) -> tuple[int, int]:
        """The bytes they hold, and the bytes that fill one. Only for an lsm:// store's owner."""
        backend = self._im._messenger._core.stores.mailboxes.backend
        assert isinstance(backend, LsmBackend)
        catalog = backend.engine.catalog
        held = sum(memtable.size for memtable in catalog.version.memtables)
        return held, catalog.settings.memtable_size


class SqliteClient(Client):
    """A writer that finds the database busy sleeps and tries again, which is SQLite's own way."""

    def open(self) -> None:
        gc.disable()  # as for every peer
        self._database = Database(
            self._job.path, checkpoint_pages=CHECKPOINT_PAGES_EACH, is_shared=True
        )
        self._cursors: dict[User, int] = {}

    def send(self, send: Send) -> int:
        (answer,) = self._database.commit([send])
        if isinstance(answer, Refused):
            raise answer
        return answer

    def sync(self, user: User) -> list[Seen]:
        if rows := self._database.sync(user, self._cursors.get(user, 0), _PAGE_EVENTS):
            self._cursors[user] = rows[-1][3]  # the message's id
        return of_rows(rows)

    def settle(self) -> None:
        """Inbox rows are part of the send's transaction."""

    def close(self) -> None:
        self._database.close()


class LockingSqliteClient(SqliteClient):
    """Writers wait for a lock file, so the kernel wakes the next as soon as one has committed."""

    def open(self) -> None:
        super().open()
        self._lock = os.open(self._job.path / "chat.lock", os.O_RDWR | os.O_CREAT, 0o600)

    def send(self, send: Send) -> int:
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        try:
            return super().send(send)
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def close(self) -> None:
        super().close()
        os.close(self._lock)


def client_for(job: Job) -> Client:
    if job.url is not None:
        return StoreClient(job)
    return LockingSqliteClient(job) if job.contender == SQLITE_LOCK_FILE_PEER else SqliteClient(job)
