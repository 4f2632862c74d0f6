"""One handle has a directory at a time, whatever the processes around it do."""

import os
import shutil
from contextlib import ExitStack

import pytest

import qim_store
from qim_store import StoreLocked, direct
from tests.lsm.support import finish, python, url_of

TRY_TO_OPEN = """
    try:
        im = qim_store.open_blocking(URL)
        print("won", os.getpid())
    except qim_store.StoreLocked as error:
        print("lost", error)
    sys.stdin.read()
"""


def test_one_of_four_processes_gets_a_new_directory(tmp_path):
    with ExitStack() as stack:
        children = [
            stack.enter_context(python(TRY_TO_OPEN, url_of(tmp_path / "a" / "b"))) for _ in range(4)
        ]
        lines = sorted(child.stdout.readline() for child in children)
        for child in children:
            finish(child)
    assert [line.split()[0] for line in lines] == ["lost", "lost", "lost", "won"]
    assert all("close it first" in line for line in lines[:3])


def test_a_second_open_in_one_process_names_the_holder(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "store")
    with qim_store.open_blocking(url_of(tmp_path / "store")) as im:
        for name in ("store", "link"):
            with pytest.raises(StoreLocked, match=f"process {os.getpid()} on "):
                qim_store.open_blocking(url_of(tmp_path / name))
        assert im.send(1, direct(1, 2), "still mine").conversation_seq == 1


def test_copying_the_files_leaves_the_lock_held(tmp_path):
    with qim_store.open_blocking(url_of(tmp_path / "store")):
        shutil.copytree(tmp_path / "store", tmp_path / "copy")
        assert finish(python(TRY_TO_OPEN, url_of(tmp_path / "store"))).startswith("lost")
        assert finish(python(TRY_TO_OPEN, url_of(tmp_path / "copy"))).startswith("won")


def test_killing_the_holder_frees_the_store(tmp_path):
    with python(TRY_TO_OPEN, url_of(tmp_path)) as child:
        assert child.stdout.readline().split() == ["won", str(child.pid)]
        with pytest.raises(StoreLocked, match=f"process {child.pid} on "):
            qim_store.open_blocking(url_of(tmp_path))
        child.kill()
    qim_store.open_blocking(url_of(tmp_path)).close()


def test_a_dropped_blocking_handle_frees_the_store(tmp_path):
    shop = qim_store.open_blocking(url_of(tmp_path)).tenant(5)
    shop.send(1, direct(1, 2), "through a view that outlived its handle")
    del shop
    with qim_store.open_blocking(url_of(tmp_path)) as im:
        assert len(im.tenant(5).history(1, direct(1, 2)).messages) == 1


def test_a_failed_open_frees_the_store(tmp_path):
    qim_store.open_blocking(url_of(tmp_path), shards=2).close()
    with pytest.raises(qim_store.ConfigError, match="shards=2"):
        qim_store.open_blocking(url_of(tmp_path), shards=4)
    qim_store.open_blocking(url_of(tmp_path)).close()


@pytest.mark.parametrize("child_does", ["use", "close", "nothing"])
def test_a_forked_child_leaves_the_parent_unharmed(tmp_path, child_does):
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # forking with threads is the point
        chat = qim_store.direct(1, 2)
        im = qim_store.open_blocking(URL)
        im.send(1, chat, "before")
        if not (pid := os.fork()):
            if sys.argv[2] == "close":
                im.close()
            for call in (lambda: im.send(1, chat, "child"), lambda: qim_store.open_blocking(URL)):
                try:
                    sys.argv[2] == "use" and call()
                except qim_store.StoreLocked:
                    print("locked")
            sys.exit()
        assert os.waitpid(pid, 0)[1] == 0
        try:
            qim_store.open_blocking(URL)
        except qim_store.StoreLocked:
            print("held")
        im.send(1, chat, "after")
        im.close()
        print(*[m.text for m in qim_store.open_blocking(URL).history(1, chat).messages])
    """
    refusals = ["locked", "locked"] if child_does == "use" else []
    output = finish(python(code, url_of(tmp_path), child_does))
    assert output.split() == [*refusals, "held", "before", "after"]


def test_an_async_handle_is_locked_in_a_child_that_outlives_it(tmp_path):
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        async def main():
            im = await qim_store.open(URL)
            wait, release = os.pipe()
            if not (pid := os.fork()):
                for call in (im.sync(1), im.send(1, qim_store.direct(1, 2), "x"), im.close()):
                    try:
                        call.send(None)
                    except (qim_store.StoreLocked, StopIteration) as error:
                        print(type(error).__name__)
                os.read(wait, 1)
                os._exit(0)
            await im.close()
            await (await qim_store.open(URL)).close()
            os.write(release, b"x")
            os.waitpid(pid, 0)
        asyncio.run(main())
    """
    output = finish(python(code, url_of(tmp_path)))
    assert output.split() == ["StoreLocked", "StoreLocked", "StopIteration"]
