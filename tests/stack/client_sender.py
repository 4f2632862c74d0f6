"""A client to be killed. It queues messages as user 1, and prints each once it is saved."""

import asyncio
import sys

from qim_servers import client


async def main(url, token, directory, prefix, *conversations):
    async with client.connect(url, token, directory=directory) as chat:
        for number in range(5_000):
            conversation, text = conversations[number % len(conversations)], f"{prefix}.{number}"
            await chat.queue(conversation, text)
            print(conversation, text, flush=True)
            await asyncio.sleep(0.002)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
