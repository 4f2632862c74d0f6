"""T-HEAVY: the first page of the list of a user with thousands of conversations."""

from math import ceil
from time import monotonic

from qim_servers._wire import qim_pb2 as pb
from qim_store import direct
from tests.acceptance.waiting import together, until
from tests.stack.raw import logged_in

PAGE = 50
_TENANT, _USER = 2_000_000, 0
_AT_ONCE = 100
_UNREAD = 3


def _repliers(conversations):
    """Spread over the list, so that the first page is not merely the newest that were made."""
    return range(1, conversations + 1, conversations // PAGE)[:PAGE]


async def populate(url, conversations):
    """Returns how many messages were acknowledged."""

    def say(device, peer, text):
        return until(lambda: device.say(direct(_USER, peer), text, key=f"{peer} {text}"))

    acks, peers = [], range(1, conversations + 1)
    async with logged_in(url, _USER, _TENANT) as device:
        for start in range(0, conversations, _AT_ONCE):
            acks += await together(say(device, p, "hello") for p in peers[start : start + _AT_ONCE])
    for peer in _repliers(conversations):
        async with logged_in(url, peer, _TENANT) as device:
            acks += [await say(device, peer, f"reply {n}") for n in range(1, _UNREAD + 1)]
    return len(acks)


async def measure(url, conversations, samples):
    wanted = [(str(peer), f"reply {_UNREAD}", _UNREAD) for peer in _repliers(conversations)][::-1]
    delays_ms, wrong_pages, listed = [], 0, []
    async with logged_in(url, _USER, _TENANT) as device:
        for _ in range(samples):
            asked = monotonic()
            page = await device.ask(pb.PullSessionList(limit=PAGE))
            delays_ms.append(round(1_000 * (monotonic() - asked), 1))
            found = [(s.peer, s.last_message.text, s.unread.count) for s in page.sessions]
            wrong_pages += found != wanted
        listed += page.sessions
        while page.next:
            page = await device.ask(pb.PullSessionList(page_token=page.next, limit=1_000))
            listed += page.sessions
    delays_ms.sort()
    return {
        "listed": len(listed),
        "distinct": len({session.conversation_id for session in listed}),
        "wrong_pages": wrong_pages,
        "p50_ms": delays_ms[ceil(0.5 * samples) - 1],
        "p99_ms": delays_ms[ceil(0.99 * samples) - 1],
        "max_ms": delays_ms[-1],
    }
