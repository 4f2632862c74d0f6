"""Waiting for the stack, whose answers may be errors until it has recovered."""

import asyncio
from time import monotonic

from qim_store import OutcomeUnknown, QimError


async def until(attempt, every_s=0.05):
    """Until `attempt` gives something true. The caller bounds the wait."""
    while True:
        try:
            if result := await attempt():
                return result
        except QimError as error:
            if not (error.retryable or isinstance(error, OutcomeUnknown)):
                raise
        await asyncio.sleep(every_s)


async def timed(work, since, patience_s):
    """The seconds from `since` until `work` is done, or None if it takes too long."""
    try:
        async with asyncio.timeout(since + patience_s - monotonic()):
            await work
    except TimeoutError:
        return None
    return round(monotonic() - since, 2)


async def together(works):
    """As `gather`, but none outlives a failure."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(work) for work in works]
    return [task.result() for task in tasks]
