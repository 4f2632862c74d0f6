import os
import uuid

import pytest

from qim_store import CorruptEntry, direct
from qim_store._tools.repair import positions
from qim_store.kafka import _log
from tests.kafka.support import drop_topics
from tests.kafka.test_old_ends import end_early
from tests.long import only_when_long
from tests.redis_lua.servers import running, url_of
from tests.repair.support import Site, begin, go_on, lists_of, texts
from tests.repair.test_lagging_lanes import fail_to_deliver, lose_a_begun_dispatch
from tests.scylla.copies import cells_of, delete
from tests.scylla.support import session_of
from tests.services.kafka_broker import Kafka
from tests.services.shared import kafka_url, redis_url, scylla_url

pytestmark = only_when_long


@pytest.fixture
def names():
    names = [f"repair{uuid.uuid4().hex[:12]}" for _ in range(2)]
    yield names
    for name in names:
        drop_topics(name)


def test_cassandra_goes_on_with_a_new_kafka_log(names):
    site = Site(scylla_url(names[0]), log=kafka_url(names[0]))
    site.using(begin, shards=2)
    cursors, before = site.using(go_on), site.using(lists_of)
    assert not site.repair()["rebased"]
    drop_topics(names[0])
    site.parts["log"] = kafka_url(names[1])
    assert site.repair("--wiped")["shards"] == 2
    site.check_mended(cursors, before)


@pytest.mark.parametrize("table", ["mailbox_entry", "shard_state"])
def test_cassandra_goes_on_after_it_lost_a_row(names, table):
    site = Site(scylla_url(names[0]), log=redis_url(names[0]))
    site.using(begin, shards=1)
    cursors, before = site.using(go_on), site.using(lists_of)

    async def lose(im):
        await im._core.pipeline.trimmer.trim_logs()
        store = im._core.stores.mailboxes
        with session_of(site.url) as session:
            row = min(row for row, *_ in cells_of(session, store, table))
            delete(session, store.backend.cql.store, row)
        with pytest.raises(CorruptEntry, match="qim repair"):
            await im.sync(1)

    site.using(lose, workers=False)
    assert site.qim("audit")[0] == 1
    assert site.repair()["rebased"]
    site.check_mended(cursors, before)


def test_cassandra_goes_on_after_the_log_lost_a_begun_dispatch(tmp_path, names):
    site, cursors, before = lose_a_begun_dispatch(tmp_path, scylla_url(names[0]), "tail")
    assert site.repair()["shards"] == 1
    site.check_mended(cursors, before)


def test_a_wiped_redis_is_filled_from_cassandra_and_kafka(tmp_path, names):
    with running(tmp_path, 1) as servers:
        site = Site(url_of(servers), messages=scylla_url(names[0]), log=kafka_url(names[0]))
        site.using(begin, shards=2)
        cursors, before = site.using(go_on), site.using(lists_of)

        async def trim(im):
            log = im._core.stores.log
            for shard in range(2):
                await log.trim(shard, (await log.bounds(shard)).end - 1)

        site.using(trim)
        servers[0].command("FLUSHALL")
        assert site.repair("--wiped")["listed"]
        site.check_mended(cursors, before)


def test_the_archiver_follows_a_new_log(tmp_path, names):
    with running(tmp_path, 1) as servers:
        site = Site(url_of(servers), log=kafka_url(names[0]), archive=scylla_url(names[0]))
        site.using(begin, shards=2)
        cursors, before = site.using(go_on), site.using(lists_of)
        site.parts["log"] = kafka_url(names[1])
        site.repair("--wiped")
        site.check_mended(cursors, before)


def test_a_broker_that_lost_its_last_records(tmp_path):
    broker = Kafka(tmp_path)
    try:
        broker.start()
        site = Site(f"lsm://{tmp_path}/main", log=f"kafka://{broker.address}/chat?unsafe_dev=1")
        site.using(begin, shards=2)
        segments = [
            *broker.data.glob("chat.dispatch-*/*.log"),
            *broker.data.glob("*outbox-0/*.log"),
        ]
        sizes = {segment: segment.stat().st_size for segment in segments}
        cursors, before = site.using(go_on), site.using(lists_of)
        broker.stop()
        for segment, size in sizes.items():
            os.truncate(segment, size)
        broker.start()
        status, output = site.qim("repair")
        assert (status, "`qim repair` with accept_loss=1 " in output) == (2, True), output
        site.parts["log"] += "&accept_loss=1"
        assert site.repair()["shards"] == 2
        site.check_mended(cursors, before)
    finally:
        broker.stop()


def test_a_deposed_leaders_early_end_is_not_taken_for_a_loss(tmp_path, names, monkeypatch):
    monkeypatch.setattr(_log, "RECHECK_S", 600)
    site = Site(f"lsm://{tmp_path}/main", log=kafka_url(names[0]))
    site.using(begin, shards=1)
    site.using(lambda im: im.send(1, direct(1, 2), "late"), workers=False)
    fail_to_deliver(site, monkeypatch)

    async def fit_logs(job, real=positions.fit_logs):
        streams = (await job.stores.log.backend.session()).streams
        true_request = streams._offsets._request
        end_early(streams._offsets)
        streams.seen.pop(0, None)
        await real(job)
        streams._offsets._request = true_request

    monkeypatch.setattr(positions, "fit_logs", fit_logs)
    assert not site.repair()["rebased"]
    assert texts(site.using(lambda im: im.sync(2))) == ["first", "hello", "late"]
