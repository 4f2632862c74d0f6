"""One process of an application: it sends, syncs, and keeps a journal that outlives a kill."""

import asyncio
import json
import os
import random
import sys
from collections import Counter
from datetime import timedelta
from pathlib import Path

import qim_store
from qim_store._write import supervisor
from tests.redis_lua.support import again

WORKERS = 4
USERS = range(12)
GROUP = qim_store.group(1)
LEASE_TTL_S = 1.5


def read_journal(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def conversation_for(user, number):
    peer = random.Random(f"{user}/{number}").choice([None, None, *USERS])
    return GROUP if peer is None else qim_store.direct(user, peer)


class Worker:
    def __init__(self, im, directory, number):
        self._im = im
        self._directory = directory
        path = directory / f"journal-{number}"
        self._journal = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)  # a kill can cut a write short
        self._past = read_journal(path)
        self._users = USERS[number::WORKERS]
        self._number = number

    async def run(self):
        readers = asyncio.gather(*map(self._read, self._users))
        senders = asyncio.gather(*map(self._send, self._users))
        await asyncio.wait([readers, senders], return_when=asyncio.FIRST_COMPLETED)
        await (readers if readers.done() else senders)
        await again(self._im.settle)
        (self._directory / f"settled-{self._number}").touch()
        await readers

    def _note(self, **line):
        os.write(self._journal, json.dumps(line).encode() + b"\n")

    async def _send(self, user):
        # A send that was cut short has no line, so it is repeated under the same key.
        number = Counter(line["sender"] for line in self._past if "sender" in line)[user]
        while True:
            await self._send_one(user, f"{user}/{number}", conversation_for(user, number))
            if (self._directory / "stop-sending").exists():
                return
            number += 1
            await asyncio.sleep(0.02)

    async def _send_one(self, user, text, to):
        ack = await again(lambda: self._im.send(user, to, text, client_message_id=text))
        self._note(sender=user, message=[to, ack.conversation_seq, ack.message_id, text])

    async def _read(self, user):
        cursors = [line["cursor"] for line in self._past if line.get("reader") == user]
        cursor = cursors[-1] if cursors else None
        while True:
            last = (self._directory / "stop-reading").exists()
            try:
                page = await again(lambda at=cursor: self._im.sync(user, at, wait=0.3))
            except qim_store.CursorRebased:
                self._note(reader=user, cursor=(cursor := None), rebased=True)
                continue
            messages = [event.message for event in page.events if event.message]
            rows = [[m.conversation_id, m.conversation_seq, m.message_id, m.text] for m in messages]
            self._note(reader=user, cursor=(cursor := page.cursor), messages=rows)
            if last and not page.has_more:
                return


async def main(options, directory, number):
    options = {"archive_after": timedelta(0), **json.loads(options)}
    supervisor.LEASE_TTL_S, supervisor.RENEW_EVERY_S = LEASE_TTL_S, LEASE_TTL_S / 5
    async with await again(lambda: qim_store.open(**options)) as im:
        await Worker(im, Path(directory), int(number)).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
