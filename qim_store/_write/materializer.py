"""Writes dispatches into mailboxes, and reads mailboxes by signed cursor.

This is the specification's `MailboxMaterializer`, and it is public. Within the library,
`shard_worker` writes through `_apply`, and `_read/sync.py` reads through `_pull`.
"""

from array import array
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from qim_store._base import checks
from qim_store._base.constants import ID_LIMIT, LOG_OFFSET_MAX
from qim_store._base.errors import (
    CursorExpired,
    CursorRebased,
    Fenced,
    InvalidArgument,
    LaneNotReady,
    PermissionDenied,
    ReadinessFailed,
)
from qim_store._formats import cursors, ids, migration_history
from qim_store._formats.records import GroupDispatch
from qim_store._storage.old_cursors import MigrationHistory
from qim_store._storage.walking import trim_boundary
from qim_store.contracts import (
    ApplyResult,
    CommitLog,
    Delivery,
    Fence,
    LaneWatermark,
    MailboxPage,
    MailboxRangeQuery,
    MailboxRows,
    MailboxStore,
)

_LAST_SEQ = ID_LIMIT - 1

Page = TypeVar("Page", MailboxPage, MailboxRows)


class DispatchLogRecord(Struct, frozen=True):
    shard: int
    shard_epoch: int
    log_offset: int
    dispatch: GroupDispatch


class PushBatch(Struct, frozen=True):
    """News for connected devices. The entries are durable already, so it may be dropped."""

    tenant_id: int
    recipients: bytes  # packed users
    mailbox_seq: int
    payload: bytes


class ShardTakeover(Struct, frozen=True):
    shards: Sequence[int]


class ShardReadiness(Struct, frozen=True):
    shard: int
    shard_epoch: int
    replay_from: int  # the log offset to read next
    lanes_behind: Sequence[int]  # these answer LaneNotReady until they have replayed


class MailboxPullRequest(Struct, frozen=True):
    actor: tuple[int, int]  # the authenticated tenant and user
    tenant_id: int
    user_id: int
    device: str = "default"
    cursor: str | None = None
    max_items: int = 200


def replay_from(marks: Sequence[LaneWatermark]) -> int:
    """The first log offset that some lane has not passed."""
    return min(0 if mark.log_offset is None else mark.log_offset + 1 for mark in marks)


class MailboxMaterializer:
    """Serves the mailboxes of one store.

    `secret` signs cursors. It is 32 random bytes, and must stay the same for the life of the store.
    """

    def __init__(self, store: MailboxStore, log: CommitLog, *, secret: bytes) -> None:
        if type(secret) is not bytes or len(secret) != cursors.SECRET_BYTES:
            raise InvalidArgument(f"secret must be {cursors.SECRET_BYTES} random bytes")
        self._store = store
        self._log = log
        self._signer = cursors.Signer(secret)
        self._history = MigrationHistory(store.backend)
        self._fences: dict[int, Fence] = {}
        self._replay_through: dict[int, int] = {}

    async def prepare_takeover(self, takeover: ShardTakeover) -> list[ShardReadiness]:
        """Claim shards. Raises ReadinessFailed where watermarks and log don't fit together."""
        return [await self._take_over(shard) for shard in takeover.shards]

    async def materialize(self, record: DispatchLogRecord) -> list[PushBatch]:
        return await self.materialize_many([record])

    async def materialize_many(self, records: Sequence[DispatchLogRecord]) -> list[PushBatch]:
        """Each shard's records must be in log order. After an error, pass them again."""
        by_shard: dict[int, list[DispatchLogRecord]] = {}
        for record in records:
            if record.shard_epoch != self._fence(record.shard).shard_epoch:
                raise InvalidArgument(f"a record is not from shard {record.shard}'s present log")
            by_shard.setdefault(record.shard, []).append(record)
        pushes = []
        for shard, own in by_shard.items():
            dispatches = [record.dispatch for record in own]
            result = await self._apply(shard, [record.log_offset for record in own], dispatches)
            for error in result.behind.values():
                raise error
            pushes += [
                PushBatch(dispatch.tenant_id, dispatch.recipients, seq, dispatch.payload)
                for dispatch, seq in zip(dispatches, result.mailbox_seqs, strict=True)
            ]
        return pushes

    async def pull_mailbox(self, request: MailboxPullRequest) -> MailboxPage:
        """Return the entries after the request's cursor. Make the next cursor with `cursor_at`."""
        tenant, user = request.tenant_id, request.user_id
        if request.actor != (tenant, user):
            raise PermissionDenied("a user may pull only their own mailbox")
        return await self._pull(request, self._store.shard_of(tenant, user), self._store.range_scan)

    async def _pull(
        self,
        request: MailboxPullRequest,
        shard: int,
        fetch: Callable[[MailboxRangeQuery], Awaitable[Page]],
    ) -> Page:
        tenant, user = request.tenant_id, request.user_id
        try:
            after = await self._position(request, shard)
            page = await fetch(MailboxRangeQuery(tenant, user, after, request.max_items))
        except CursorExpired as error:
            oldest = await trim_boundary(self._store, tenant, user)
            error.resume_cursor = await self.cursor_at(tenant, user, request.device, oldest)
            raise
        reached = page.covered_through_seq
        needed = max(after or 0, self._replay_through.get(shard, 0))
        if page.has_more and reached < needed:  # a full page doesn't show the lane's watermark
            beyond = await self._store.range_scan(MailboxRangeQuery(tenant, user, _LAST_SEQ, 1))
            reached = beyond.covered_through_seq
        if reached < needed:
            raise LaneNotReady("this mailbox is still replaying its log; try again shortly")
        return page

    async def cursor_at(self, tenant_id: int, user_id: int, device: str, seq: int) -> str:
        """Make a cursor that has passed everything through `seq`. A page must have covered it."""
        token = await self._token(self._store.shard_of(tenant_id, user_id), seq)
        scope = cursors.mailbox_scope(tenant_id, user_id, checks.label("device", device))
        return self._signer.sign(scope, cursors.POSITION.pack(seq, token))

    async def _apply(
        self,
        shard: int,
        offsets: Sequence[int],
        dispatches: Sequence[GroupDispatch],
        lanes: Sequence[int] | None = None,
        patience: float | None = None,
    ) -> ApplyResult:
        fence = self._fence(shard)
        deliveries = [
            Delivery(d.dispatch_id, d.digest, at, d.tenant_id, array("Q", d.recipients), d.payload)
            for at, d in zip(offsets, dispatches, strict=True)
            if d.target_shard == shard
        ]
        if len(deliveries) < len(dispatches):
            raise InvalidArgument(f"shard {shard}'s log holds a dispatch for another shard")
        # The log records must be durable before the watermarks that pass them. Otherwise a crash
        # could give their offsets to new records, which would then be skipped.
        await self._log.hand_over(self._store)
        return await self._store.apply_dispatches(fence, deliveries, lanes=lanes, patience=patience)

    def _fence(self, shard: int) -> Fence:
        if shard not in self._fences:
            raise Fenced(f"shard {shard} is not this materializer's; call prepare_takeover")
        return self._fences[shard]

    async def _take_over(self, shard: int) -> ShardReadiness:
        # Inline writes go on meanwhile, and move both ends of the log along with the watermarks.
        # So read the log's start before the watermarks, and its end after them.
        first = (await self._log.bounds(shard)).first
        # Claim before reading them, so that the old owner can't move them afterwards.
        fence = await self._store.claim_shard(shard)
        marks = await self._store.lane_watermarks(shard)
        starts = [replay_from([mark]) for mark in marks]
        bounds = replace(await self._log.bounds_reaching(shard, max(starts)), first=first)
        if any((mark.recomputed or 0) < (mark.floor or 0) for mark in marks):
            raise ReadinessFailed(f"a watermark of shard {shard} has fallen below its floor")
        bounds.check(shard, min(starts))
        bounds.check(shard, max(starts))
        self._fences[shard] = fence
        behind = [
            lane for lane, start in enumerate(starts) if max(start, bounds.checkpoint) < bounds.end
        ]
        if behind:
            self._replay_through[shard] = ids.mailbox_seq(fence.shard_epoch, bounds.end - 1)
        return ShardReadiness(shard, fence.shard_epoch, min(starts), behind)

    async def _position(self, request: MailboxPullRequest, shard: int) -> int | None:
        """Check the request's cursor, and return its `mailbox_seq` in this store."""
        device = checks.label("device", request.device)
        if request.cursor is None:
            return None
        scope = cursors.mailbox_scope(request.tenant_id, request.user_id, device)
        seq, token = cursors.POSITION.unpack(self._signer.verify("cursor", scope, request.cursor))
        if (past := self._history.known) is None:
            past = await self._history.migrations()
        if past and seq < ids.mailbox_seq(migration_history.live_epoch(past[:-1]) + 1, 0):
            seq = await self._history.mailbox_position(
                request.tenant_id, request.user_id, seq, token
            )
        elif token != await self._token(shard, seq):
            seq = None
        if seq is None:
            raise CursorRebased(
                "the store was restored or rolled back to before this cursor; rebuild from "
                "conversations() and history()"
            )
        return int(seq)

    async def _token(self, shard: int, seq: int) -> bytes:
        """The token of the log epoch that holds `seq`. A cursor carries it to detect a rollback."""
        epoch, offset = ids.split_mailbox_seq(seq)
        if (past := self._history.known) is None:
            past = await self._history.migrations()
        if past and seq and epoch < past[-1].live_epoch:
            return past[-1].token
        if not seq or offset == LOG_OFFSET_MAX:  # before the log's first record
            return cursors.NO_TOKEN
        return await self._log.stretch_token(shard, offset) or cursors.NO_TOKEN
