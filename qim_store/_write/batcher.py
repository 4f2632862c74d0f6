"""Gathers concurrent calls into batches, in order, so that they share one write and one sync.

There is no timer. A batch is whatever is waiting when the previous one ends.

With a server, one batch at a time would leave this process idle while the server works, and the
reverse. So under load, two batches that have nothing in common may be under way at once.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Hashable, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

from qim_store._base.constants import MIB
from qim_store._base.errors import OutcomeUnknown, Overloaded, QimError, StoreClosed

BATCH_MAX_ITEMS = 1_024
BATCH_MAX_BYTES = 8 * MIB
BATCHES_AT_ONCE = 2
OVERLAP_MIN_ITEMS = 32  # a smaller batch costs the server more than overlapping it would save
QUEUE_MAX_ITEMS = 250_000
QUEUE_MAX_BYTES = 1_024 * MIB

Item = TypeVar("Item")
Answer = TypeVar("Answer")

# An item or a list of them, then their count or None, their size, and the future.
_Job = tuple[Any, int | None, int, asyncio.Future[Any]]


class Overlap(Protocol):
    def may_overlap(self) -> bool:
        """Whether to handle two batches at once. Once this is True, it stays so."""

    def keys_of(self, item: Any) -> Collection[Hashable]:
        """Items that share a key stay in order, and are never in two batches at once."""


class Batcher(Generic[Item, Answer]):
    """`handle` gives an answer or an error for each item.

    `in_doubt` makes the error for an item whose batch was cut short, from the batcher's own.
    """

    def __init__(
        self,
        handle: Callable[[list[Item]], Awaitable[Sequence[Answer | QimError]]],
        in_doubt: Callable[[Item, OutcomeUnknown], QimError] = lambda _, error: error,
        overlap: Overlap | None = None,
    ) -> None:
        self._handle = handle
        self._in_doubt = in_doubt
        self._overlap = overlap
        self._loop = asyncio.get_running_loop()
        self._jobs: deque[_Job] = deque()
        self._items = self._bytes = 0
        self._closing = False
        self._work = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    @property
    def waiting(self) -> int:
        return self._items

    def submit(self, item: Item, size: int) -> asyncio.Future[Answer]:
        """Queue an item of `size` bytes. The future gives its answer, or raises its error.

        Cancelling the future withdraws it only if its batch has not started.
        """
        return self._queue(item, None, size)

    def submit_many(
        self, items: Sequence[Item], size: int
    ) -> asyncio.Future[Sequence[Answer | QimError]]:
        """Like `submit`, for items that stay together and in order. Errors come as answers."""
        return self._queue(items, len(items), size)

    def _queue(self, work: object, count: int | None, size: int) -> asyncio.Future[Any]:
        if self._closing:
            raise StoreClosed("this store was closed; open it again")
        if self._items >= QUEUE_MAX_ITEMS or self._bytes >= QUEUE_MAX_BYTES:
            raise Overloaded("too many writes are waiting; let some finish, then try again")
        future = self._loop.create_future()
        if not self._jobs:
            if self._task.done():
                raise StoreClosed("this store was closed; open it again")
            self._work.set()
        self._jobs.append((work, count, size, future))
        self._items += count or 1
        self._bytes += size
        return future

    async def close(self, timeout_s: float) -> None:
        """Finish what was submitted, for as long as the timeout allows."""
        self._closing = True
        self._work.set()
        await asyncio.wait([self._task], timeout=timeout_s)
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _run(self) -> None:
        overlap = self._overlap
        try:
            while self._jobs or not self._closing:
                if not self._jobs:
                    self._work.clear()
                    await self._work.wait()
                elif overlap and self._items > OVERLAP_MIN_ITEMS and overlap.may_overlap():
                    await self._serve_overlapping(overlap)
                else:
                    await self._serve(self._take())
                    if self._jobs:
                        # Let other tasks run, even if the backend never waits.
                        await asyncio.sleep(0)
        finally:
            self._closing = True
            for *_, future in self._jobs:
                if not future.done():
                    future.set_exception(StoreClosed("the store closed before this write began"))

    async def _serve_overlapping(self, overlap: Overlap) -> None:
        """Keep two batches under way, until too little is waiting."""
        running: dict[asyncio.Task[None], tuple[list[_Job], set[Hashable]]] = {}
        try:
            while running or self._items > OVERLAP_MIN_ITEMS:
                if len(running) < BATCHES_AT_ONCE and self._items >= OVERLAP_MIN_ITEMS:
                    # Equal shares, since each caller tends to come back when it is answered.
                    load = len(self._jobs) + sum(len(jobs) for jobs, _ in running.values())
                    busy = set[Hashable]().union(*(keys for _, keys in running.values()))
                    share = max(OVERLAP_MIN_ITEMS, load // BATCHES_AT_ONCE)
                    jobs, keys = self._take_apart_from(busy, share, overlap)
                    if jobs or not running:
                        running[asyncio.create_task(self._serve(jobs))] = jobs, keys
                        continue
                ended, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for task in ended:
                    del running[task]
                    task.result()
        finally:
            for task, (jobs, _) in running.items():
                task.cancel()
                self._put_back(jobs)  # in case the task has not begun, and so answers none of them
            await asyncio.gather(*running, return_exceptions=True)

    def _take_apart_from(
        self, busy: set[Hashable], share: int, overlap: Overlap
    ) -> tuple[list[_Job], set[Hashable]]:
        """A batch that has none of the `busy` keys, and its own keys.

        It goes over its `share` of jobs only for those that could not run beside it anyway.
        """
        taken, later, own = list[_Job](), list[_Job](), set[Hashable]()
        keys_of = overlap.keys_of
        for job in self._take():
            work, count, _, _ = job
            keys = keys_of(work) if count is None else [k for one in work for k in keys_of(one)]
            if busy.isdisjoint(keys) and (len(taken) < share or not own.isdisjoint(keys)):
                taken.append(job)
                own.update(keys)
            else:
                later.append(job)
                busy.update(keys)  # so that nothing overtakes it
        self._put_back(later)
        return taken, own

    def _take(self) -> list[_Job]:
        """The oldest jobs that are still wanted, as many as fit in a batch."""
        jobs, taken, items, total = self._jobs, [], 0, 0
        while jobs and items < BATCH_MAX_ITEMS and total < BATCH_MAX_BYTES:
            _, count, size, future = job = jobs.popleft()
            self._items -= count or 1
            self._bytes -= size
            if not future.cancelled():
                taken.append(job)
                items += count or 1
                total += size
        return taken

    def _put_back(self, jobs: list[_Job]) -> None:
        self._jobs.extendleft(reversed(jobs))
        for _, count, size, _ in jobs:
            self._items += count or 1
            self._bytes += size

    async def _serve(self, jobs: list[_Job]) -> None:
        batch: list[Item] = []
        for work, count, _, _ in jobs:
            if count is None:
                batch.append(work)
            else:
                batch += work
        if not batch:
            return
        try:
            answers = await self._handle(batch)
        except Exception as error:
            for *_, future in jobs:
                if not future.done():
                    future.set_exception(error)
        except BaseException:
            why = "the store closed during this write; repeat it"
            _answer(jobs, [self._in_doubt(item, OutcomeUnknown(why)) for item in batch])
            raise
        else:
            _answer(jobs, answers)


def _answer(jobs: list[_Job], answers: Sequence[object]) -> None:
    end = 0
    for _, count, _, future in jobs:
        start = end
        end += 1 if count is None else count
        if future.done():
            continue
        if count is not None:
            future.set_result(answers[start:end])
        elif isinstance(answer := answers[start], QimError):
            future.set_exception(answer)
        else:
            future.set_result(answer)


class CallOrder:
    """Keeps a conversation's writes in the order in which their calls began.

    The committer keeps the order in which commands are submitted. But a call may have to wait
    before it can submit: `send_many` goes a batch at a time, and string ids must be looked up. Such
    a call takes a place in line for its conversations, and later calls for those wait behind it.
    """

    def __init__(self) -> None:
        self.last: dict[Hashable, Place] = {}  # by conversation, while anyone is in line for it

    def join(self, conversations: Collection[Hashable]) -> "Place":
        """Take a place in line. Call it before the first await, and use the result in `with`."""
        return Place(self.last, conversations)


class Place:
    def __init__(self, last: "dict[Hashable, Place]", conversations: Collection[Hashable]) -> None:
        self._last = last
        self._conversations = conversations
        self._ahead = {last[key] for key in last.keys() & conversations}
        self._behind: list[Place] = []
        self._is_first = asyncio.Event()
        self._has_left = False
        for place in self._ahead:
            place._behind.append(self)
        last.update(dict.fromkeys(conversations, self))

    async def wait(self) -> None:
        """Wait until every earlier call for these conversations has submitted, or has given up."""
        if self._ahead:
            await self._is_first.wait()

    def leave(self) -> None:
        """Let later calls go. Call it just before the last submission, with no await between."""
        if self._has_left:
            return
        self._has_left = True
        # A call that gives up while it waits stays in line until those ahead of it have left.
        gone = [] if self._ahead else [self]
        while gone:
            place = gone.pop()
            for key in place._conversations:
                if self._last.get(key) is place:
                    del self._last[key]
            for following in place._behind:
                following._ahead.remove(place)
                if not following._ahead:
                    following._is_first.set()
                    if following._has_left:
                        gone.append(following)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()
