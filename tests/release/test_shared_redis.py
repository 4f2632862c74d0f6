"""The release and today's code on one Redis, where the old fanout must see no inline write."""

import os
import signal

import pytest

import qim_store
from qim_store._write import supervisor
from tests.lsm.support import in_a_loop
from tests.redis_lua.servers import running, url_of
from tests.redis_lua.support import texts, until
from tests.release.sharing import check_an_old_import_is_listed, check_refused, old_handle

CHAT = qim_store.direct(1, 2)


@pytest.fixture
def server(tmp_path):
    with running(tmp_path, 1) as (server,):
        yield server


def format_of(server):
    return server.command("HGET", "qim/meta", "layout")[1]


def has_inline_writes(server):
    return any(server.command("HGET", log, "checkpoint") for log in server.names("*/s?/log"))


@in_a_loop
async def test_the_format_rises_when_the_last_old_process_has_gone(
    release, server, tmp_path, monkeypatch
):
    monkeypatch.setattr(supervisor, "RENEW_EVERY_S", 0.05)
    async with old_handle(release, url_of([server]), tmp_path):
        im = await qim_store.open(url_of([server]))
        await im.send(1, CHAT, "beside it")
        await im.settle()
        assert (format_of(server), has_inline_writes(server)) == (1, False)
        cursor = (await im.sync(2)).cursor
        token = await im._core.stores.log.backend.router().instances[0].incarnation()
    async with im:
        assert (tmp_path / "errors").read_text() == ""
        await until(lambda: format_of(server) == 2)
        await im.settle()
        await im.send(1, CHAT, "inline")
        assert texts(await im.sync(2, cursor)) == ["old again", "inline"]
        assert has_inline_writes(server)
        # So no call of a handle that stayed open has failed.
        assert await im._core.stores.log.backend.router().instances[0].incarnation() == token
    check_refused(release, url_of([server]))


@in_a_loop
async def test_an_old_process_that_went_uncounted_is_refused_when_it_wakes(
    release, server, tmp_path
):
    async with old_handle(release, url_of([server]), tmp_path) as pid:
        os.kill(pid, signal.SIGSTOP)
        try:
            async with qim_store.open(url_of([server])):
                assert format_of(server) == 1  # a paused process still counts
            server.command("CLIENT", "KILL", "TYPE", "pubsub")
            async with qim_store.open(url_of([server]), workers=False) as reader:
                assert texts(await reader.sync(2)) == ["old"]
                assert format_of(server) == 1  # and a reader changes nothing
            async with qim_store.open(url_of([server])) as im:
                assert format_of(server) == 2
                await im.send(1, CHAT, "inline")
        finally:
            os.kill(pid, signal.SIGCONT)
    assert (tmp_path / "errors").read_text() == "CorruptEntry CorruptEntry"
    async with qim_store.open(url_of([server])) as im:
        await im.settle()
        assert texts(await im.sync(2)) == ["old", "inline"]


@in_a_loop
async def test_a_store_on_two_instances_lists_an_old_import_and_then_rises(
    release, tmp_path, monkeypatch
):
    with running(tmp_path, 2) as servers:
        await check_an_old_import_is_listed(release, monkeypatch, tmp_path, url_of(servers))
        assert sorted(map(format_of, servers)) == [1, 2]
        async with qim_store.open(url_of(servers)) as im:
            assert len((await im.conversations(1)).items) == 4
