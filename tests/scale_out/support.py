import asyncio
import os

import pytest

LONG = bool(os.environ.get("QIM_TEST_LONG"))

only_when_long = pytest.mark.skipif(not LONG, reason="`make scale-out` runs it")


async def eventually(ask):
    async with asyncio.timeout(60):
        while not await ask():
            await asyncio.sleep(0.02)
