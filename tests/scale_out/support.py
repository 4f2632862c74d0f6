import asyncio


async def eventually(ask):
    async with asyncio.timeout(60):
        while not await ask():
            await asyncio.sleep(0.02)
