"""A log loses a dispatch that was begun, while a lane still lacks its entries."""

import asyncio
import shutil

import pytest

from qim_store import Unavailable, direct
from qim_store._formats.records import encode
from qim_store._rules.dispatching import for_nobody
from qim_store.contracts import DispatchManifest
from qim_store.lsm._mailboxes import Shard
from tests.postgres.servers import Server
from tests.redis_lua.servers import running, url_of
from tests.repair.support import Site, begin, cursors_of, lists_of, texts


@pytest.fixture(params=["lsm", "redis", "postgres"])
def main_url(request, tmp_path):
    if request.param == "redis":
        with running(tmp_path, 1) as servers:
            yield url_of(servers)
    elif request.param == "postgres":
        with Server() as server:
            yield server.url()
    else:
        yield f"lsm://{tmp_path}/main"


def lose_a_begun_dispatch(path, main_url, loss):
    """Returns the site, and the cursors and lists from before."""
    site = Site(main_url, log=f"lsm://{path}/log")
    site.using(begin, shards=1)
    cursors, before = site.using(cursors_of), site.using(lists_of)

    async def append(im, name):
        await im._core.stores.log.append({0: [encode(own := for_nobody(0, name))]})
        await im._core.stores.log.barrier()
        return own

    async def begin_one(im):
        boxes, offset = im._core.stores.mailboxes, (await im._core.stores.log.bounds(0)).end
        own = await append(im, b"a" * 16)
        manifest = DispatchManifest(own.dispatch_id, own.digest, offset, {3: 2, 9: 1})
        await boxes.begin_dispatch(await boxes.claim_shard(0), manifest)

    shutil.copytree(path / "log", path / "copy")
    site.using(begin_one, workers=False)
    shutil.rmtree(path / "log")
    if loss != "wiped":
        (path / "copy").rename(path / "log")
    if loss == "offset used again":
        site.using(lambda im: append(im, b"b" * 16), workers=False)
    return site, cursors, before


def test_a_lost_tail(tmp_path, main_url):
    site, cursors, before = lose_a_begun_dispatch(tmp_path, main_url, "tail")
    assert site.repair()["shards"] == 1
    site.check_mended(cursors, before)


@pytest.mark.parametrize("loss", ["wiped", "offset used again"])
def test_other_losses(tmp_path, loss):
    site, cursors, before = lose_a_begun_dispatch(tmp_path, f"lsm://{tmp_path}/main", loss)
    assert site.repair("--wiped")["shards"] == 1
    site.check_mended(cursors, before)


def fail_to_deliver(site, monkeypatch):
    """Begin the waiting dispatches, and store none of their entries."""
    failed = asyncio.Event()

    async def step_by_step(*_):
        return None

    async def fail(*_):
        failed.set()
        raise Unavailable("the disk fails")

    with monkeypatch.context() as patch:
        patch.setattr(Shard, "write_batch", step_by_step)
        patch.setattr(Shard, "append", fail)
        site.using(lambda _: failed.wait())


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_message_that_a_lane_lacks(tmp_path, monkeypatch, is_lost):
    site = Site(f"lsm://{tmp_path}/main", log=f"lsm://{tmp_path}/log")
    site.using(begin, shards=1)
    cursors = site.using(cursors_of)
    site.using(lambda im: im.send(1, direct(1, 2), "late"), workers=False)
    shutil.copytree(tmp_path / "log", tmp_path / "copy")
    fail_to_deliver(site, monkeypatch)
    if is_lost:
        shutil.rmtree(tmp_path / "log")
        (tmp_path / "copy").rename(tmp_path / "log")
        assert site.repair()["mailboxes"] == 2
        site.check_mended(cursors, site.using(lists_of))
    else:
        assert not site.repair()["rebased"]
        assert texts(site.using(lambda im: im.sync(2, cursors[2]))) == ["late"]
