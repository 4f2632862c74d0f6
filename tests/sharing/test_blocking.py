"""A blocking guest's threads call the owner themselves, and fall back on its event loop."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import qim_store
from qim_store import NotFound, StoreClosed, Unavailable, direct, group
from qim_store._messenger.sharing import guest as guests
from qim_store._messenger.sharing import lines
from qim_store._runtime import green
from tests.lsm.support import finish, url_of
from tests.sharing.support import CHAT, freeze, owner_process, thaw


@pytest.fixture(autouse=True)
def _without_greenlets(monkeypatch):
    monkeypatch.setattr(green, "is_loaded", bool)  # another test may have imported gevent


def texts(im, chat=CHAT):
    return [message.text for message in im.history(1, chat, limit=1_000).messages]


def test_short_calls_leave_the_event_loop_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "PATIENCE_S", 100)
    with qim_store.open_blocking(url_of(tmp_path)), qim_store.open_blocking(url_of(tmp_path)) as im:
        im.tenant(2).send(1, CHAT, "direct" * 100_000)
        with pytest.raises(NotFound):
            im.send(1, group(1), "nowhere")
        assert (texts(im), texts(im.tenant(2))) == ([], ["direct" * 100_000])
        assert im._messenger._guest._pending._number == 0
    with pytest.raises(StoreClosed):
        im.send(1, CHAT, "closed")


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_send_in_flight_is_stored_once(tmp_path, moment):
    with (
        owner_process(url_of(tmp_path), dies=(moment, "send")) as owner,
        qim_store.open_blocking(url_of(tmp_path)) as im,
    ):
        assert not im.send(1, CHAT, "once").duplicate
        assert owner.wait() == -signal.SIGKILL
        assert texts(im) == ["once"]


def test_a_frozen_owner_never_stores_a_send_that_was_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "PATIENCE_S", 0.2)
    with owner_process(url_of(tmp_path)) as owner, qim_store.open_blocking(url_of(tmp_path)) as im:
        im.send(1, CHAT, "before")
        freeze(owner)
        monkeypatch.setattr(guests, "TICK_S", 0.05)
        with pytest.raises(Unavailable, match=f"process {owner.pid} "):
            im.send(1, CHAT, "never")
        monkeypatch.undo()
        thaw(owner)
        finish(owner)
        assert texts(im) == ["before"]


def test_more_threads_than_lines_go_on_while_the_owner_leaves(tmp_path):
    def talk(peer):
        for number in range(40):
            if (peer, number) == (2, 10):
                finish(owner)
            assert im.send(1, direct(1, peer), str(number)).conversation_seq == number + 1
        return texts(im, direct(1, peer))

    with (
        owner_process(url_of(tmp_path)) as owner,
        qim_store.open_blocking(url_of(tmp_path)) as im,
        ThreadPoolExecutor(10) as pool,
    ):
        assert list(pool.map(talk, range(2, 12))) == [list(map(str, range(40)))] * 10
