"""A stored outbox into which two migrations have merged several partitions."""

import json
import shutil
from functools import partial

import pytest

import qim_store
from qim_store._read.changes import feed_of
from qim_store.contracts import OUTBOX
from tests.formats.make_merged import FIXTURE, OPTIONS
from tests.lsm.support import in_a_loop, url_of

EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
SENT = EXPECTED["sent"]  # each text is "peer:number"


def open_copy(directory):
    url = url_of(shutil.copytree(FIXTURE / "store", directory / "store"))
    return qim_store.open(url, clock=lambda: EXPECTED["now"], **OPTIONS)


async def texts_after(read, cursor):
    texts = []
    while (page := await read(cursor, limit=5)).events:
        texts += (event.message.text for event in page.events)
        cursor = page.cursor
    return texts


def by_conversation(texts):
    return sorted(texts, key=lambda text: text.partition(":")[0])


@pytest.mark.parametrize("call", ["changes", "sync"])
@in_a_loop
async def test_each_old_cursor_gives_the_rest_once_and_in_order(tmp_path, call):
    async with open_copy(tmp_path) as im:
        past = await im._core.pipeline.migration_history.migrations()
        assert [own.old_partitions for own in past] == [4, 2]
        read = im.changes if call == "changes" else partial(im.sync, 1)
        assert len(EXPECTED["cursors"][call]) == 9
        for cursor, seen in EXPECTED["cursors"][call]:
            assert by_conversation(seen + await texts_after(read, cursor)) == by_conversation(SENT)


@pytest.mark.parametrize("trimmed", [0, 5, 30])
@in_a_loop
async def test_a_cursor_at_a_time_gives_all_that_came_later(tmp_path, trimmed):
    async with open_copy(tmp_path) as im:
        events = (await im.changes()).events
        times = {own.message.text: own.message.created_at for own in events}
        await im._core.stores.log.trim(OUTBOX, trimmed)
        kept = await texts_after(im.changes, None)
        assert len(kept) == len(SENT) - trimmed
        for at, text in enumerate(SENT):
            unix_ms = round(times[text].timestamp() * 1000) - 1
            cursor = await feed_of(im._core.reader, 0).cursor_after_rebase("damaged", unix_ms)
            assert await texts_after(im.changes, cursor) == [t for t in kept if t in SENT[at:]]
