"""A handle that still reaches its leases, and no longer another store."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial

import pytest

import qim_store
from qim_store._write import jobs, reach, supervisor
from tests.lsm.support import in_a_loop
from tests.postgres.servers import Server
from tests.redis_lua.proxy import Proxy
from tests.redis_lua.servers import running, url_of
from tests.stack.raw import eventually


class Link(Proxy):
    """While it is cut, it hangs up on every connection."""

    is_cut = False

    def cut(self):
        self.is_cut = True
        for task in self._tasks:
            task.cancel()

    async def _serve(self, from_client, to_client):
        if self.is_cut:
            to_client.transport.abort()
        else:
            await super()._serve(from_client, to_client)


@in_a_loop
async def test_its_jobs_pass_to_a_handle_that_reaches_both(tmp_path, monkeypatch):
    monkeypatch.setattr(reach, "CUT_OFF_AFTER_S", 0.5)
    with running(tmp_path, 2) as (redis, log):
        url = url_of([redis])
        async with (
            Proxy(log) as proxy,
            qim_store.open(url, log=url_of([proxy]), shards=8) as cut_off,
            qim_store.open(url, log=url_of([log])) as sound,
        ):

            async def holds(handle, wanted):
                return set(handle._core.pipeline.stats().jobs) == wanted

            for _ in range(100_000):  # connections
                proxy.drop_reply_to(b"\r\n")
            every_job = set(sound._core.pipeline.job_names)
            await eventually(lambda: holds(sound, every_job))
            assert await holds(cut_off, set())
            await sound.send(1, qim_store.direct(1, 2), "delivered")
            assert len((await sound.sync(2, wait=30)).events) == 1


@pytest.mark.parametrize(
    ("part", "needed_by"),
    [
        ("messages", {"fanout", "housekeeping"}),
        ("archive", {"archiver", "housekeeping"}),
        ("keys", {"housekeeping"}),
    ],
)
@in_a_loop
async def test_only_the_jobs_that_need_it_move_and_each_keeps_a_runner(
    tmp_path, monkeypatch, part, needed_by
):
    monkeypatch.setattr(reach, "CUT_OFF_AFTER_S", 0.3)
    monkeypatch.setattr(supervisor, "RENEW_EVERY_S", 0.03)
    async with AsyncExitStack() as stack:
        (redis,) = stack.enter_context(running(tmp_path, 1))
        server = stack.enter_context(Server())
        proxies, pipelines = [], []
        for _ in range(2):
            proxies.append(proxy := await stack.enter_async_context(Link(server)))
            options = {part: f"postgresql://app@{proxy.address}/chat", "shards": 8}
            handle = await stack.enter_async_context(qim_store.open(url_of([redis]), **options))
            pipelines.append(handle._core.pipeline)
        names = pipelines[0].job_names
        owners = [own.identity for own in pipelines]
        usual = [set(jobs.share_of(owner, owners, names)) for owner in owners]
        needing = {name for name in names if jobs.kind_of(name) in needed_by}

        async def hold(shares):
            return [set(own.stats().jobs) for own in pipelines] == shares

        async def have_announced(count):
            return sum(own._supervisor._announced not in owners for own in pipelines) == count

        await eventually(partial(hold, usual))
        first = next(at for at, share in enumerate(usual) if jobs.HOUSEKEEPING in share)
        moved = [own - needing if at == first else own | needing for at, own in enumerate(usual)]
        for count, proxy in enumerate((proxies[first], proxies[1 - first]), 1):
            proxy.cut()
            await eventually(partial(have_announced, count))
            await eventually(partial(hold, moved))
        await asyncio.sleep(10 * supervisor.RENEW_EVERY_S)
        assert await hold(moved)

        for proxy in proxies:
            proxy.is_cut = False
        await eventually(partial(hold, usual))
