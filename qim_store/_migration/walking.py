"""Reads of a stopped store, in bounded steps."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

from qim_store._model import ids, visibility
from qim_store._model.commands import _KEY_SCOPE, _SYSTEM_SENDER
from qim_store._model.constants import CONVERSATION_SEQ_LIMIT, MIB
from qim_store._model.hlc import WRITER_ID_LIMIT
from qim_store._pipeline.sharing import for_each
from qim_store.contracts import (
    OUTBOX,
    Claim,
    CommitLog,
    MailboxEntry,
    MailboxRangeQuery,
    MailboxStore,
    MessageRecord,
    MessageStore,
    SessionStore,
    ShardRegistry,
)

T = TypeVar("T")
Owner = tuple[int, int]  # tenant, user

STEP = 256
NOTES_IN_A_STEP = 64  # each may have 1 MiB
_AT_ONCE = 16
_STEP_MAX_BYTES = MIB
_ENTRIES_IN_A_STEP = 2_048
_WRITERS_IN_A_STEP = 16


async def pages(
    listing: Callable[[bytes | None, int], Awaitable[tuple[Sequence[T], bytes | None]]],
) -> AsyncIterator[Sequence[T]]:
    items, token = await listing(None, STEP)
    yield items
    while token is not None:
        items, token = await listing(token, STEP)
        yield items


async def has_any(
    listing: Callable[[bytes | None, int], Awaitable[tuple[Sequence[T], bytes | None]]],
) -> bool:
    async for page in pages(listing):
        if page:
            return True
    return False


async def few_at_a_time(work: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
    left = iter(items)

    async def keep_working(_: int) -> None:
        for item in left:
            await work(item)

    await for_each(keep_working, range(_AT_ONCE))


async def messages(
    store: MessageStore, key: bytes, after: int = 0, before: int = CONVERSATION_SEQ_LIMIT
) -> AsyncIterator[list[MessageRecord]]:
    """Whole and ascending. No step is empty."""
    while after + 1 < before:
        found = await store.scan(key, after, before, STEP, newest_first=False)
        step, size = [], 0
        for record in found:
            step.append(record)
            size += record.body_size
            if size >= _STEP_MAX_BYTES or record is found[-1]:
                if whole := await _with_bodies(store, step):
                    yield whole
                step, size = [], 0
        after = found[-1].seq if len(found) == STEP else before


async def _with_bodies(store: MessageStore, records: list[MessageRecord]) -> list[MessageRecord]:
    refs = [(record.conversation, record.seq) for record in records if record.body is None]
    large = iter(await store.get(refs, bodies=True) if refs else ())
    return list(filter(None, (next(large) if own.body is None else own for own in records)))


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
    sender = _SYSTEM_SENDER if record.sender is None else record.sender
    return _KEY_SCOPE.pack(ids.tenant_of(record.conversation), sender) + record.client_key


async def entries(store: MailboxStore, owner: Owner, after: int) -> AsyncIterator[MailboxEntry]:
    while True:
        page = await store.range_scan(MailboxRangeQuery(*owner, after, _ENTRIES_IN_A_STEP))
        for entry in page.entries:
            yield entry
        if not page.has_more:
            return
        after = page.covered_through_seq


async def conversation_set(store: SessionStore, owner: Owner) -> AsyncIterator[Sequence[bytes]]:
    after = None
    while keys := await store.conversations(*owner, after, STEP):
        yield keys
        if len(keys) < STEP:
            return
        after = keys[-1]


async def outbox(log: CommitLog) -> AsyncGenerator[tuple[int, bytes], None]:
    """Each record that is kept, with its offset."""
    bounds = await log.bounds(OUTBOX)
    offset = bounds.first
    while offset < bounds.end:
        batch = await log.read(OUTBOX, offset, STEP)
        for pair in zip(batch.offsets, batch.records, strict=True):
            yield pair
        offset = batch.offsets[-1] + 1


async def clock_windows(registry: ShardRegistry) -> dict[str, bytes]:
    """By the name of the fact, which is also that of the writer's lease."""
    found: dict[str, bytes] = {}
    # Writers take the lowest free id, but one may have died before it stored a window.
    for start in range(0, WRITER_ID_LIMIT, _WRITERS_IN_A_STEP):
        names = [f"writer/{start + at}" for at in range(_WRITERS_IN_A_STEP)]
        values = await for_each(registry.fact, names)
        if not any(values):
            break
        found |= {name: value for name, value in zip(names, values, strict=True) if value}
    return found
