"""Reads that only a migration makes. They count on the store being stopped."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence

from qim_store._bulk.walking import STEP, Owner
from qim_store._model import ids, visibility
from qim_store._model.commands import claim_key
from qim_store.contracts import (
    OUTBOX,
    Claim,
    CommitLog,
    MailboxEntry,
    MailboxRangeQuery,
    MailboxStore,
    MessageRecord,
    MessageStore,
)

NOTES_IN_A_STEP = 64  # each may have 1 MiB
_ENTRIES_IN_A_STEP = 2_048


def unexpired(records: Iterable[MessageRecord], now_ms: int) -> list[MessageRecord]:
    return [own for own in records if not visibility.has_expired(own.expires_ms, now_ms)]


async def claims(
    store: MessageStore, records: Sequence[MessageRecord], now_ms: int
) -> dict[bytes, Claim]:
    """The keys that stand for these messages now. A store has no listing of its keys."""
    named = [(_claim_key(record), record) for record in records if record.client_key]
    if not named:
        return {}
    loaded = await store.load([], [key for key, _ in named])
    return {
        key: claim
        for (key, record), claim in zip(named, loaded.claims, strict=True)
        if claim is not None
        and claim.expires_ms > now_ms
        and (claim.conversation, claim.seq) == (record.conversation, record.seq)
    }


def _claim_key(record: MessageRecord) -> bytes:
    return claim_key(ids.tenant_of(record.conversation), record.sender, record.client_key)


async def entries(
    store: MailboxStore, owner: Owner, after: int, step: int = _ENTRIES_IN_A_STEP
) -> AsyncIterator[MailboxEntry]:
    while True:
        page = await store.range_scan(MailboxRangeQuery(*owner, after, step))
        for entry in page.entries:
            yield entry
        if not page.has_more:
            return
        after = page.covered_through_seq


async def outbox(log: CommitLog) -> AsyncGenerator[tuple[int, bytes], None]:
    """Each record that is kept, with its offset."""
    bounds = await log.bounds(OUTBOX)
    offset = bounds.first
    while offset < bounds.end:
        batch = await log.read(OUTBOX, offset, STEP)
        for pair in zip(batch.offsets, batch.records, strict=True):
            yield pair
        offset = batch.offsets[-1] + 1
