"""An application on gevent or eventlet. It runs the steps that its arguments name."""

from common import CHAT, LIBRARY, STORE, exit_code_of_child, open_store, qim_store, raises

# isort: split
import asyncio
import gc
import logging
import os
import sys
import time

from greenlet import GreenletExit

green = __import__(LIBRARY)


def result(greenlet):
    return greenlet.get() if LIBRARY == "gevent" else greenlet.wait()


def caught_up(user):
    im.settle()
    page = im.sync(user)
    while page.has_more:
        page = im.sync(user, page.cursor)
    return page.cursor


def asyncio_is_free():
    """Django's ORM refuses to work in a thread that has a running loop."""
    raises(RuntimeError, asyncio.get_running_loop)
    assert asyncio.run(asyncio.sleep(0, "ran")) == "ran"
    with qim_store.open_blocking("memory://") as second:
        assert second.send(1, CHAT, "m").conversation_seq == 1


def others_run_during_a_wait():
    cursor = caught_up(2)
    polling = green.spawn(im.sync, 2, cursor, wait=60)
    listening = green.spawn(next, im.listen(2, cursor))
    green.sleep(0.05)
    im.send(1, CHAT, "awaited")
    for waiter in polling, listening:
        assert [event.message.text for event in result(waiter).events] == ["awaited"]


def many_share_the_handle():
    def talk(user):
        chat = qim_store.direct(user, 1_000)
        for number in range(3):
            im.send(user, chat, f"{user}.{number}")
        return [message.text for message in im.history(user, chat).messages]

    talkers = {user: green.spawn(talk, user) for user in range(100, 150)}
    for user, talker in talkers.items():
        assert result(talker) == [f"{user}.{number}" for number in range(3)]


def a_timeout_or_kill_ends_a_wait():
    def polls():
        return [o for o in gc.get_objects() if getattr(o, "__qualname__", "") == "Reading.sync"]

    cursor = caught_up(2)
    with green.Timeout(0.05, False):
        im.sync(2, cursor, wait=60)
        raise AssertionError("the timeout did not end the wait")
    killed = green.spawn(raises, GreenletExit, next, im.listen(2, cursor))
    green.sleep(0.05)
    killed.kill()
    assert isinstance(result(killed), GreenletExit)
    while any(getattr(poll, "cr_frame", None) for poll in polls()):  # the store gives them up too
        green.sleep(0.01)
    assert im.send(1, CHAT, "after").conversation_seq


def logs_are_written_on_the_hosts_thread():
    class Slow(logging.Handler):
        def emit(self, record):
            green.sleep(0.001)  # with its lock held, as a handler that writes to a socket does
            written.append((record.getMessage(), record.funcName, green.hub_of_thread()))

    def clock():  # the store calls it on its own thread
        if len(asked) < 20:
            asked.append(None)
            logger.warning("from the %s", "store")
        return time.time()

    def chatter():
        for _ in range(20):
            logger.warning("from the host")

    green.hub_of_thread = green.get_hub if LIBRARY == "gevent" else green.hubs.get_hub
    written, asked, logger = [], [], logging.getLogger("qim_store")
    logger.addHandler(handler := Slow())
    chattering = green.spawn(chatter)
    with qim_store.open_blocking("memory://", clock=clock) as second:
        while len(asked) < 20:
            second.send(1, CHAT, "m")
    result(chattering)
    while len(written) < 40:
        green.sleep(0.01)
    logger.removeHandler(handler)
    hub = green.hub_of_thread()
    assert set(written) == {("from the store", "clock", hub), ("from the host", "chatter", hub)}


def a_child_leaves_the_parent_whole():
    def child():
        if STORE["url"].startswith("memory"):
            raises(qim_store.StoreLocked, im.send, 1, CHAT, "child")
        else:
            im.send(1, CHAT, "child")
            assert im.history(2, CHAT).messages[-1].text == "child"

    assert exit_code_of_child(child) == 0
    im.send(1, CHAT, "parent")
    assert im.history(2, CHAT).messages[-1].text == "parent"


def closing_leaves_no_thread_or_descriptor():
    def held():
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    global im
    im.close()
    before = held()
    for _ in range(3):
        with open_store() as im:
            im.send(1, CHAT, "m")
    deadline = time.monotonic() + 20
    while any(now > then for now, then in zip(held(), before, strict=True)):
        assert time.monotonic() < deadline, (held(), before)
        green.sleep(0.01)
    im = open_store()


def refused():
    print(raises(qim_store.ConfigError, open_store))


if sys.argv[1:] == ["refused"]:
    refused()
else:
    im = open_store()
    for step in sys.argv[1:]:
        globals()[step]()
        print(step, flush=True)
    green.spawn(im.sync, 3, wait=60)  # it exits with the store open, and a greenlet waiting
    green.sleep(0.01)
