"""One handle has a directory's lock at a time, whatever the processes around it do."""

import asyncio
import os
from contextlib import ExitStack

import pytest

import qim_store
from qim_store import StoreLocked, direct
from tests.lsm.support import copy_as_if_killed, finish, python, url_of

TRY_TO_LOCK = """
    async def main():
        try:
            store = await qim_store.open_mailbox_store(URL)
            print("won", os.getpid())
        except qim_store.StoreLocked as error:
            store = print("lost", error)
        sys.stdin.read()
        store and await store.close()
    asyncio.run(main())
"""


def lock_and_unlock(url):
    async def main():
        await (await qim_store.open_mailbox_store(url)).close()

    asyncio.run(main())


def test_one_of_four_processes_gets_a_new_directory(tmp_path):
    with ExitStack() as stack:
        children = [
            stack.enter_context(python(TRY_TO_LOCK, url_of(tmp_path / "a" / "b"))) for _ in range(4)
        ]
        lines = sorted(child.stdout.readline() for child in children)
        for child in children:
            finish(child)
    assert [line.split()[0] for line in lines] == ["lost", "lost", "lost", "won"]
    assert all("close it first" in line for line in lines[:3])


def test_a_second_lock_in_one_process_names_the_holder(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "store")
    with qim_store.open_blocking(url_of(tmp_path / "store")) as im:
        for name in ("store", "link"):
            with pytest.raises(StoreLocked, match=f"process {os.getpid()} on .* needs the store"):
                lock_and_unlock(url_of(tmp_path / name))
        assert im.send(1, direct(1, 2), "still mine").conversation_seq == 1


def test_copying_the_files_leaves_the_lock_held(tmp_path):
    with qim_store.open_blocking(url_of(tmp_path / "store")):
        copy_as_if_killed(tmp_path / "store", tmp_path / "copy")
        assert finish(python(TRY_TO_LOCK, url_of(tmp_path / "store"))).startswith("lost")
        assert finish(python(TRY_TO_LOCK, url_of(tmp_path / "copy"))).startswith("won")


def test_killing_the_holder_frees_the_store(tmp_path):
    with python(TRY_TO_LOCK, url_of(tmp_path)) as child:
        assert child.stdout.readline().split() == ["won", str(child.pid)]
        with pytest.raises(StoreLocked, match=f"process {child.pid} on .* needs it alone"):
            qim_store.open_blocking(url_of(tmp_path))
        child.kill()
    lock_and_unlock(url_of(tmp_path))


def test_a_dropped_blocking_handle_frees_the_store(tmp_path):
    shop = qim_store.open_blocking(url_of(tmp_path)).tenant(5)
    shop.send(1, direct(1, 2), "through a view that outlived its handle")
    del shop
    lock_and_unlock(url_of(tmp_path))
    with qim_store.open_blocking(url_of(tmp_path)) as im:
        assert len(im.tenant(5).history(1, direct(1, 2)).messages) == 1


def test_a_failed_open_frees_the_store(tmp_path):
    qim_store.open_blocking(url_of(tmp_path), shards=2).close()
    with pytest.raises(qim_store.ConfigError, match="shards=2"):
        qim_store.open_blocking(url_of(tmp_path), shards=4)
    lock_and_unlock(url_of(tmp_path))
