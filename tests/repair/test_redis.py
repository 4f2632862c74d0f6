from datetime import timedelta

import pytest

import qim_store
from qim_store import ReadinessFailed, direct
from qim_store._base.constants import DAY_MS
from qim_store.redis_lua._shard_codec import Snapshot
from tests.redis_lua.servers import running, url_of
from tests.repair.support import USERS, Site, begin, go_on, lists_of, trim_logs


@pytest.fixture
def servers(tmp_path):
    with running(tmp_path, 2) as servers:
        yield servers


@pytest.mark.parametrize("victim", range(2))
def test_an_instance_that_lost_its_tail(servers, victim):
    site = Site(url_of(servers))
    site.using(begin, shards=16)
    size = servers[victim].aof().stat().st_size
    chats = [(user, other) for user in USERS for other in range(20, 30)]

    async def work(im):
        for user, other in chats:
            await im.send(other, direct(user, other), "hello")
        return await go_on(im)

    async def in_history(im):
        return {pair for pair in chats if (await im.history(pair[0], direct(*pair))).messages}

    cursors = site.using(work)
    servers[victim].lose_tail(size)
    assert "accept-loss" in site.qim("repair")[1]
    assert "qim repair" in site.qim("accept-loss")[1]
    assert site.qim("audit")[0] == 1
    site.repair()
    kept, lists = site.using(in_history), site.using(lists_of)
    assert {(u, other) for u, other in chats if (direct(u, other), 1) in lists[u]} == kept
    assert {(u, other) for u, other in chats if direct(u, other) in dict(lists[u])} == kept
    site.check_mended(cursors, lists)


@pytest.mark.parametrize("is_wiped", [False, True])
def test_a_log_that_lost_writes(tmp_path, servers, is_wiped):
    site = Site(f"lsm://{tmp_path}/main", log=url_of(servers[:1]))
    site.using(begin, shards=2)
    size = 0 if is_wiped else servers[0].aof().stat().st_size
    cursors, before = site.using(go_on), site.using(lists_of)
    servers[0].lose_tail(size)
    with pytest.raises((ReadinessFailed, qim_store.ConfigError), match="qim repair"):
        site.using(lists_of)
    assert site.repair(*["--wiped"][:is_wiped])["shards"] == 2
    site.check_mended(cursors, before)


def test_a_wiped_main_store(tmp_path, servers):
    site = Site(url_of(servers[:1]), messages=f"lsm://{tmp_path}/m", log=f"lsm://{tmp_path}/log")
    site.using(begin, shards=2)
    cursors, before = site.using(go_on), site.using(lists_of)
    site.using(trim_logs)
    servers[0].command("FLUSHALL")
    site.repair("--wiped")
    site.check_mended(cursors, before)


def test_a_store_is_refused_while_even_a_reader_has_it_open(servers):
    site = Site(url_of(servers[:1]))
    site.using(begin)
    with qim_store.open_blocking(site.url, workers=False):
        status, output = site.qim("repair")
    assert (status, "STORE_LOCKED" in output) == (2, True)
    assert not site.repair()["rebased"]


def test_the_backlog_is_delivered_with_the_stored_retention(servers, monkeypatch):
    site, lifetimes = Site(url_of(servers)), set()
    site.using(begin, shards=1, mailbox_retention=timedelta(days=3))
    site.using(lambda im: im.send(1, direct(1, 2), "waiting"), workers=False)
    bucket_for = Snapshot.bucket_for

    def noting(snapshot, state, retention_ms):
        lifetimes.add(retention_ms)
        return bucket_for(snapshot, state, retention_ms)

    monkeypatch.setattr(Snapshot, "bucket_for", noting)
    site.repair()
    assert lifetimes == {3 * DAY_MS}


@pytest.mark.parametrize("lost", [b"n", b"t", b""], ids=["names", "the type of id", "all notes"])
def test_a_loss_of_names_is_never_accepted(servers, lost):
    site, server = Site(url_of(servers[:1])), servers[0]
    site.using(lambda im: im.send("ann", direct("ann", "bob"), "hello"), ids=str)
    for key in server.names("*/notes"):
        for field in server.command("HKEYS", key):
            if field.startswith(lost):
                server.command("HDEL", key, field)
    for _ in range(2):
        status, output = site.qim("accept-loss")
        assert status != 0
        assert "str or UUID ids" in output
    if lost:  # with the signs gone too, as when an instance is rolled back
        for key in server.names("*/counts"):
            server.command("HDEL", key, "notes")
        status, output = site.qim("audit")
        assert status == 1
        assert ("user's id is missing" if lost == b"n" else "lost the note that says so") in output
