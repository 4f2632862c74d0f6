"""Doing one thing for every shard, and sharing jobs out among handles."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

from blake3 import blake3

T = TypeVar("T")
Item = TypeVar("Item")


async def for_each(work: Callable[[Item], Awaitable[T]], items: Sequence[Item]) -> list[T]:
    """All at once, so that a network store takes one round trip. None outlives a failure."""
    if len(items) == 1:
        return [await work(items[0])]
    tasks = [asyncio.ensure_future(work(item)) for item in items]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def share_of(owner: bytes, owners: Sequence[bytes], jobs: Iterable[str]) -> list[str]:
    """By rendezvous hashing: a handle that comes or goes moves only its own share."""
    if len(owners) < 2:
        return list(jobs)
    return [
        job
        for job in jobs
        if owner == max(owners, key=lambda rival: blake3(rival + job.encode()).digest(8))
    ]
