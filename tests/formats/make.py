"""Writes the fixture of the present lsm:// format: `python -m tests.formats.make`.

A released format's fixture is never written again. The store is copied while it is open, so
that it has runs, a log, an event that is not published and others that are not delivered.
"""

import asyncio
import json
import shutil
import tempfile
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from uuid import UUID

import qim_store
from qim_store import RetentionClass, direct
from qim_store.lsm._manifest import FORMAT_VERSION
from qim_store.testing._harness import Clock
from tests.formats.content import (
    ADMINISTERED,
    AGES,
    HELD,
    NOW,
    OPTIONS,
    TENANTS,
    USERS,
    read_everything,
)
from tests.lsm.support import engine_of, url_of


async def chat(im, clock):
    await im.send(1, direct(1, 2), "héllo 你好", client_message_id="a1", metadata={"n": [1, 2.5]})
    await im.send(2, direct(1, 2), b"\x00\xff", client_message_id=UUID(int=7), type="image")
    await im.send(USERS[-1], direct(USERS[-1], USERS[-1]), "a note", client_message_id=b"\x01")
    await im.send(1, direct(1, 2), "gone soon", retention=timedelta(seconds=1))
    await im.send(1, direct(1, 2), "gone later", retention=timedelta(days=9), reply_to=1)
    for number, history in enumerate(("joined", "shared")):
        team = await im.create_group(number, [1, 2], history=history)
        long = await im.send(1, team, "long " * 120, mentions=[2])
        await im.add_members(team, [3])
        mistake = await im.send(3, team, "oops")
        await im.recall(3, team, mistake.conversation_seq)
        await im.edit(1, team, long.conversation_seq, "longer " * 100)
        await im.mark_read(2, team, long.conversation_seq)
        await im.remove_members(team, [2])
        await im.send(None, team, "a notice", counts_as_unread=False)
        clock.advance(1)


async def administer(im, users=USERS, group=1):
    """Each kind of record that retention, erasure, inbox state and mention_only groups store."""
    (ann, bob, cy, dee, _), held = users, im.tenant(HELD)
    await held.send(ann, direct(ann, bob), "kept by its tenant", retention=timedelta(seconds=1))
    await held.hold()
    im = im.tenant(ADMINISTERED)
    await im.set_retention_policy(default=AGES, custom=AGES * 2)
    ours, theirs, kept = direct(ann, bob), direct(ann, dee), direct(ann, cy)
    await im.send(ann, ours, "by the policy")
    await im.send(bob, ours, "by its class", retention=RetentionClass.TENANT_CUSTOM)
    await im.delete_message(ours, (await im.send(bob, ours, "spam")).conversation_seq)
    await im.send(cy, kept, "kept by its conversation", retention=timedelta(seconds=1))
    await im.hold(conversation=kept)
    await im.send(dee, theirs, "erased", client_message_id="e1")
    await im.send(dee, theirs, "on record", retention=RetentionClass.COMPLIANCE_HOLD)
    hall = await im.create_group(group, [bob, cy, dee], delivery="mention_only", actor=ann)
    await im.send(ann, hall, "for one", mentions=[bob])
    await im.erase_user(dee)
    await im.update_inbox(ann, ours, pinned=True, marked_unread=True)
    await im.update_inbox(ann, kept, hidden=True)
    await im.update_inbox(bob, hall, muted=True)


async def fill(im, clock):
    """Returns cursors from before it."""
    cursors = [(4, (await im.sync(4)).cursor), (None, (await im.changes()).cursor)]
    await administer(im)
    for tenant in TENANTS:
        await chat(im.tenant(tenant), clock)
    return [*cursors, (None, (await im.changes(limit=3)).cursor)]


async def write(path, copy):
    clock, url = Clock(NOW - 60), url_of(path, "block_size=256")
    async with qim_store.open(url, shards=2, clock=clock, **OPTIONS) as im:
        cursors = await fill(im, clock)
        for number in range(30):  # past the cap
            await im.send(4, direct(4, 4), str(number))
        await im.settle()
        cursors += [(user, (await im.sync(user, limit=3)).cursor) for user in (1, 2, 4)]
    async with qim_store.open(url, clock=clock, workers=False, **OPTIONS) as im:
        await im.send(1, direct(1, 3), "in a run, not delivered", client_message_id="a3")
        await engine_of(im).flush()
        await im.send(1, direct(1, 3), "in the log, not delivered")

        async def down(_):
            raise qim_store.Unavailable

        im._core.stores.log.append = down
        with suppress(qim_store.OutcomeUnknown):
            await im.send(1, direct(1, 3), "not published", client_message_id="a2")
        await engine_of(im).barrier()
        shutil.copytree(path, copy, ignore=shutil.ignore_patterns("LOCK", "SOCKET"))
    retries = [
        (1, direct(1, 3), "in a run, not delivered", "a3"),
        (1, direct(1, 3), "not published", "a2"),
    ]
    async with qim_store.open(url, clock=Clock(NOW), **OPTIONS) as im:
        content = await read_everything(im, cursors, retries)
    return {"cursors": cursors, "retries": retries, "content": content}


if __name__ == "__main__":
    fixture = Path(__file__).parent / f"lsm-{FORMAT_VERSION}"
    shutil.rmtree(fixture, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        expected = asyncio.run(write(Path(scratch), fixture / "store"))
    (fixture / "expected.json").write_text(json.dumps(expected) + "\n")
