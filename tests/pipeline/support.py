"""What the pipeline's tests share: the ways to lay out storage, and a few short calls."""

import asyncio
from contextlib import closing
from datetime import timedelta

import pytest

from qim_store import EventKind, direct
from qim_store.contracts import OUTBOX
from qim_store.testing._contracts._drivers import users_in
from qim_store.testing._harness import Harness, Suite

_TINY = "?memtable_size=4KiB&block_size=256&cache_size=8KiB"
LAYOUTS = {
    "memory": ("memory://", {}),
    "lsm": ("lsm://{path}", {}),
    "lsm-tiny": ("lsm://{path}" + _TINY, {}),
    "lsm-split": (
        "lsm://{path}/main",
        {"log": "lsm://{path}/log", "messages": "lsm://{path}/messages"},
    ),
}
CHAT = direct(1, 2)

one_and_many_shards = pytest.mark.parametrize("shards", [1, 64])


def only_on(*layouts):
    return pytest.mark.parametrize("layout", layouts)


class OnEachLayout(Suite):
    @pytest.fixture(params=LAYOUTS)
    def layout(self, request):
        return request.param

    @pytest.fixture(autouse=True)
    def harness(self, layout, tmp_path):
        self.url, options = LAYOUTS[layout]
        self.options = options | {"changes_retention": timedelta(0)}  # so the outbox is trimmed
        with asyncio.Runner() as runner, closing(Harness(self, tmp_path, runner)) as self._harness:
            yield self._harness
        del self._harness


def user_in(shards, *, shard=0, lane):
    return users_in(shards, shard, lane, 1)[0]


def to_outbox(records):
    return OUTBOX in records


def to_shards(records):
    return OUTBOX not in records


async def texts(im, user):
    """The bodies of the messages in a user's mailbox, in its order."""
    page = await im.sync(user, limit=10_000)
    return [event.message.text for event in page.events if event.kind is EventKind.MESSAGE]


async def settled_texts(im, user):
    await im.settle()
    return await texts(im, user)


async def arrival(im, user, count):
    """Wait for a user's first `count` messages, where settling would wait for other users too."""
    while len(found := await texts(im, user)) < count:
        await asyncio.sleep(0.005)
    return found


async def take_lease_from(im, name):
    """End a lease without its holder's knowing, as a long pause would."""
    lease, _ = im._core.pipeline._supervisor._held[name]
    await im._core.stores.registry.release(lease)
