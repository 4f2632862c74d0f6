"""The FastAPI example, with a header that says which process answered."""

import os

from app import app as example


async def app(scope, receive, send):
    async def send_named(message):
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (b"worker", b"%d" % os.getpid())]
        await send(message)

    await example(scope, receive, send_named)
