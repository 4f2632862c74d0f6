"""A base for mailbox stores, which checks every call's arguments and passes it to its shard."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

from qim_store._base import checks
from qim_store._base.errors import InvalidArgument
from qim_store._formats import routing
from qim_store._formats.watermarks import LaneWatermark
from qim_store.contracts.mailbox_types import (
    AppendMailboxBatch,
    DispatchManifest,
    DispatchProgress,
    DispatchReceipt,
    DurabilityReceipt,
    Fence,
    MailboxEntry,
    MailboxPage,
    MailboxRangeQuery,
    WatermarkAdvance,
    check_dispatch_id,
)
from qim_store.contracts.mailboxes import MailboxStore
from qim_store.contracts.shard_state import Progress, ShardState


class MailboxShard(ABC):
    """One shard's storage. Each write applies a rule of `ShardState`, and is durable on return."""

    @abstractmethod
    async def claim(self, shard_epoch: int | None) -> ShardState: ...

    @abstractmethod
    async def begin(self, fence: Fence, manifest: DispatchManifest) -> DispatchReceipt: ...

    @abstractmethod
    async def append(self, batch: AppendMailboxBatch) -> None: ...

    @abstractmethod
    async def advance(self, advance: WatermarkAdvance) -> None: ...

    @abstractmethod
    async def forget(self, before_offset: int) -> None: ...

    @abstractmethod
    async def read_state(self) -> ShardState: ...

    @abstractmethod
    async def read_progress(self, dispatch_id: bytes) -> Progress | None: ...


S = TypeVar("S", bound=MailboxShard)


class ShardedMailboxStore(MailboxStore, ABC, Generic[S]):
    """A subclass writes `list_mailboxes`, and three methods whose arguments are already checked."""

    @abstractmethod
    def _shard(self, number: int) -> S: ...

    @abstractmethod
    async def _scan(self, own: S, lane: int, query: MailboxRangeQuery) -> MailboxPage:
        """`range_scan`, given the user's shard and lane."""

    @abstractmethod
    async def _truncate(self, own: S, lane: int, tenant: int, user: int, through_seq: int) -> int:
        """Drop the user's visible entries through this position, and return the trim boundary."""

    async def claim_shard(self, shard: int, *, shard_epoch: int | None = None) -> Fence:
        return (await self._shard(self._check_shard(shard)).claim(shard_epoch)).fence(shard)

    async def begin_dispatch(self, fence: Fence, manifest: DispatchManifest) -> DispatchReceipt:
        own = self._shard(self._check_fence(fence))
        checks.instance("manifest", manifest, DispatchManifest).check()
        return await own.begin(fence, manifest)

    async def append_batch(self, batch: AppendMailboxBatch) -> DurabilityReceipt:
        self._check_shard(checks.instance("batch", batch, AppendMailboxBatch).shard)
        batch.check()
        users = batch.recipients.tobytes()
        routing.check_recipients(batch.tenant_id, users, self.shards, batch.shard)
        if any(lane != batch.lane for lane, _ in routing.split_by_lane(batch.tenant_id, users)):
            raise InvalidArgument(f"a recipient is not in lane {batch.lane}")
        await self._shard(batch.shard).append(batch)
        return DurabilityReceipt(self.backend.durability)

    async def advance_watermark(self, advance: WatermarkAdvance) -> None:
        checks.instance("advance", advance, WatermarkAdvance).check()
        await self._shard(self._check_fence(advance.fence)).advance(advance)

    async def dispatch_progress(self, shard: int, dispatch_id: bytes) -> list[DispatchProgress]:
        own = self._shard(self._check_shard(shard))
        check_dispatch_id(dispatch_id)
        progress = await own.read_progress(dispatch_id)
        return progress.by_lane() if progress else []

    async def lane_watermarks(self, shard: int) -> list[LaneWatermark]:
        return (await self._shard(self._check_shard(shard)).read_state()).lane_watermarks()

    async def unpassed_dispatches(self, shard: int) -> dict[int, bytes]:
        state = await self._shard(self._check_shard(shard)).read_state()
        return {offset: dispatch_id for offset, dispatch_id, _ in state.unpassed}

    async def forget_progress(self, shard: int, before_offset: int) -> None:
        await self._shard(self._check_shard(shard)).forget(before_offset)

    async def range_scan(self, query: MailboxRangeQuery) -> MailboxPage:
        checks.instance("query", query, MailboxRangeQuery).check()
        self.backend.check_open()
        shard, lane = routing.route(query.tenant_id, query.user_id, self.backend.shards)
        return await self._scan(self._shard(shard), lane, query)

    async def truncate_before(self, tenant_id: int, user_id: int, before: int) -> int:
        checks.identifier("tenant_id", tenant_id)
        checks.identifier("user_id", user_id)
        through_seq = max(0, checks.identifier("before", before) - 1)
        self.backend.check_open()
        shard, lane = routing.route(tenant_id, user_id, self.backend.shards)
        return await self._truncate(self._shard(shard), lane, tenant_id, user_id, through_seq)


def first_page(
    query: MailboxRangeQuery, entries: Iterable[MailboxEntry], through_seq: int
) -> MailboxPage:
    """Cut the query's page from `entries`. native/mailbox.c and mailbox_scan.lua do the same.

    `entries` are all those from the query's start through `through_seq`, or more than fit.
    """
    taken: list[MailboxEntry] = []
    size = 0
    for entry in entries:
        size += len(entry.payload)
        if taken and (len(taken) == query.max_items or size > query.max_bytes):
            return MailboxPage(taken, taken[-1].mailbox_seq, True)
        taken.append(entry)
    return MailboxPage(taken, through_seq, False)
