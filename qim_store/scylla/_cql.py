"""Runs statements for an event loop, which never waits for the driver."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any, TypeVar

from cassandra import ConsistencyLevel

from qim_store import ConfigError, CorruptEntry, OutcomeUnknown, StoreClosed, Unavailable
from qim_store.contracts import Backend, BackendOptions, Store
from qim_store.contracts.toolkit import Backoff
from qim_store.scylla import _driver
from qim_store.scylla._clock import ClusterClock
from qim_store.scylla._settings import Settings
from qim_store.scylla._statements import Bound, Prepared
from qim_store.scylla._steps import each, in_steps
from qim_store.scylla._turns import Turns

T = TypeVar("T")
Row = tuple[Any, ...]
Write = tuple[str, Row]

STORE = "$store"  # in a statement, stands for the store's number
SMALL_VALUE_MAX_BYTES = 400  # ten rows with such a value can share a request

_PAGE_ROWS = 5_000
_BOUND_AT_ONCE = 4_096  # rows, between two turns of the event loop
_ATTEMPTS = 3
_DEFINE_S = 120
_BUSY_PAUSE_S = 0.002  # while a connection's socket buffer is full
_TIME = "SELECT toUnixTimestamp(now()) FROM system.local WHERE key = 'local'"


class Cql:
    """Reads and plain writes are tried again after a failure. A conditional write is sent once."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = 0  # until the store is found, as are the next two
        self.format = 1  # the store's, as last seen. It may have risen since.
        self.began_in_format_1 = True
        self.conditional_writes = 0
        self.clock = ClusterClock(self._ask_time)
        self.turns = Turns()
        self._session: Any = None
        self._prepared: dict[str, Prepared] = {}
        self._setting_up = asyncio.Lock()
        self._slots = asyncio.Semaphore(settings.concurrency)
        self._waiting: set[asyncio.Future[None]] = set()
        self._answered: deque[asyncio.Future[None]] = deque()
        self._heard = 0.0
        self._waking = False
        self._closed = False
        self._changing = threading.Lock()

    async def read(self, text: str, *values: Any, serial: bool = False) -> list[Row]:
        """Every row. A serial read first settles any conditional write that is in doubt."""
        statement = await self._bind(text, values)
        if serial:
            statement.consistency_level = ConsistencyLevel.LOCAL_SERIAL
        result = await self._persist(statement, writing=False)
        rows = list(result.current_rows)
        while result.paging_state:  # even after an empty page
            result = await self._persist(statement, result.paging_state, writing=False)
            rows += result.current_rows
        return rows

    async def rows(self, text: str, *values: Any, page: int) -> AsyncGenerator[list[Row], None]:
        """A page at a time. One may be short, or empty, and not be the last."""
        statement, position = await self._bind(text, values), None
        statement.fetch_size = page
        while True:
            result = await self._persist(statement, position, writing=False)
            yield result.current_rows
            if not (position := result.paging_state):
                return

    async def write(self, text: str, *values: Any) -> None:
        await self._persist(await self._bind(text, values), writing=True)

    async def write_all(self, writes: Iterable[Write]) -> None:
        """In any order. After an error, any of them may have been made."""
        await each(lambda write: self.write(write[0], *write[1]), writes)

    async def write_rows(self, text: str, rows: Sequence[Row]) -> None:
        """Rows of one partition, in one request."""
        await self._persist(await self._batch(text, rows), writing=True)

    async def write_small(self, text: str, rows: Sequence[Row]) -> None:
        """Like `write_all`, in fewer requests. Each row names one partition, and has no None."""
        if not rows:
            return
        prepared = await self._prepared_for(text)
        replica_of = partial(_driver.first_replica, self._session, self.settings)
        requests: list[list[Bound]] = []
        for step in in_steps(rows, _BOUND_AT_ONCE):
            if requests:
                await asyncio.sleep(0)
            requests += prepared.packed(prepared.by_partition(self.store, step), replica_of)
        await each(lambda own: self._persist(prepared.statement(own), writing=True), requests)

    async def write_packed(self, writes: Iterable[Write]) -> None:
        """`write_small` for several statements."""
        by_text: dict[str, list[Row]] = {}
        for text, row in writes:
            by_text.setdefault(text, []).append(row)
        await each(lambda item: self.write_small(*item), by_text.items())

    async def write_if(self, text: str, rows: Sequence[Row]) -> bool:
        """Rows of one partition: all, or none if a condition fails."""
        statement = await self._batch(text, rows)
        self.conditional_writes += 1
        # The other columns and rows of the answer differ between the two servers.
        return bool((await self._send(statement, None, writing=True)).current_rows[0][0])

    async def define(self, statement: str) -> None:
        """Change the schema. A refusal here is about the cluster's rules, and not damage."""
        try:
            await self.blocking(lambda session: session.execute(statement, timeout=_DEFINE_S))
        except CorruptEntry as error:
            raise ConfigError(str(error)) from None

    async def blocking(self, call: Callable[[Any], T]) -> T:
        """Call a function of the driver's session, in a thread."""
        try:
            if self._session is None:
                queued = time.monotonic()
                async with self._setting_up:
                    self._check_heard_since(queued)
                    await asyncio.to_thread(self._connect)
            self.check_open()
            return await asyncio.to_thread(call, self._session)
        except Exception as error:
            self.check_open()
            raise _driver.translated(error, self.settings, writing=False) from None

    def for_child(self) -> "Cql":
        """One for the same store, with connections of its own, for use after a fork."""
        cql = Cql(self.settings)
        cql.format, cql.began_in_format_1 = self.format, self.began_in_format_1
        return cql

    def check_open(self) -> None:
        if self._closed:
            raise StoreClosed("this store was closed; open it again")

    async def close(self) -> None:
        with self._changing:
            self._closed = True
        for waiter in self._waiting:
            if not waiter.done():
                waiter.set_result(None)
        if self._session is not None:
            await asyncio.to_thread(self._session.shutdown)
            # The rest waits out a timer of the driver's.
            with suppress(RuntimeError):  # no thread can start, so the driver does it at exit
                threading.Thread(target=self._session.cluster.shutdown, name="qim close").start()

    async def _ask_time(self) -> int:
        return int((await self.read(_TIME))[0][0])

    def _check_heard_since(self, queued: float) -> None:
        """Fail a queued call if the cluster is silent, or the queue would time out wave by wave."""
        if time.monotonic() - max(queued, self._heard) >= self.settings.timeout_s:
            raise Unavailable(f"the cluster has not answered for {self.settings.timeout_s} s")

    def _connect(self) -> None:
        if self._session is None and not self._closed:
            session = _driver.connect(self.settings)
            with self._changing:  # its caller may have been cancelled, or closed the store
                if self._session is None and not self._closed:
                    self._session = session
                    return
            session.cluster.shutdown()

    async def _bind(self, text: str, values: Row) -> Any:
        return await self._batch(text, [values])

    async def _prepared_for(self, text: str) -> Prepared:
        if (known := self._prepared.get(text)) is not None:
            return known
        if self._session is None:
            await self.blocking(lambda _: None)
        queued = time.monotonic()
        async with self._setting_up:
            if text not in self._prepared:
                self._check_heard_since(queued)
                query = text.replace(STORE, "?").replace("$.", f'"{self.settings.keyspace}".')
                prepared = await self.blocking(lambda session: session.prepare(query))
                prepared.fetch_size = _PAGE_ROWS
                at = text.count("?", 0, text.index(STORE)) if STORE in text else None
                self._prepared[text] = Prepared(prepared, at)
        return self._prepared[text]

    async def _batch(self, text: str, rows: Sequence[Row]) -> Any:
        prepared = await self._prepared_for(text)
        return prepared.statement([prepared.bind(self.store, row) for row in rows])

    async def _persist(self, statement: Any, position: Any = None, *, writing: bool) -> Any:
        attempt, began, in_doubt = 0, time.monotonic(), None
        backoff = Backoff(0.024, 0.3)
        while True:
            try:
                return await self._send(statement, position, writing=writing)
            except (Unavailable, OutcomeUnknown) as error:
                attempt += 1
                in_doubt = error if isinstance(error, OutcomeUnknown) else in_doubt
                if attempt == _ATTEMPTS or time.monotonic() - began > self.settings.timeout_s:
                    raise in_doubt or error from None
            await backoff.pause()

    async def _send(self, statement: Any, position: Any, *, writing: bool) -> Any:
        queued = time.monotonic()
        async with self._slots:
            self._check_heard_since(queued)
            deadline = time.monotonic() + self.settings.timeout_s
            while True:
                self.check_open()
                waiter = asyncio.get_running_loop().create_future()
                self._waiting.add(waiter)
                response = None
                try:
                    response = self._session.execute_async(statement, paging_state=position)
                    response.add_callbacks(answer := partial(self._answer, waiter), answer)
                    await waiter
                    self.check_open()
                    result, self._heard = response.result(), time.monotonic()
                    return result
                except Exception as error:
                    if not _driver.was_not_sent(error) or time.monotonic() > deadline:
                        failure = _driver.translated(error, self.settings, writing=writing)
                        if failure.retryable and response is not None:
                            _driver.avoid_coordinator(self._session, response)
                        raise failure from None
                finally:
                    self._waiting.discard(waiter)
                await asyncio.sleep(_BUSY_PAUSE_S)

    def _answer(self, waiter: asyncio.Future[None], _: object) -> None:
        """On the driver's thread. Answers that come together share one wake-up of the loop."""
        self._answered.append(waiter)
        if not self._waking:
            self._waking = True
            with suppress(RuntimeError):  # the loop is closed
                waiter.get_loop().call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._waking = False  # first, or an answer could come between the last look and this
        while self._answered:
            if not (waiter := self._answered.popleft()).done():
                waiter.set_result(None)


class ScyllaStore(Store):
    def __init__(self, backend: Backend, options: BackendOptions) -> None:
        super().__init__(backend)
        self._options = options

    def attach(self, cql: Cql) -> None:
        """Create the state that belongs to one process. A forked child calls it again."""
        self._cql = cql

    def shard_turn(self) -> AbstractAsyncContextManager[bool]:
        return self._cql.turns.take()
