"""A new handle whose first answers come from a leader that was replaced."""

import pytest

import qim_store
from qim_store import ReadinessFailed, direct
from qim_store._tools.audit.reading import Stage, backlog
from qim_store._write.materializer import ShardTakeover
from qim_store.kafka import _log
from qim_store.kafka._cluster import NO_EPOCH, Extent
from tests.kafka.support import in_a_loop


async def start(pipeline):
    await pipeline._check_log(0)


async def take_over(pipeline):
    await pipeline.materializer.prepare_takeover(ShardTakeover([0]))


async def audit(pipeline):
    assert [events async for events in backlog(pipeline.stores, Stage("mailbox", 0))] == []


def end_early(offsets):
    async def deposed(streams, real=offsets._request):
        return await real(streams) | ({0: Extent(0, 0, NO_EPOCH)} if 0 in streams else {})

    offsets._request = deposed


@in_a_loop
async def test_a_position_is_refused_only_if_the_majority_ends_before_it(
    url, tmp_path, monkeypatch
):
    monkeypatch.setattr(_log, "RECHECK_S", 600)
    options = {"log": url, "shards": 1}
    async with qim_store.open(f"lsm://{tmp_path}", **options) as im:
        await im.send(1, direct(1, 2), "delivered")
        await im.settle()
    async with qim_store.open(f"lsm://{tmp_path}", workers=False, **options) as im:
        pipeline = im._core.pipeline
        streams = (await pipeline.stores.log.backend.session()).streams
        end_early(streams._offsets)
        for check in start, take_over, audit:
            streams.seen.pop(0, None)
            await check(pipeline)

        end_early(streams._second_opinion)
        for check in start, take_over, audit:
            streams.seen.pop(0, None)
            with pytest.raises(ReadinessFailed, match="holds 0 to 0"):
                await check(pipeline)
