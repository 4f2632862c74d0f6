"""The handle that holds the lock: it accepts guests, and carries out their calls."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from math import inf
from time import monotonic
from typing import Self

from msgspec import Raw

from qim_store._base.constants import MIB
from qim_store._base.errors import PageTooLarge, QimError, StoreClosed, StoreLocked, Unavailable
from qim_store._messenger.core import Core
from qim_store._messenger.options import Settings
from qim_store._messenger.sharing import channel, performing, protocol, terms
from qim_store._messenger.sharing.channel import Channel, Listener, Socket
from qim_store._messenger.sharing.protocol import (
    JOIN,
    Answer,
    Call,
    Cancel,
    Delivered,
    Failure,
    FromGuest,
    Taken,
    Terms,
    TookOver,
    decoder,
    encode,
)
from qim_store._runtime.tasks import wait_for_event
from qim_store._runtime.threads import in_thread
from qim_store._storage.stores import Stores
from qim_store._write import jobs
from qim_store._write.signals import DeliveryListener
from qim_store.contracts import Entries

logger = logging.getLogger("qim_store")

_LAST_ANSWERS_S = 1.0  # how long a closing owner keeps the others waiting for a slow call or guest
_ACCEPT_AGAIN_S = 0.1
_CHECK_SOCKET_S = 2.0
_REJOIN_S = 2.0  # for the last owner's guests to come, and ask for the stages
_REPORTS_MAX_BYTES = 64 * MIB

_decode = decoder(FromGuest)


class Owner:
    """With no `core` it belongs to a tool, and calls `give_way` when a guest needs a Messenger."""

    def __init__(
        self, settings: Settings, stores: Stores, core: Core | None, give_way: Callable[[], None]
    ) -> None:
        self.settings = settings
        self.stores = stores
        self.core = core
        self.greeting = terms.greeting_of(settings, stores.mailboxes.backend, is_tool=core is None)
        self.repeats = performing.Repeats(core)
        self._give_way = give_way
        self._loop = asyncio.get_running_loop()
        self._directory = terms.directory_of(settings)
        self._place = channel.file_at(self._directory)
        self._listener: Listener | None = None
        self._checking: asyncio.Task[None] | None = None
        self._guests: set[_Connection] = set()
        self._own_stages = jobs.KINDS if core and core.pipeline.has_workers else frozenset()
        self._running = self._own_stages
        self._stages_lock = asyncio.Lock()
        self._adjusting: set[asyncio.Task[None]] = set()
        self._servers: list[DeliveryListener] = []

    async def listen(self) -> Self:
        if (error := await self._bind()) is not None:
            logger.warning("no other handle can open %s for now: %s", self._directory, error)
        self._checking = asyncio.create_task(self._keep_socket(), name="qim socket")
        return self

    def expect_guests(self) -> None:
        """After a takeover: callers must not fail for the moment in which nothing delivers."""
        if self.core is not None and not self._running:
            self.core.pipeline.handover_until_s = monotonic() + _REJOIN_S

    def serve(self, socket: Socket) -> None:
        self._guests.add(Context().run(_Connection, self, socket))

    async def start_server(
        self, stages: Collection[str], listener: DeliveryListener, fanout_batch_size: int
    ) -> None:
        """For a server in this process: run these stages, and report every delivery."""
        self._add_server(listener, fanout_batch_size, is_new=True)
        self._own_stages |= frozenset(stages)
        await self._run_wanted_stages()

    async def join(self, guest: "_Connection", asked: Terms) -> None:
        if self.core is None:
            if not asked.is_tool:
                self._give_way()
                raise StoreClosed
        else:
            self.core.check_usable()
            await self.core.take_up(asked.retention, asked.id_type, reset_clock=asked.reset_clock)
            if not asked.is_tool:
                await self.core.pipeline.ids.prepare()
            if asked.listens and guest not in self._servers:
                self._add_server(guest, asked.fanout_batch_size, is_new=asked.is_new_listener)
        guest.terms = asked
        await asyncio.shield(self._adjust_stages())

    def leave(self, guest: "_Connection") -> None:
        self._guests.discard(guest)
        if guest in self._servers:
            self._servers.remove(guest)
        self._adjust_stages()

    def delivered(self, entries: Sequence[Entries]) -> None:
        for server in self._servers:
            server.delivered(entries)

    def took_over(self, shard: int) -> None:
        for server in self._servers:
            server.took_over(shard)

    async def close(self) -> None:
        """Call it after the pipeline has closed, and before the stores do."""
        terms.forget(self.greeting)
        try:
            if self._checking is not None:
                self._checking.cancel()
                await asyncio.wait([self._checking])
            if (listener := self._stop_listening()) is not None:
                await in_thread(listener.remove)
            if self._guests:
                self.settings.backend.has_successor = True
                await self._see_guests_out()
        finally:
            for guest in list(self._guests):
                guest.channel.hang_up()
            for task in self._adjusting:
                task.cancel()
            await asyncio.gather(*self._adjusting, return_exceptions=True)
            if self.core is not None:  # a guest may have started them while the pipeline closed
                await self.core.pipeline.stop_workers()

    async def _see_guests_out(self) -> None:
        guests = list(self._guests)
        if writes := [task for guest in guests for task in guest.stop_taking()]:
            await asyncio.wait(writes, timeout=_LAST_ANSWERS_S)
        await asyncio.gather(*(guest.cancel_calls() for guest in guests))
        await asyncio.gather(*(guest.sent(_LAST_ANSWERS_S) for guest in guests))

    async def _bind(self) -> OSError | None:
        try:
            self._listener = await in_thread(partial(Listener, self._directory), undo=_discard)
        except OSError as error:  # a full disk, or a file system that has no sockets
            return error
        self._accept_from_now()
        return None

    async def _keep_socket(self) -> None:
        """Make it again if someone has removed it, or if there was no room for it."""
        while True:
            await asyncio.sleep(_CHECK_SOCKET_S)
            is_missing = self._listener is None or not self._listener.is_in_place()
            if is_missing and channel.file_at(self._directory) == self._place:  # it has not moved
                self._stop_listening()
                with suppress(Unavailable):
                    await self._bind()

    def _stop_listening(self) -> Listener | None:
        listener, self._listener = self._listener, None
        if listener is not None:
            self._loop.remove_reader(listener.socket.fileno())
            listener.socket.close()
        return listener

    def _accept_from_now(self) -> None:
        if self._listener is not None:
            self._loop.add_reader(self._listener.socket.fileno(), self._accept, self._listener)

    def _accept(self, listener: Listener) -> None:
        try:
            self.serve(listener.accept())
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError:  # out of descriptors, so don't spin
            self._loop.remove_reader(listener.socket.fileno())
            self._loop.call_later(_ACCEPT_AGAIN_S, self._accept_from_now)

    def _add_server(
        self, server: DeliveryListener, batch_size: int | None, *, is_new: bool
    ) -> None:
        assert self.core is not None
        if is_new and self._servers:
            raise StoreLocked(
                "another server is running on this store. An lsm:// store has one at a time, "
                "since each would take the other's users to be offline; stop that one first"
            )
        self._servers.append(server)
        pipeline = self.core.pipeline
        pipeline.listener = self
        pipeline.fanout.batch_size = batch_size or pipeline.fanout.batch_size
        for shard in range(self.greeting.shards) if "mailbox" in self._running else ():
            server.took_over(shard)

    def _adjust_stages(self) -> "asyncio.Task[None]":
        task = asyncio.create_task(self._run_wanted_stages())
        self._adjusting.add(task)
        task.add_done_callback(self._adjusting.discard)
        return task

    async def _run_wanted_stages(self) -> None:
        """Deliver on behalf of every handle that would have, for as long as it is open."""
        async with self._stages_lock:
            asked = (guest.terms.stages for guest in self._guests if guest.terms)
            wanted = self._own_stages.union(*asked)
            if self.core is None or self.core.is_closed or wanted == self._running:
                return
            pipeline, self._running = self.core.pipeline, frozenset()
            pipeline.handover_until_s = inf if wanted else 0
            try:
                await pipeline.stop_workers()
                if wanted:
                    pipeline.specialize(wanted)
                    await pipeline.start_workers()
            finally:
                pipeline.handover_until_s = 0
            self._running = wanted


def _discard(listener: Listener) -> None:
    listener.socket.close()
    listener.remove()


class _Connection:
    """The owner's end of the link to one guest."""

    def __init__(self, owner: Owner, socket: Socket) -> None:
        self._owner = owner
        self.terms: Terms | None = None
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._writes: set[int] = set()
        self._is_taking = True
        self._has_skipped_reports = False
        self.channel = Channel(socket, self._receive, self._ended)
        self.channel.send(encode(owner.greeting))

    def delivered(self, entries: Sequence[Entries]) -> None:
        if self._has_skipped_reports:
            return
        if self.channel.unsent_bytes < _REPORTS_MAX_BYTES:
            self.channel.send(encode(Delivered(list(entries))), now=False)
        else:
            self._has_skipped_reports = True
            self.channel.when_sent(self._resume_reports)

    def took_over(self, shard: int) -> None:
        self.channel.send(encode(TookOver(shard)), now=False)

    def stop_taking(self) -> list["asyncio.Task[None]"]:
        """Leave later calls for the next owner. Returns the writes that are under way."""
        self._is_taking = False
        return [self._tasks[number] for number in self._writes]

    async def cancel_calls(self) -> None:
        await asyncio.gather(*self._cancel_all(), return_exceptions=True)

    async def sent(self, timeout_s: float) -> None:
        is_sent = asyncio.Event()
        if self.channel.unsent_bytes:
            self.channel.when_sent(is_sent.set)
            await wait_for_event(is_sent, timeout_s)

    def _resume_reports(self) -> None:
        self._has_skipped_reports = False
        for shard in range(self._owner.greeting.shards):
            self.took_over(shard)

    def _receive(self, frames: list[bytes]) -> None:
        if not self._is_taking:
            return
        try:
            messages: list[FromGuest] = list(map(_decode, frames))
        except ValueError:  # it has another version, which it learns from the greeting
            self.stop_taking()
            self.channel.hang_up()
            return
        writes = [own.number for own in messages if type(own) is Call and performing.writes(own)]
        if not writes:
            self._begin(messages, writes)
            return
        core = self._owner.core
        next_id = b"" if core is None else core.pipeline.ids.lowest_next()
        self.channel.send(encode(Taken(writes[-1], next_id)))
        self.channel.when_sent(partial(self._begin, messages, writes))

    def _begin(self, messages: list[FromGuest], writes: list[int]) -> None:
        if not self._is_taking:
            return
        self._writes.update(writes)
        for message in messages:
            if isinstance(message, Call):
                self._tasks[message.number] = asyncio.create_task(self._answer(message))
            elif isinstance(message, Cancel):
                self._cancel(message.number)
            else:
                self.channel.send(encode(message))

    async def _answer(self, call: Call) -> None:
        reply: Answer | Failure
        try:
            reply = Answer(call.number, Raw(await self._perform(call)))
        except (QimError, PageTooLarge) as error:
            reply = Failure(call.number, protocol.error_record(error))
        except Exception as error:
            logger.exception("a call of %s from another handle has failed", call.name)
            failed = QimError(f"{self._owner.greeting.holder} failed at this call: {error!r}")
            reply = Failure(call.number, protocol.error_record(failed))
        self._writes.discard(call.number)
        self._tasks.pop(call.number, None)
        self.channel.send(encode(reply), now=not self._writes)

    async def _perform(self, call: Call) -> bytes:
        owner = self._owner
        if call.name == JOIN:
            await owner.join(self, decoder(Terms)(call.arguments))
            return encode(None)
        if self.terms is None:
            raise QimError("a guest must join before it makes a call")
        return await performing.perform(call, owner.stores, owner.core, self.terms, owner.repeats)

    def _cancel(self, number: int) -> None:
        self._writes.discard(number)
        if (task := self._tasks.pop(number, None)) is not None:
            task.cancel()

    def _cancel_all(self) -> list["asyncio.Task[None]"]:
        tasks = list(self._tasks.values())
        for number in list(self._tasks):
            self._cancel(number)
        return tasks

    def _ended(self) -> None:
        self._cancel_all()
        self._owner.leave(self)
