"""The progress of a batch's events is found through the ledger, with no pointer for each."""

import pytest
from msgspec.structs import replace

from qim_store import CorruptEntry
from qim_store.contracts import MailboxStore
from qim_store.scylla import _shard
from tests.lsm.support import in_a_loop
from tests.scylla.copies import Copies, Row
from tests.scylla.lost_mailbox_rows import EPOCH, event_at
from tests.scylla.support import create_in_format_1, open_boxes, raise_format, rows_of, session_of


@in_a_loop
async def test_an_events_progress_is_exact_without_a_pointer(url):
    first, second = event_at(0, 1, name=5), event_at(1, 1, name=6)
    async with open_boxes(url) as store:
        fence = await store.claim_shard(0)
        await store.apply_dispatches(fence, [first, second])
        assert rows_of(url, store, "dispatch_progress") == []
        lanes = await store.event_progress(0, first.dispatch_id, first.dispatch_id[::-1])
        assert lanes[0].mailbox_seq == EPOCH
        with pytest.raises(CorruptEntry, match="other content"):
            await store.apply_dispatches(fence, [replace(first, log_offset=2, digest=bytes(32))])
        result = await store.apply_dispatches(fence, [replace(first, log_offset=2)])
        assert result.mailbox_seqs == [EPOCH]


@in_a_loop
async def test_only_an_event_that_the_ledger_has_is_looked_for_among_the_pointers(url, monkeypatch):
    asked, pointed_to = [], _shard._pointed_to

    def watched(cql, shard, names):
        asked.extend(names)
        return pointed_to(cql, shard, names)

    monkeypatch.setattr(_shard, "_pointed_to", watched)
    first, second = event_at(0, 1), event_at(1, 1)
    async with open_boxes(url) as store:
        fence = await store.claim_shard(0)
        await store.apply_dispatches(fence, [first])
        await store.apply_dispatches(fence, [second, replace(first, log_offset=2)])
    assert asked == [first.dispatch_id]


@pytest.mark.parametrize("way", ["in format 1", "from a bare manifest"])
@in_a_loop
async def test_an_event_that_never_reached_the_ledger_is_not_delivered_again(url, way):
    first = event_at(0, 1)
    if way == "in format 1":
        await create_in_format_1(url)
    async with open_boxes(url) as store:
        fence = await store.claim_shard(0)
        if way == "in format 1":
            await store.apply_dispatches(fence, [first])
            await raise_format(store)
        else:
            await MailboxStore.apply_dispatches(store, fence, [first])
    async with open_boxes(url) as store:
        fence = await store.claim_shard(0)
        await store.apply_dispatches(fence, [event_at(1, 2)])
        result = await store.apply_dispatches(fence, [replace(first, log_offset=2)])
        assert result.mailbox_seqs == [EPOCH]


@in_a_loop
async def test_a_repeat_is_recognized_without_any_one_partition_of_the_ledger(url, monkeypatch):
    first = event_at(0, 1)
    async with open_boxes(url) as store:
        await store.apply_dispatches(await store.claim_shard(0), [first])
    with session_of(url) as session:
        copies = Copies(session, store, monkeypatch)
        rows = [row for row in copies.rows(["mailbox_retention_bucket"]) if row.is_shadow]
        assert rows
        for row in rows:
            copies.use_one(without=Row(row.table, row.is_shadow, row.key[:-1]))
            async with open_boxes(url) as store:
                fence = await store.claim_shard(0)
                result = await store.apply_dispatches(fence, [replace(first, log_offset=1)])
                assert result.mailbox_seqs == [EPOCH]
