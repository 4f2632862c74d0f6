"""Message records, for the message store and for the archive.

A cell's timestamp comes from `MessageRecord.stamp`, which rises with every change. So the
newest version of a message wins, whatever order the writes come in.

Sequences have gaps, so a gap alone does not show that a record was lost. In format 2, each record
therefore has a *twin*: an empty row under its negated sequence, which is written in the same
mutation, and expires or is purged no later. Twins are read only where a read meets a gap. A row of
`history_index` has a twin too, under the bucket's complement.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial

from msgspec.structs import replace

from qim_store import CorruptEntry
from qim_store.contracts import BackendOptions, MessageArchive, MessageRecord
from qim_store.contracts.toolkit import KIB, Codec, check_keys, check_scan, encode_record
from qim_store.scylla._cql import STORE, Cql, Row, ScyllaStore, Write
from qim_store.scylla._schema import ttl_for
from qim_store.scylla._steps import each, steps_by_key, together

BUCKET_BITS = 12  # so a partition has 4,096 records at most

_INLINE_BODY_MAX_BYTES = KIB  # larger ones are kept apart, so that counting unread skips them
_EXPIRY_GRACE_S = 3_600  # for readers whose clocks are behind
_TWINS_IN_A_READ = 50
_REREADS_MAX = 8

_CHAT = f"WHERE store = {STORE} AND conversation = ?"
_VERSIONED = "USING TTL ? AND TIMESTAMP ? SET record = ?"
_PUT = f"UPDATE $.message_record {_VERSIONED} {_CHAT} AND bucket = ? AND seq = ?"
_PUT_BODY = f"UPDATE $.message_body {_VERSIONED} {_CHAT} AND seq = ?"
_PUT_INDEX = f"INSERT INTO $.history_index (store, conversation, bucket) VALUES ({STORE}, ?, ?)"
_GET = f"SELECT seq, record FROM $.message_record {_CHAT} AND bucket = ? AND seq IN ?"
_GET_BODY = f"SELECT record FROM $.message_body {_CHAT} AND seq = ?"
_ALL = f"SELECT record, writetime(record) FROM $.message_record {_CHAT} AND bucket = ? AND seq > 0"
# At the record's own timestamp: a replay of it stays deleted, and a later revision shows.
_DELETE = f"DELETE FROM $.message_record USING TIMESTAMP ? {_CHAT} AND bucket = ? AND seq = ?"
_DELETE_BODY = f"DELETE FROM $.message_body USING TIMESTAMP ? {_CHAT} AND seq = ?"
_RANGE = f"FROM $.message_record {_CHAT} AND bucket = ? AND seq > ? AND seq < ?"
_SCAN = f"SELECT seq, record {_RANGE} ORDER BY seq {{}} LIMIT ?"
_SEQS = f"SELECT seq {_RANGE}"
_NEXT_BUCKET = (
    f"SELECT bucket FROM $.history_index {_CHAT} AND bucket >= ? AND bucket <= ? "
    "ORDER BY bucket {} LIMIT 1"
)

MESSAGES = Codec(MessageRecord)


class History:
    def __init__(self, cql: Cql, options: BackendOptions) -> None:
        self._cql = cql
        self._options = options

    async def put(self, records: Sequence[MessageRecord], *, twins: bool) -> None:
        """Write large bodies, then records, then their index, so no pointer ever dangles."""
        large: list[Write] = []
        outdated: list[Write] = []
        rows: list[Row] = []
        index: set[Row] = set()
        trusted_ms, cluster_ms = self._options.trusted_ms(), await self._cql.clock.now_ms()
        for record in records:
            key, seq, timestamp = record.conversation, record.seq, record.stamp + 1
            ttl = _ttl(record, trusted_ms, cluster_ms)
            if record.body_size > _INLINE_BODY_MAX_BYTES:
                large.append((_PUT_BODY, (ttl, timestamp, encode_record(record), key, seq)))
                record = replace(record, body=None)
            elif record.stamp:
                outdated.append((_PUT_BODY, (1, timestamp, b"", key, seq)))
            bucket = seq >> BUCKET_BITS
            # The twin comes first, so it expires no later if each statement reads the clock anew.
            if twins:  # a request has an even number of a partition's rows, so none parts a pair
                rows.append((ttl, timestamp, b"", key, bucket, -seq))
            rows.append((ttl, timestamp, encode_record(record), key, bucket, seq))
            if bucket:  # bucket 0, which is all that most conversations have, is taken to exist
                index.update([(key, bucket), (key, ~bucket)] if twins else [(key, bucket)])
        await self._cql.write_all(large)
        await self._cql.write_small(_PUT, rows)
        await self._cql.write_packed([*outdated, *((_PUT_INDEX, row) for row in index)])

    async def get(
        self, refs: Sequence[tuple[bytes, int]], *, bodies: bool
    ) -> list[MessageRecord | None]:
        found: dict[tuple[bytes, int], MessageRecord | None]
        records = MESSAGES.many((await self._stored(refs)).values())
        found = {(record.conversation, record.seq): record for record in records}
        if bodies:
            brief = [(record.conversation, record.seq) for record in records if record.body is None]
            found.update(zip(brief, await each(self._whole, brief), strict=True))
        return [found.get(ref) for ref in refs]

    async def get_rows(self, refs: Sequence[tuple[bytes, int]]) -> list[bytes | None]:
        return list(map((await self._stored(refs)).get, refs))

    async def scan(
        self, conversation: bytes, after: int, before: int, limit: int, *, newest_first: bool
    ) -> list[MessageRecord]:
        return MESSAGES.many(await self.scan_rows(conversation, after, before, limit, newest_first))

    async def scan_rows(
        self, conversation: bytes, after: int, before: int, limit: int, newest_first: bool
    ) -> list[bytes]:
        found: list[bytes] = []
        if before - after < 2 or not limit:
            return found
        low, high = (after + 1) >> BUCKET_BITS, (before - 1) >> BUCKET_BITS
        scan = _SCAN.format("DESC" if newest_first else "ASC")
        async with aclosing(self._buckets(conversation, low, high, newest_first)) as buckets:
            async for bucket in buckets:  # one may be empty, since its records have expired
                left = min(limit - len(found), 1 << BUCKET_BITS)
                rows = await self._cql.read(scan, conversation, bucket, after, before, left)
                found += [record for _, record in rows]
                start = max(after, (bucket << BUCKET_BITS) - 1)
                end = min(before, (bucket + 1) << BUCKET_BITS)
                if len(rows) == left:  # what lies beyond its last row is not this page's concern
                    last = rows[-1][0]
                    start, end = (last - 1, end) if newest_first else (start, last + 1)
                if len(rows) < end - start - 1:
                    twins = await self._cql.read(_SEQS, conversation, bucket, -end, -start)
                    missing = {-seq for (seq,) in twins} - {seq for seq, _ in rows}
                    await self._check_not_lost([(conversation, seq) for seq in missing])
                if len(found) == limit:
                    break
        return found

    async def delete_expired(self, through_ms: int, conversation: bytes, bucket: int) -> int:
        """Delete expired records ahead of their TTLs. Returns how many were too damaged to read."""
        damaged = 0
        async with aclosing(self._cql.rows(_ALL, conversation, bucket, page=256)) as pages:
            async for page in pages:
                bodies: list[Write] = []
                rows: list[Row] = []
                for stored, timestamp in page:
                    try:
                        record = MESSAGES.one(stored)
                    except CorruptEntry:
                        damaged += 1
                        continue
                    if 0 < record.expires_ms <= through_ms:
                        rows.append((timestamp, conversation, bucket, record.seq))
                        if record.body is None:
                            bodies.append((_DELETE_BODY, (timestamp, conversation, record.seq)))
                await self._cql.write_all(bodies)  # first, or a repeat would not find them
                if rows:
                    # The twins go first, or a replica that missed a part could show one alone.
                    await self._cql.write_rows(_DELETE, [(*row[:3], -row[3]) for row in rows])
                    await self._cql.write_rows(_DELETE, rows)
        return damaged

    async def _stored(self, refs: Sequence[tuple[bytes, int]]) -> dict[tuple[bytes, int], bytes]:
        """The records that exist. It asks all their partitions at once."""
        asks = steps_by_key(((key, seq >> BUCKET_BITS), seq) for key, seq in set(refs))
        answers = await each(lambda ask: self._cql.read(_GET, *ask[0], ask[1]), asks)
        found = {
            (key, seq): record
            for ((key, _), _), rows in zip(asks, answers, strict=True)
            for seq, record in rows
        }
        await self._check_not_lost([ref for ref in set(refs) if ref not in found])
        return found

    async def _check_not_lost(self, refs: Sequence[tuple[bytes, int]]) -> None:
        """Read each with its twin, at one moment: either may have been written since, or gone."""

        async def check(ask: tuple[tuple[bytes, int], list[int]]) -> None:
            (key, bucket), seqs = ask
            rows = await self._cql.read(_GET, key, bucket, [*seqs, *(-seq for seq in seqs)])
            found = {seq for seq, _ in rows}
            if lost := [seq for seq in seqs if -seq in found and seq not in found]:
                raise CorruptEntry(
                    f"message {lost[0]} of a conversation is missing; restore from a backup"
                )

        places = (((key, seq >> BUCKET_BITS), seq) for key, seq in refs)
        await each(check, steps_by_key(places, _TWINS_IN_A_READ))

    async def _buckets(
        self, conversation: bytes, low: int, high: int, newest_first: bool
    ) -> AsyncGenerator[int, None]:
        # The first to look in needs no index, and most pages end there.
        onward, back = ("DESC", "ASC") if newest_first else ("ASC", "DESC")
        bucket = high if newest_first else low
        while True:
            yield bucket
            low, high = (low, bucket - 1) if newest_first else (bucket + 1, high)
            if (first := max(low, 1)) > high:
                break
            rows, twins = await together(
                partial(self._cql.read, _NEXT_BUCKET.format(onward), conversation, first, high),
                partial(self._cql.read, _NEXT_BUCKET.format(back), conversation, ~high, ~first),
            )
            if not (found := [own for (own,) in rows] + [~own for (own,) in twins]):
                break
            bucket = max(found) if newest_first else min(found)
        if low == 0 <= high:
            yield 0

    async def _whole(self, ref: tuple[bytes, int]) -> MessageRecord | None:
        for _ in range(_REREADS_MAX):
            rows = await self._cql.read(_GET_BODY, *ref)
            if rows and rows[0][0]:
                return MESSAGES.one(rows[0][0])
            (record,) = await self.get([ref], bodies=False)  # edited or expired meanwhile?
            if record is None or record.body is not None:
                return record
            if 0 < record.expires_ms <= self._options.now_ms():
                return None
        raise CorruptEntry("a large message's body is missing; restore from a backup")


def _ttl(record: MessageRecord, trusted_ms: int, cluster_ms: int) -> int:
    if not record.expires_ms:
        return 0
    return ttl_for((record.expires_ms - trusted_ms) / 1000 + _EXPIRY_GRACE_S, cluster_ms / 1000)


class ScyllaArchive(ScyllaStore, MessageArchive):
    """The archive tier, in the tables that the message store has for records."""

    def attach(self, cql: Cql) -> None:
        super().attach(cql)
        self._history = History(cql, self._options)

    async def put(self, records: Sequence[MessageRecord]) -> None:
        self.backend.check_open()
        # Every writer must agree, or a record could expire before the twin of its earlier version.
        await self._history.put(records, twins=not self._cql.began_in_format_1)

    async def get(
        self, refs: Sequence[tuple[bytes, int]], *, bodies: bool = False
    ) -> Sequence[MessageRecord | None]:
        self.backend.check_open()
        check_keys([key for key, _ in refs])
        return await self._history.get(refs, bodies=bodies)

    async def scan(
        self, conversation: bytes, after: int, before: int, limit: int, *, newest_first: bool
    ) -> Sequence[MessageRecord]:
        self.backend.check_open()
        check_scan(conversation, after, before, limit)
        return await self._history.scan(
            conversation, after, before, limit, newest_first=newest_first
        )
