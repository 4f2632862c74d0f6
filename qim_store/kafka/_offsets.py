"""Asks where streams start and end."""

import asyncio
import copy
from collections.abc import Collection
from concurrent.futures import Future
from itertools import count
from typing import Any

from confluent_kafka import IsolationLevel, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]
from msgspec import Struct

from qim_store.kafka._admin import Admin
from qim_store.kafka._driver import closed
from qim_store.kafka._names import Names

NO_EPOCH = -1
_SIDES = {"first": OffsetSpec.earliest(), "end": OffsetSpec.latest()}  # type: ignore[no-untyped-call]


class Extent(Struct, frozen=True):
    first: int
    end: int
    leader_epoch: int  # of the broker that gave `end`


async def extents_of(admin: Admin, names: Names, streams: Collection[int]) -> dict[int, Extent]:
    places = {names.place(stream): stream for stream in streams}
    topics = TopicCollection(list({topic for topic, _ in places}))
    attempts = count()

    def request(client: AdminClient, left_s: float) -> dict[object, Future[Any]]:
        # A request to a dead leader must leave time to find its successor.
        wait_s = min(left_s, max(left_s / 3, 1))
        parts: dict[object, Future[Any]] = {}
        if next(attempts):  # or the driver would keep asking the leaders that it remembers
            parts.update(client.describe_topics(topics, request_timeout=wait_s).items())
        for side, spec in _SIDES.items():
            asked = client.list_offsets(
                {TopicPartition(*place): spec for place in places},
                isolation_level=IsolationLevel.READ_UNCOMMITTED,
                request_timeout=wait_s,
            )
            parts |= {(places[p.topic, p.partition], side): part for p, part in asked.items()}
        return parts

    found = await admin.ask(f"give the offsets of {names.prefix}.*", request)
    extents = {}
    for stream in streams:
        first, end = found[stream, "first"], found[stream, "end"]
        epoch = NO_EPOCH if end.leader_epoch is None else end.leader_epoch
        # The two are read apart, and a trim can come between them.
        extents[stream] = Extent(first.offset, max(first.offset, end.offset), epoch)
    return extents


class _Round:
    def __init__(self) -> None:
        self.streams: set[int] = set()
        self.done = asyncio.Event()
        self.outcome: dict[int, Extent] | Exception = closed()


class Offsets:
    """Concurrent callers share a request, but never one that was sent before they called."""

    def __init__(self, admin: Admin, names: Names) -> None:
        self._admin = admin
        self._names = names
        self._next = _Round()
        self._asking: asyncio.Task[None] | None = None

    async def ask(self, streams: Collection[int]) -> dict[int, Extent]:
        own = self._next
        own.streams.update(streams)
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._keep_asking(), name="qim kafka offsets")
        await own.done.wait()
        if isinstance(own.outcome, Exception):
            raise copy.copy(own.outcome)
        return {stream: own.outcome[stream] for stream in streams}

    async def join(self) -> None:
        """After the admin client was stopped, which ends every round."""
        if self._asking is not None:
            await asyncio.wait([self._asking])

    async def _keep_asking(self) -> None:
        while self._next.streams:
            own, self._next = self._next, _Round()
            try:
                own.outcome = await extents_of(self._admin, self._names, own.streams)
            except Exception as error:
                own.outcome = error
            finally:
                own.done.set()
