"""Writes the fixture of the SDK's local store: `python -m tests.formats.make_client`.

A released format's fixture is never written again. It has a send that failed and one that waits.
"""

import asyncio
import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from qim_servers import client
from qim_servers.client._schema import FORMAT_VERSION
from qim_store import QimError, direct, group
from tests.formats.content import read_device
from tests.stack.processes import Serve, token

FIXTURE = Path(__file__).parent / f"client-{FORMAT_VERSION}"
OURS = direct(1, 2)


async def write(server, directory):
    async with (
        client.connect(server.url, token(1), directory=directory) as ann,
        client.connect(server.url, token(2)) as bob,
    ):
        await ann.send(OURS, "héllo 你好", metadata={"n": [1, 2.5]})
        await bob.send(OURS, b"\x00\xff", type="image", reply_to=1)
        for body in "edited", "recalled":
            await bob.send(OURS, body, mentions=[1])
        await bob.edit(OURS, 3, "better")
        await bob.recall(OURS, 4)
        await ann.sync()
        await ann.mark_read(OURS, 2)
        with suppress(QimError):
            await ann.send(group(9), "to no group", client_message_id="failed")
    server.stop()
    async with client.connect(server.url, token(1), directory=directory) as ann:
        await ann.queue(OURS, "offline", client_message_id="waiting")
        return await read_device(ann)


if __name__ == "__main__":
    shutil.rmtree(FIXTURE, ignore_errors=True)
    FIXTURE.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        server = Serve("memory://").start()
        try:
            content = asyncio.run(write(server, scratch))
        finally:
            server.kill()
        (file,) = Path(scratch).rglob("*.sqlite3")
        shutil.copy(file, FIXTURE)
        expected = {"url": server.url, "path": str(file.relative_to(scratch)), "content": content}
    (FIXTURE / "expected.json").write_text(json.dumps(expected) + "\n")
