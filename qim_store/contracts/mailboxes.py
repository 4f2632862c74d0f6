"""The MailboxStore contract: each user's ordered entries, and how far each lane is complete."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from qim_store._base import checks
from qim_store._formats import routing
from qim_store._formats.watermarks import LaneWatermark
from qim_store.contracts._stepwise import OneByOne, apply_stepwise
from qim_store.contracts.backend import Store
from qim_store.contracts.mailbox_types import (
    AppendMailboxBatch,
    ApplyResult,
    Delivery,
    DispatchManifest,
    DispatchProgress,
    DispatchReceipt,
    DurabilityReceipt,
    Fence,
    MailboxPage,
    MailboxRangeQuery,
    MailboxRows,
    WatermarkAdvance,
    check_deliveries,
    lane_mask,
)

# Gets a tenant and the packed users, in any order, who have new entries. None: anyone may have.
NewsListener = Callable[[tuple[int, bytes] | None], None]


class MailboxStore(Store, ABC):
    """Every write here is durable on return, and a bad argument writes nothing.

    A dispatch is begun, appended chunk by chunk, and made visible by advancing watermarks. An entry
    is kept until it is truncated, older than the store's retention, or pushed out by the store's
    cap on one user's entries. The highest entry that a user has lost in one of these ways is their
    *trim boundary*, which is kept for ever. See `retention.py`.
    """

    @property
    def shards(self) -> int:
        return self.backend.shards

    def shard_of(self, tenant_id: int, user_id: int) -> int:
        """The shard that holds a user's mailbox."""
        checks.identifier("tenant_id", tenant_id)
        checks.identifier("user_id", user_id)
        return routing.route(tenant_id, user_id, self.shards)[0]

    @abstractmethod
    async def claim_shard(self, shard: int, *, shard_epoch: int | None = None) -> Fence:
        """Become the shard's owner. Every earlier fence then gets `Fenced`.

        A higher `shard_epoch` moves the shard to another log: offsets may start again, and
        watermarks become absent, while entries stay. No lane may be behind then.

        After `OutcomeUnknown` or cancellation the shard may have no owner; claim it again.
        """

    @abstractmethod
    async def begin_dispatch(self, fence: Fence, manifest: DispatchManifest) -> DispatchReceipt:
        """Fix a dispatch's `mailbox_seq` and chunks. The first call for an id decides both.

        Raises CorruptEntry for a known id with another digest; Conflict for an unknown id at
        an offset that the shard has reached, unless progress there was forgotten; and
        Overloaded while a lane is 4,096 dispatches behind.
        """

    @abstractmethod
    async def append_batch(self, batch: AppendMailboxBatch) -> DurabilityReceipt:
        """Store one chunk's entries, then or with them its progress, never the other way round.

        A chunk that is not pending changes nothing, so a replay brings no trimmed entry back.
        No fence is needed, since no reader sees the entries before their watermark moves.
        """

    @abstractmethod
    async def advance_watermark(self, advance: WatermarkAdvance) -> None:
        """Move the watermarks of all the lanes, or of none. A lane already there counts as moved.

        Raises Conflict if a lane is not at `expected_previous`, lacks a chunk of any dispatch
        through `log_offset`, or would pass the last offset begun.
        """

    @abstractmethod
    async def dispatch_progress(self, shard: int, dispatch_id: bytes) -> list[DispatchProgress]:
        """One for each of the 64 lanes, or none for a dispatch that is unknown or forgotten.

        If the dispatch has recipients and its payload is a CommitEvent, use `event_progress`.
        """

    async def event_progress(
        self, shard: int, dispatch_id: bytes, event_id: bytes
    ) -> list[DispatchProgress]:
        """`dispatch_progress` for an event's dispatch, which a store may file by the event's id."""
        return await self.dispatch_progress(shard, dispatch_id)

    @abstractmethod
    async def lane_watermarks(self, shard: int) -> list[LaneWatermark]:
        """One for each of the 64 lanes."""

    async def unpassed_dispatches(self, shard: int) -> dict[int, bytes]:
        """By log offset, the id of each begun dispatch that some lane has yet to pass.

        Only a repair calls it, for a log that has lost some of them. By default none is known, and
        such a shard can't be repaired.
        """
        self._check_shard(shard)
        return {}

    @abstractmethod
    async def range_scan(self, query: MailboxRangeQuery) -> MailboxPage:
        """Entries at or below the user's watermark. The caller has authorized the query.

        Both maximums are soft: a page holds at least one entry, and never part of one. It covers
        through its last entry if `has_more`, else through the watermark or `up_to_seq`, even where
        that is below `after_seq`. Raises CursorExpired if `after_seq` is below the user's trim
        boundary.
        """

    @abstractmethod
    async def truncate_before(self, tenant_id: int, user_id: int, before: int) -> int:
        """Drop the user's visible entries below `before`. Returns their trim boundary, or 0."""

    @abstractmethod
    async def forget_progress(self, shard: int, before_offset: int) -> None:
        """Forget the dispatches that were last seen below this offset, and that every lane passed.

        The caller guarantees that those dispatches will not be added to the log again.
        """

    @abstractmethod
    async def list_mailboxes(
        self, page_token: bytes | None, limit: int
    ) -> tuple[Sequence[tuple[int, int]], bytes | None]:
        """About `limit` (tenant, user) pairs, and the next page's token: None after the last.

        A listing starts at `page_token=None`. It shows, in no order, each mailbox that had a
        visible entry or a trim boundary by then. It may repeat a mailbox, or show one that has
        neither, and any page may be empty. A token is good for any handle, but only within one
        `unbroken` block.
        """

    async def apply_dispatches(
        self,
        fence: Fence,
        deliveries: Sequence[Delivery],
        *,
        lanes: Sequence[int] | None = None,
        patience: float | None = None,
    ) -> ApplyResult:
        """Begin, append and advance for whole dispatches, given in log order.

        A lane that fails, or makes no headway for `patience` seconds, is reported in `behind`
        and holds back no other. A store that is slow for all lanes may wait longer. Finish such a
        lane by passing the deliveries above its watermark again.
        After an error or cancellation, the first of them may have been applied; pass them all
        again. `lanes` limits the work to some lanes. An override must end in the same state as
        this.
        """
        self._check_apply(fence, deliveries, lanes, patience)
        return await apply_stepwise(OneByOne(self), fence, deliveries, lanes, patience)

    async def page_rows(self, query: MailboxRangeQuery, join: bool) -> MailboxRows:
        """What `range_scan` gives, for `sync`. Override it to send the messages along.

        `join` says that the messages are in this backend, and that each payload is a CommitEvent.
        For an event of kind 0, a new message, the store may then add what `MessageStore.get_rows`
        gives for its `conversation` and `seq`, read no earlier than the entry. For any other entry
        it gives None. It may do so for any entry at all, since the caller fetches what it lacks.
        With `join` it may also fill in `viewer`, which must be read no earlier than the entries.
        """
        page = await self.range_scan(query)
        seqs = struct.pack(f">{len(page.entries)}Q", *[own.mailbox_seq for own in page.entries])
        payloads = [entry.payload for entry in page.entries]
        return MailboxRows(seqs, payloads, None, page.covered_through_seq, page.has_more)

    async def follow(self, shard: int, listener: NewsListener) -> bool:
        """Tell `listener` of the entries that any handle makes visible here. False if it can't.

        The listener gets None when news may have been missed, and following may then have ended.
        Call this again after that; repeating it is cheap.
        """
        self._check_shard(shard)
        return False

    def _check_shard(self, shard: object) -> int:
        self.backend.check_open()
        return checks.integer("shard", shard, 0, self.shards - 1)

    def _check_fence(self, fence: object) -> int:
        if not isinstance(fence, Fence):
            raise checks.wrong_type("fence", "the result of claim_shard()", fence)
        return self._check_shard(fence.shard)

    def _check_apply(
        self,
        fence: Fence,
        deliveries: Sequence[Delivery],
        lanes: Sequence[int] | None,
        patience: float | None,
        *,
        recipients: bool = True,
    ) -> int:
        """Returns the shard. Pass `recipients=False` to check their routing in another way."""
        shard = self._check_fence(fence)
        check_deliveries(deliveries)
        if recipients:
            self._check_recipients(shard, deliveries)
        if lanes is not None:
            lane_mask(lanes)
        if patience is not None:
            checks.seconds("patience", patience)
        return shard

    def _check_recipients(self, shard: int, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            users = delivery.recipients.tobytes()
            routing.check_recipients(delivery.tenant_id, users, self.shards, shard)
