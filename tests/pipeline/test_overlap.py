"""Two batches under way at once must keep the order of whatever they would have shared."""

import asyncio
import random

import pytest

from qim_store import OutcomeUnknown, StoreClosed
from qim_store._write.batcher import OVERLAP_MIN_ITEMS, Batcher
from tests.lsm.support import in_a_loop

MANY = 4 * OVERLAP_MIN_ITEMS


class Server:
    """An item is a key and a number. A batch ends when the test lets it."""

    def __init__(self):
        self.running, self.begun = {}, []
        self.batcher = Batcher(self.handle, overlap=self)

    def may_overlap(self):
        return True

    def keys_of(self, item):
        return item[:1]

    async def handle(self, batch):
        self.begun += batch
        self.running[end := asyncio.Event()] = batch
        await end.wait()
        return self.running.pop(end)

    async def sizes(self):
        for _ in range(10):
            await asyncio.sleep(0)
        return list(map(len, self.running.values()))


@pytest.mark.parametrize(
    ("keys", "sizes"),
    [(range(MANY), [MANY // 2] * 2), ([0] * MANY, [MANY]), (range(5), [5])],
    ids=["all different", "all alike", "few"],
)
@in_a_loop
async def test_a_load_is_halved_only_where_the_halves_can_overlap(keys, sizes):
    server = Server()
    answers = [server.batcher.submit((key, 0), 0) for key in keys]
    assert await server.sizes() == sizes
    for end in server.running:
        end.set()
    assert await asyncio.gather(*answers) == [(key, 0) for key in keys]
    await server.batcher.close(1)


@pytest.mark.parametrize("seed", range(5))
@in_a_loop
async def test_items_with_one_key_keep_their_order_and_never_run_side_by_side(seed):
    server, rng, sent, answers, most = Server(), random.Random(seed), [], [], 0
    for step in range(1_000):
        for _ in range(rng.randrange(MANY) if step < 30 else 0):
            items = [(rng.randrange(500), len(sent) + n) for n in range(rng.choice([1, 1, 3]))]
            sent += items
            answers.append((server.batcher.submit_many(items, 0), items))
        if not (sizes := await server.sizes()):
            continue
        most = max(most, len(sizes))
        keys = [{key for key, _ in batch} for batch in server.running.values()]
        assert len(set().union(*keys)) == sum(map(len, keys))
        rng.choice(list(server.running)).set()
    assert most == 2
    assert sorted(server.begun, key=lambda item: item[0]) == sorted(sent)
    assert all(answer.result() == items for answer, items in answers)
    assert server.batcher.waiting == 0
    await server.batcher.close(1)


@in_a_loop
async def test_closing_leaves_both_batches_in_doubt_and_refuses_the_rest():
    server = Server()
    answers = [server.batcher.submit((key, 0), 0) for key in range(MANY)]
    await server.sizes()
    answers.append(server.batcher.submit((0, 1), 0))
    await server.batcher.close(0)
    errors = await asyncio.gather(*answers, return_exceptions=True)
    assert list(map(type, errors)) == [OutcomeUnknown] * MANY + [StoreClosed]
