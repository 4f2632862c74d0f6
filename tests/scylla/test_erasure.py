"""What leaves the tables when keys are erased, and in a purge."""

import pytest
from msgspec.structs import replace

import qim_store
from qim_store import QimError, Unavailable, direct
from qim_store._formats.ids import conversation_key
from qim_store.contracts import MessageArchive
from qim_store.scylla import _claims, _old_claims, _purge, _schema
from qim_store.testing._contracts._commits import NOW_MS, record, writing
from qim_store.testing._faults import Fault
from qim_store.testing._harness import Clock
from tests.lsm.support import in_a_loop
from tests.scylla.support import claim_of, create_in_format_1, raise_format, rows_of, session_of

FIRST, SECOND = (conversation_key(0, direct(1, peer)) for peer in (2, 3))


def tables_with(word, url, store):
    names = [name for name in _schema.TABLES if name.startswith(("message_", "conversation_"))]
    return {name for name in names if word in str(rows_of(url, store, name))}


@pytest.mark.parametrize("formats", [[1], [1, 2], [2]], ids=str)
@in_a_loop
async def test_no_table_keeps_an_erased_senders_keys(url, monkeypatch, formats):
    if 1 in formats:
        await create_in_format_1(url)
    monkeypatch.setattr(_old_claims, "_ERASED_AT_ONCE", 2)
    monkeypatch.setattr(_claims, "_ERASED_AT_ONCE", 2)
    later_ms = NOW_MS + 3_600_000
    own = dict(claim_of(1, b"private%d" % n, FIRST, 1, later_ms) for n in range(20))
    reused, expired = claim_of(1, b"private, twice", FIRST, 1, NOW_MS + 1)
    other, kept = claim_of(2, b"another's", FIRST, 1, later_ms)
    first = replace(writing([record(FIRST, 1)]), claims=own | {reused: expired, other: kept})
    again = dict([claim_of(1, b"private, twice", SECOND, 1, later_ms)])
    second = replace(writing([record(SECOND, 1)]), claims=again)
    async with qim_store.open_message_store(url, clock=Clock()) as store:
        assert await store.commit([first], NOW_MS) == [True]
        if formats == [1, 2]:
            await raise_format(store)
        assert await store.commit([second], NOW_MS + 1) == [True]
        assert len(tables_with("private", url, store)) == 2 + (1 in formats)
        await store.erase_claims(0, 1)
    async with qim_store.open_message_store(url, clock=Clock()) as store:
        loaded = await store.load([FIRST, SECOND], [other, reused, *own])
        assert loaded.claims == [kept] + [None] * 21
        assert loaded.unpublished == [*first.events, *second.events]
        assert tables_with("private", url, store) == set()
        chat = conversation_key(0, direct(1, 4))
        again = dict([claim_of(1, b"private, twice", chat, 1, later_ms)])
        third = replace(writing([record(chat, 1)]), claims=again)
        assert await store.commit([third], NOW_MS) == [True]
        assert (await store.load([], [reused])).claims == [again[reused]]


@in_a_loop
async def test_a_purge_deletes_what_has_expired_and_says_what_remains(url):
    clock = Clock()
    bodies = b"secret", b"secret" * 1_000, b"later", b"for ever", b"damaged"
    expiries = NOW_MS + 1_000, NOW_MS + 1_000, NOW_MS + 9_000, 0, 0
    records = [
        replace(record(FIRST, seq, body), expires_ms=expires_ms)
        for seq, (body, expires_ms) in enumerate(zip(bodies, expiries, strict=True), 1)
    ]
    async with qim_store.open_message_store(url, clock=clock) as store:
        archive = next(own for own in store.backend.stores if isinstance(own, MessageArchive))
        await archive.put(records)
        with session_of(url) as session:
            session.execute(
                "UPDATE message_record SET record = 0x00 "
                "WHERE store = %s AND conversation = %s AND bucket = 0 AND seq = 5",
                [store.backend.cql.store, FIRST],
            )
        clock.advance(2)
        assert tables_with("secret", url, store) == {"message_record", "message_body"}
        remaining = await store.backend.purge()
        await archive.put(records[:2])  # a replay
        assert tables_with("secret", url, store) == set()
        assert await archive.scan(FIRST, 0, 5, 9, newest_first=False) == records[2:4]
        await archive.put([held := replace(records[1], expires_ms=0, rewrites=1)])
        assert await archive.get([(FIRST, 2)], bodies=True) == [held]
    said = " ".join(own.what for own in remaining)
    for place in "SSTables", "commit log", "Hints", "Paxos", "1 damaged":
        assert place in said
    assert "Mailbox" not in said  # this store has none


@in_a_loop
async def test_a_purge_that_is_cut_short_leaves_no_twin_without_its_message(url):
    clock, expiring = Clock(), replace(record(FIRST, 1), expires_ms=NOW_MS + 1_000)
    async with qim_store.open_message_store(url, clock=clock) as store:
        archive = next(own for own in store.backend.stores if isinstance(own, MessageArchive))
        await archive.put([expiring])
        clock.advance(2)
        cut = Unavailable("cut short")
        Fault(store.backend.cql, "write_rows", cut, when=None, after=True, times=1)
        with pytest.raises(QimError, match="cut short"):
            await store.backend.purge()
        assert await archive.get([(FIRST, 1)], bodies=True) == [expiring]
        await store.backend.purge()
        assert await archive.get([(FIRST, 1)]) == [None]


@pytest.mark.parametrize(
    ("gc_grace_s", "extensions", "scylla", "lifetime_s"),
    [
        (0, {}, False, 10_800),
        (864_000, {}, False, 864_000),
        (10_800, None, True, 864_000),
        (864_000, {"paxos_grace_seconds": bytes.fromhex("302a0000")}, True, 10_800),
    ],
)
def test_each_server_has_its_own_bound_on_paxos_state(gc_grace_s, extensions, scylla, lifetime_s):
    assert _purge.paxos_lifetime_s(gc_grace_s, extensions, scylla=scylla) == lifetime_s
