"""Writes `moved-2`, with the shared Kafka running: `python -m tests.formats.make_merged`.

A released format's fixture is never written again. This store had four outbox partitions, then two,
and now has one. It comes with cursors from each of those times.
"""

import asyncio
import json
import secrets
import shutil
import tempfile
import time
from pathlib import Path

from qim_store import direct
from tests.formats.content import LASTING_OPTIONS
from tests.kafka.support import drop_topics
from tests.lsm.support import url_of
from tests.migration.support import Place, move
from tests.services.shared import kafka_url

FIXTURE = Path(__file__).parent / "moved-2"
OPTIONS = LASTING_OPTIONS | {"shards": 2, "mailbox_max_entries": 100}


async def write(places):
    sent, cursors = [], {"changes": [], "sync": []}
    for before, place in zip([None, *places], places, strict=False):
        if before is not None:
            await move(before, place)
        async with place.open() as im:
            for peer in [*range(2, 8)] * 2:
                sent.append(f"{peer}:{len(sent):02}")
                await im.send(1, direct(1, peer), sent[-1])
                await asyncio.sleep(0.005)  # so that each has a millisecond of its own
            await im.settle()
            for limit in 1, len(sent) - 7, len(sent):
                pages = await im.changes(limit=limit), await im.sync(1, limit=limit)
                for own, page in zip(cursors.values(), pages, strict=True):
                    own.append((page.cursor, [event.message.text for event in page.events]))
    return {"now": time.time(), "sent": sent, "cursors": cursors}


if __name__ == "__main__":
    shutil.rmtree(FIXTURE, ignore_errors=True)
    FIXTURE.mkdir()
    prefixes = {f"qim_{secrets.token_hex(8)}": partitions for partitions in (4, 2)}
    with tempfile.TemporaryDirectory() as scratch:
        logs = {own: f"{kafka_url(own)}&outbox_partitions={n}" for own, n in prefixes.items()}
        old = [Place(url_of(Path(scratch, own)), log=logs[own], **OPTIONS) for own in logs]
        try:
            expected = asyncio.run(write([*old, Place(url_of(FIXTURE / "store"), **OPTIONS)]))
        finally:
            for prefix in prefixes:
                drop_topics(prefix)
    (FIXTURE / "store" / "LOCK").unlink()
    (FIXTURE / "expected.json").write_text(json.dumps(expected) + "\n")
