"""Asks where streams start and end."""

import asyncio
import copy
from collections.abc import Collection
from typing import Any

from confluent_kafka import IsolationLevel, TopicPartition
from confluent_kafka.admin import OffsetSpec  # type: ignore[attr-defined]
from msgspec import Struct

from qim_store.kafka._admin import Admin, one_try_s
from qim_store.kafka._driver import closed
from qim_store.kafka._names import Names

NO_EPOCH = -1
_FIRST, _END = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]


class Extent(Struct, frozen=True):
    first: int
    end: int
    leader_epoch: int  # of the broker that gave `end`


async def extents_of(admin: Admin, names: Names, streams: Collection[int]) -> dict[int, Extent]:
    places = {names.place(stream): stream for stream in streams}

    async def ask(spec: OffsetSpec) -> dict[int, Any]:
        found = await admin.ask(
            f"give the offsets of {names.prefix}.*",
            lambda client, left_s: client.list_offsets(
                {TopicPartition(*place): spec for place in places},
                isolation_level=IsolationLevel.READ_UNCOMMITTED,
                request_timeout=one_try_s(left_s),
            ),
            leaders_of=places,
        )
        return {places[p.topic, p.partition]: answer for p, answer in found.items()}

    # In turn: a failure of the first makes the driver forget the leaders that the second needs.
    firsts, ends = await ask(_FIRST), await ask(_END)
    extents = {}
    for stream in streams:
        first, end = firsts[stream], ends[stream]
        epoch = NO_EPOCH if end.leader_epoch is None else end.leader_epoch
        # A restore can come between the two.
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
