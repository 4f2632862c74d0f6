"""What every backend promises about its own life cycle."""

import asyncio
from typing import Any

import pytest

from qim_store import StoreClosed, direct
from qim_store._formats.ids import conversation_key
from qim_store.contracts import Lease, MailboxRangeQuery, WatermarkAdvance
from qim_store.testing._contracts._commits import NOW_MS, record, writing
from qim_store.testing._contracts._drivers import ContractSuite, Shard, Storage, delivery, manifest
from qim_store.testing._harness import Harness


class ClosingSuite(ContractSuite):
    async def test_a_backend_keeps_its_identity(self, harness: Harness, storage: Storage) -> None:
        before = storage.stores.mailboxes.backend
        await storage.restart()
        after = storage.stores.mailboxes.backend
        assert (after.identity, after.shards) == (before.identity, before.shards)
        assert (await harness.sibling().open_backend()).identity != before.identity

    async def test_closing_ends_a_waiting_log_read(
        self, harness: Harness, storage: Storage
    ) -> None:
        reader = harness.spawn(storage.stores.log.read(0, 0, 1))
        await asyncio.sleep(0)
        await storage.close()
        with pytest.raises(StoreClosed):
            await reader

    async def test_every_method_of_a_closed_store_says_so(self, shard: Shard) -> None:
        stores = shard.storage.stores
        boxes, messages, sessions = stores.mailboxes, stores.messages, stores.sessions
        log, registry = stores.log, stores.registry
        whole, key = delivery(0, []), conversation_key(0, direct(1, 2))
        commit = writing([record(key, 1)])
        calls: list[tuple[Any, ...]] = [
            (boxes.barrier,),
            (boxes.claim_shard, 0),
            (boxes.begin_dispatch, shard.fence, manifest(whole, {})),
            (boxes.append_batch, shard.chunk(whole, 0, [])),
            (boxes.advance_watermark, WatermarkAdvance(shard.fence, [0], None, 0)),
            (boxes.apply_dispatches, shard.fence, [whole]),
            (boxes.dispatch_progress, 0, whole.dispatch_id),
            (boxes.lane_watermarks, 0),
            (boxes.range_scan, MailboxRangeQuery(0, 1)),
            (boxes.page_rows, MailboxRangeQuery(0, 1), False),
            (boxes.truncate_before, 0, 1, 0),
            (boxes.forget_progress, 0, 0),
            (boxes.list_mailboxes, None, 1),
            (messages.list_conversations, None, 1),
            (messages.notes, [key]),
            (messages.swap_notes, [(key, None, b"")]),
            (messages.add_notes, {key: b""}),
            (messages.list_notes, None, 1),
            (registry.leases, ["job"]),
            (messages.load, [key], []),
            (messages.commit, [commit], NOW_MS),
            (messages.confirm, commit.events),
            (messages.unpublished, 1),
            (messages.heads, [key]),
            (messages.get, [(key, 1)]),
            (lambda: messages.scan(key, 0, 9, 1, newest_first=True),),
            (messages.get_rows, [(key, 1)]),
            (messages.history_rows, key, 1, 0, 9, 1, True),
            (messages.transitions, [(key, 1)]),
            (messages.members_at, key, 1),
            (lambda: sessions.update(checkpoint=(0, 1)),),
            (sessions.checkpoint, 0),
            (sessions.conversations, 0, 1, None, 1),
            (sessions.read_positions, [(key, 1)]),
            (log.append, {0: [b"x"]}),
            (log.read, 0, 0, 1),
            (log.bounds, 0),
            (log.save_checkpoint, 0, 0),
            (log.trim, 0, 0),
            (log.stretch_token, 0, 0),
            (registry.acquire, "job", b"owner", 1.0),
            (registry.fact, "fact"),
            (registry.swap_fact, "fact", None, b""),
            (registry.release, Lease("job", b"owner", 1)),
        ]
        await shard.storage.close()
        await shard.storage.close()
        answered = []
        for method, *arguments in calls:
            try:
                await method(*arguments)
            except StoreClosed:
                continue
            answered.append(method)
        assert answered == []
