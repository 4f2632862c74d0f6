"""Finds what any writer left unpublished, by its markers, and clears up after dead ones."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from qim_store._model.errors import CorruptEntry, QimError, Unavailable
from qim_store.contracts import CommitEvent
from qim_store.scylla._conversations import Conversations
from qim_store.scylla._markers import BUCKETS, Marker, Markers
from qim_store.scylla._steps import each, in_steps

T = TypeVar("T")
Key = TypeVar("Key")

_STEP = 256
_FENCE_ATTEMPTS = 2


class Recovery:
    def __init__(self, rows: Conversations, markers: Markers) -> None:
        self._rows = rows
        self._markers = markers

    async def unpublished(self, limit: int) -> list[CommitEvent]:
        errors: list[QimError] = []
        markers = await _reachable(self._markers.in_buckets, range(BUCKETS), errors)
        keys = list({key: None for marker in markers for key in marker.conversations})
        events: list[CommitEvent] = []
        for step in in_steps(keys, _STEP):
            for seen in await _reachable(self._rows.read_many, step, errors):
                events += seen.row.unpublished
            if len(events) >= limit:
                return events[:limit]
        await each(self._retire, [marker for marker in markers if marker.is_abandoned()])
        if errors and not events:  # so replicas that are down hold back only their own rows
            raise errors[0]
        return events

    async def _retire(self, marker: Marker) -> None:
        """Its writer may only be slow. Rewriting each row fails any swap that is still to come."""

        async def fence(key: bytes) -> bool:
            seen = await self._rows.read(key)
            for _ in range(_FENCE_ATTEMPTS):
                if seen.row.unpublished:
                    return False
                stored, seen = await self._rows.swap(key, seen, seen.row)
                if stored:
                    return True
            return False

        with suppress(QimError):  # the next recovery tries again
            if all(await each(fence, marker.conversations)):
                await each(lambda item: self._rows.discard(*item), marker.staged.items())
                await self._markers.clear([marker])


async def _reachable(
    read: Callable[[Sequence[Key]], Awaitable[list[T]]], keys: Sequence[Key], errors: list[QimError]
) -> list[T]:
    """All at once or, failing that, what can be read one by one."""

    async def one(key: Key) -> list[T]:
        try:
            return await read([key])
        except (Unavailable, CorruptEntry) as error:
            errors.append(error)
            return []

    with suppress(Unavailable, CorruptEntry):
        return await read(keys)
    return [item for found in await each(one, keys) for item in found]
