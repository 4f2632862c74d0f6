"""Writes to one mailbox shard. Plain writes come first, and one swap of its row makes them visible.

Each owner writes into buckets of its own. A claim closes the last bucket at the shard's present
position. So whatever a dead or stale owner wrote beyond that never shows, even if the log now holds
other records at those offsets.
"""

import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence, Set
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from qim_store import OutcomeUnknown, QimError, Unavailable
from qim_store.contracts import (
    AppendMailboxBatch,
    BackendOptions,
    Delivery,
    DispatchManifest,
    DispatchReceipt,
    Fence,
    LaneWatermark,
    WatermarkAdvance,
)
from qim_store.contracts.toolkit import (
    DISPATCH_PROGRESS_RETENTION_MILLIS,
    ID_LIMIT,
    BatchPlan,
    Codec,
    MailboxShard,
    Progress,
    Record,
    ShardState,
    encode_record,
    plan_batch,
)
from qim_store.scylla import _entries
from qim_store.scylla._cql import STORE, Cql, Write
from qim_store.scylla._entries import Bucket, Cutoffs, Posting
from qim_store.scylla._ledger import Ledger, event_times, time_of
from qim_store.scylla._registers import Cell, Register, Registers
from qim_store.scylla._steps import RACES_MAX, contended, each, in_steps, retries, together

# Progress is forgotten after one or two replay windows, so this matters only if nothing runs.
# After that, the ledger recognizes a repeat.
_TTL_S = 3 * DISPATCH_PROGRESS_RETENTION_MILLIS // 1000

_LOG_OFFSET_BITS = 48  # of a mailbox_seq, below its shard epoch

_IDS = f"WHERE store = {STORE} AND shard = ? AND dispatch_id IN ?"
_POINT = f"UPDATE $.dispatch_progress USING TTL {_TTL_S} SET filed = true {_IDS} AND filing = ?"
_POINTERS = f"SELECT filing FROM $.dispatch_progress {_IDS}"
_BATCH = f"WHERE store = {STORE} AND filing = ?"
_PUT_FILING = f"UPDATE $.dispatch_batch USING TTL {_TTL_S} SET progress = ? {_BATCH}"
_GET_FILING = f"SELECT progress FROM $.dispatch_batch {_BATCH}"


class Filed(Record, frozen=True):
    """The progress of a batch of finished dispatches. It is one row, called a *filing*.

    The ledger names it for the new events of a batch. Any other dispatch id has a pointer to it,
    which costs the servers a partition of its own.
    """

    bucket: int  # the one that was open
    progress: Mapping[bytes, Progress]


_FILED = Codec(Filed)


def _filing(
    shard: int,
    bucket: Bucket,
    progress: Mapping[bytes, Progress],
    filing: bytes,
    in_ledger: Set[bytes] = frozenset(),
) -> list[Write]:
    if not progress:
        return []
    steps = in_steps(list(progress.keys() - in_ledger))
    pointers = [(_POINT, (shard, step, filing)) for step in steps]
    return [(_PUT_FILING, (encode_record(Filed(bucket.number, progress)), filing)), *pointers]


def _new_filing() -> bytes:
    return os.urandom(12)


async def _pointed_to(cql: Cql, shard: int, names: Collection[bytes]) -> set[bytes]:
    """The filings that have any of these ids, including those whose shard swap then failed."""
    pointers = await each(lambda step: cql.read(_POINTERS, shard, step), in_steps(list(names)))
    return {filing for rows in pointers for (filing,) in rows}


class Begun(Record, frozen=True):
    progress: Progress
    bucket: Bucket
    arrived_ms: int


class ShardRow(Record, frozen=True):
    state: ShardState
    bucket: Bucket | None
    begun: Mapping[bytes, Begun]  # dispatches taken step by step, until they are filed
    # Every event that it has taken is in the ledger. So one that is not there has no pointer.
    ledger_is_whole: bool = False

    def finished(self) -> dict[bytes, Progress]:
        unpassed = {name for _, name, _ in self.state.unpassed}
        return {name: own.progress for name, own in self.begun.items() if name not in unpassed}


_ROWS = Codec(ShardRow)


class Events(Struct, frozen=True):
    """What the ledger needs of a batch's dispatches, by their ids. It is empty in format 1."""

    times: Mapping[bytes, int] = {}
    digests: Mapping[bytes, bytes] = {}


_NO_EVENTS = Events()


class Shard(MailboxShard):
    def __init__(
        self,
        cql: Cql,
        number: int,
        options: BackendOptions,
        has_first_format: Callable[[], Awaitable[bool]],
    ) -> None:
        self._has_first_format = has_first_format
        self._ledger = Ledger(cql, number)
        self._cql = cql
        self._number = number
        self._options = options
        self.cutoffs = Cutoffs(cql, number)
        empty = ShardRow(ShardState(), None, {})
        self._row = Register(Registers(cql, "shard_state"), number.to_bytes(2), _ROWS, empty)

    async def row(self) -> ShardRow:
        return (await self._row.read())[1]

    async def read_state(self) -> ShardState:
        return (await self.row()).state

    async def lane_watermarks(self, shard: int) -> list[LaneWatermark]:
        return (await self.read_state()).lane_watermarks()

    async def read_progress(self, dispatch_id: bytes) -> Progress | None:
        return (await self._known(await self.row(), [dispatch_id])).get(dispatch_id)

    async def event_progress(self, dispatch_id: bytes, event_id: bytes) -> Progress | None:
        events = Events({dispatch_id: time_of(event_id)})
        return (await self._known(await self.row(), [dispatch_id], events)).get(dispatch_id)

    async def begin(self, fence: Fence, manifest: DispatchManifest) -> DispatchReceipt:
        return (await self.begin_all(fence, [manifest]))[0]

    async def append(self, batch: AppendMailboxBatch) -> None:
        await self.append_all([batch])

    async def claim(self, shard_epoch: int | None) -> ShardState:
        async with self._row.turn:
            async for _ in retries():
                cell, row = await self._row.read()
                if cell.value is None and (end := await self.cutoffs.last()) is not None:
                    # The row was lost. The log is replayed, into the shard epoch that it had.
                    epoch = (end + 1) >> _LOG_OFFSET_BITS
                    row = replace(row, state=ShardState(shard_epoch=epoch))
                if cell.value is None:
                    row = replace(row, ledger_is_whole=not self._cql.began_in_format_1)
                state = row.state.claimed(os.urandom(16), shard_epoch)
                if await self._open_bucket(cell, row, state, self._arrival_ms(row)):
                    return state
        raise contended()

    async def advance(self, advance: WatermarkAdvance) -> None:
        await self._change(lambda state: state.advanced(advance))

    async def forget(self, before_offset: int) -> None:
        await self._change(lambda state: state.forgetting(before_offset))

    async def begin_all(
        self, fence: Fence, manifests: Sequence[DispatchManifest], events: Events = _NO_EVENTS
    ) -> list[DispatchReceipt]:
        names = [manifest.dispatch_id for manifest in manifests]
        async with self._row.turn:
            async for _ in retries():
                cell, row = await self._row.read()
                row.state.check_fence(fence)
                arrival_ms = self._arrival_ms(row)
                if (bucket := await self._usable_bucket(cell, row, arrival_ms)) is None:
                    continue
                known = await self._known(row, names, events)
                after, receipts, refusal = self._begin(row, bucket, manifests, known, arrival_ms)
                if after.state is not row.state:
                    fresh = [name for name, own in zip(names, receipts, strict=False) if own.fresh]
                    if events is _NO_EVENTS:  # a bare manifest may be of an event
                        after = replace(after, ledger_is_whole=False)
                    filing = _filing(self._number, bucket, row.finished(), _new_filing())
                    await self._cql.write_all(
                        filing + self._taking(fresh, events, bucket, after.state)
                    )
                if after.state is row.state or await self._row.swap(cell, after):
                    if refusal is not None:
                        raise refusal
                    return receipts
        raise contended()

    async def append_all(self, chunks: Sequence[AppendMailboxBatch]) -> None:
        if not chunks:
            return
        first_format = await self._has_first_format()  # before the row; see `reach_seq` below
        row = await self.row()
        known = await self._known(row, [chunk.dispatch_id for chunk in chunks])
        pending = [c for c in chunks if row.state.append(c, known.get(c.dispatch_id))]
        postings = [
            Posting(begun.bucket, begun.arrived_ms, c.mailbox_seq, c.tenant_id, users, c.payload)
            for c in pending
            for begun, users in [(row.begun[c.dispatch_id], c.recipients.tobytes())]
        ]
        if pending:
            # A proof of format 2 replaces any of format 1, so it must reach as far as those can.
            may_replace = self._cql.began_in_format_1 and not first_format
            reach_seq = row.state.begun_seq() if may_replace else 0
            await _entries.put(self._cql, postings, first_format=first_format, reach_seq=reach_seq)
            await self._row.change(partial(_appended, pending))

    async def events_of(self, deliveries: Sequence[Delivery]) -> Events:
        if not deliveries or await self._has_first_format():
            return _NO_EVENTS
        return Events(event_times(deliveries), {own.dispatch_id: own.digest for own in deliveries})

    async def apply(
        self, fence: Fence, deliveries: Sequence[Delivery], events: Events
    ) -> Sequence[int] | None:
        """The batch apply. None means that nothing became visible, and it must go step by step."""
        last = deliveries[-1].log_offset
        async with self._row.turn:
            for _ in range(RACES_MAX):
                cell, row = await self._row.read()
                row.state.check_fence(fence)
                if row.state.unpassed:
                    return None
                arrival_ms = self._arrival_ms(row)
                if (bucket := await self._usable_bucket(cell, row, arrival_ms)) is None:
                    continue
                names = [delivery.dispatch_id for delivery in deliveries]
                known = await self._known(row, names, events)
                plan = plan_batch(row.state, deliveries, list(map(known.get, names)))
                if plan is None or last <= row.state.begun_offset:
                    return None if plan is None else plan.mailbox_seqs
                state = row.state.passed(last, arrival_ms)
                try:
                    await self._write(row, bucket, state, plan, events)
                except (Unavailable, OutcomeUnknown):  # perhaps only some users' replicas are down
                    return None
                if await self._row.swap(cell, replace(row, state=state, begun={})):
                    return plan.mailbox_seqs
        raise contended()

    async def _write(
        self, row: ShardRow, bucket: Bucket, after: ShardState, plan: BatchPlan, events: Events
    ) -> None:
        base, postings, progress = row.state.seq_at(0), [], row.finished()
        for d in plan.fresh:
            seq, users = base + d.log_offset, d.recipients.tobytes()
            postings.append(Posting(bucket, after.arrived_ms, seq, d.tenant_id, users, d.payload))
            progress[d.dispatch_id] = Progress(d.digest, seq, seq)
        # Entries still come before progress: what is filed counts only once the row is swapped.
        name = _new_filing()
        # One with no recipients stands in for a dropped dispatch, and is looked up by its id alone.
        in_ledger = events.times.keys() & {own.dispatch_id for own in plan.fresh if own.recipients}
        in_ledger -= plan.repeats.keys()
        filing = _filing(self._number, bucket, progress | plan.repeats, name, in_ledger)
        filing += self._taking([own.dispatch_id for own in plan.fresh], events, bucket, after, name)
        put = partial(
            _entries.put, self._cql, postings, first_format=await self._has_first_format()
        )
        await together(put, partial(self._cql.write_all, filing))

    def _taking(
        self,
        names: Sequence[bytes],
        events: Events,
        bucket: Bucket,
        after: ShardState,
        filing: bytes = b"",
    ) -> list[Write]:
        times = {name: events.times[name] for name in names if name in events.times}
        return self._ledger.adding(times, bucket.number, after.begun_seq(), filing)

    def _begin(
        self,
        row: ShardRow,
        bucket: Bucket,
        manifests: Sequence[DispatchManifest],
        known: dict[bytes, Progress],
        arrival_ms: int,
    ) -> tuple[ShardRow, list[DispatchReceipt], QimError | None]:
        """Begin the dispatches in order. If one is refused, those before it are still begun."""
        state, finished, receipts, refusal = row.state, row.finished(), [], None
        begun = {name: own for name, own in row.begun.items() if name not in finished}
        for manifest in manifests:
            name, before = manifest.dispatch_id, state
            try:
                state, progress = state.begin(manifest, known.get(name), arrival_ms)
            except QimError as error:
                refusal = error
                break
            receipts.append(progress.receipt(fresh=state is not before and name not in known))
            if state is not before:
                first = begun.get(name) or Begun(progress, bucket, state.arrived_ms)
                begun[name], known[name] = replace(first, progress=progress), progress
        return replace(row, state=state, begun=begun), receipts, refusal

    async def _usable_bucket(self, cell: Cell, row: ShardRow, arrival_ms: int) -> Bucket | None:
        """The open bucket, or None after opening a new one, which is stored before it is used."""
        cluster_ms = await self._cql.clock.now_ms()
        if (
            row.bucket is not None
            and arrival_ms >= row.state.arrived_ms  # readers rely on the order within a bucket
            and row.bucket.takes(arrival_ms, cluster_ms, self._options.mailbox_retention_ms)
        ):
            return row.bucket
        await self._open_bucket(cell, row, row.state, arrival_ms)
        return None

    async def _open_bucket(
        self, cell: Cell, row: ShardRow, state: ShardState, opened_ms: int
    ) -> bool:
        number = max(await self._cql.clock.now_ms(), row.bucket.next_number() if row.bucket else 0)
        after = replace(row, state=replace(state, arrived_ms=opened_ms))
        bucket = Bucket(number, state.begun_seq(), opened_ms, self._options.mailbox_retention_ms)
        if row.bucket is not None:
            await self.cutoffs.put(row.bucket, row.state.begun_seq())
        if not await self._row.swap(cell, replace(after, bucket=bucket)):
            return False
        if row.bucket is None or state.shard_epoch != row.state.shard_epoch:
            await self.cutoffs.put(bucket, bucket.after_seq)  # in case the shard's row is lost
        return True

    def _arrival_ms(self, row: ShardRow) -> int:
        return row.state.arrival_at(self._options.now_ms())

    async def _known(
        self, row: ShardRow, names: Sequence[bytes], events: Events = _NO_EVENTS
    ) -> dict[bytes, Progress]:
        others, found = set(names) - row.begun.keys(), dict[bytes, Progress]()
        times = {name: events.times[name] for name in others if name in events.times}
        taken = await self._ledger.look_up(times)
        taken = [own for own in taken if not others.isdisjoint(own.dispatch_ids)]
        new = set(times if row.ledger_is_whole else ()).difference(*(t.dispatch_ids for t in taken))
        filings = await _pointed_to(self._cql, self._number, others - new)
        filings |= {own.filing for own in taken if own.filing}
        answers = await each(partial(self._cql.read, _GET_FILING), filings)
        batches = _FILED.many(filed for rows in answers for (filed,) in rows)
        buckets = [own.bucket for own in batches] + [own.bucket for own in taken]
        cutoffs = await self.cutoffs.of(buckets, row.bucket)

        def landed_in(bucket: int) -> int:
            return min(row.state.begun_seq(), cutoffs.get(bucket, ID_LIMIT))

        for batch in batches:
            landed_seq = landed_in(batch.bucket)
            for name in others & batch.progress.keys():
                latest = found[name].observed_seq if name in found else 0
                if latest < batch.progress[name].observed_seq <= landed_seq:
                    found[name] = batch.progress[name]
        found |= {name: row.begun[name].progress for name in names if name in row.begun}
        # The ledger has no digests, and of a dispatch's sequence only a bound.
        recalled = {
            name: Progress(events.digests[name], own.through_seq, row.state.forgotten_seq + 1)
            for own in taken
            if own.through_seq <= landed_in(own.bucket)
            for name in times.keys() & own.dispatch_ids & events.digests.keys()
        }
        return recalled | {name: own for name, own in found.items() if row.state.remembered(own)}

    async def _change(self, rule: Callable[[ShardState], ShardState]) -> None:
        await self._row.change(lambda row: (replace(row, state=rule(row.state)), None))


class Stepwise:
    """A shard's steps for one batch. A manifest has no payload, so they carry its events along."""

    def __init__(self, shard: Shard, events: Events) -> None:
        self.begin_all = partial(shard.begin_all, events=events)
        self.append_all = shard.append_all
        self.advance = shard.advance
        self.lane_watermarks = shard.lane_watermarks


def _appended(chunks: Sequence[AppendMailboxBatch], row: ShardRow) -> tuple[ShardRow, None]:
    state, begun = row.state, dict(row.begun)
    for chunk in chunks:
        own = begun.get(chunk.dispatch_id)
        if own is not None and (changed := state.append(chunk, own.progress)) is not None:
            state, begun[chunk.dispatch_id] = changed[0], replace(own, progress=changed[1])
    return replace(row, state=state, begun=begun), None
