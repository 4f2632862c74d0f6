"""What the `qim` command does to a whole store."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from qim_store import NotFound, Overloaded, ReadinessFailed, StoreLocked
from qim_store.contracts import BackendOptions, StoreUrl
from qim_store.contracts.toolkit import SECRET_FACT
from qim_store.redis_lua import _lost_names, _settings, _setup
from qim_store.redis_lua._backend import open_backend
from qim_store.redis_lua._placement import BUCKET_UNITS, REGISTRY_UNIT, SHARD_UNITS, Layout
from qim_store.redis_lua._scripts import script
from qim_store.redis_lua._server import Server
from qim_store.redis_lua._settings import Settings
from qim_store.redis_lua._subscriber import Subscriber

SCAN_STEP = 512

_BUCKET_LOSSES = script("losses_bucket", guarded=False)
_SHARD_LOSSES = script("losses_shard", guarded=False)
_ONLY_OPEN = BackendOptions(
    shards=None,
    now_ms=int,
    trusted_ms=int,
    mailbox_retention_ms=None,
    mailbox_max_entries=1,
    create=False,
)
_ATTEMPTS = 5
_RECHECK_S = 0.1


async def accept_loss(url: StoreUrl) -> bool:
    """Put a store back in service after a loss of keys or writes. False if it has had none."""
    opens = False
    with suppress(ReadinessFailed):
        await check_opens(url)
        opens = True
    async with _connected(url) as (settings, servers), AsyncExitStack() as cleanup:
        members = await _setup.find_or_create(servers, _ONLY_OPEN)
        layout = members[0].layout
        assert layout is not None
        if opens and not await _lost_keys(layout, members, accept=False):
            return False
        await require_exclusive(settings, layout, servers, cleanup)
        by_id, homes = {member.id: member.server for member in members}, layout.home_of_units()
        buckets = {settings.root + unit + b"/": by_id[homes[unit]] for unit in BUCKET_UNITS}
        await _lost_names.check_none_lost(settings.root, buckets)
        # Delete the cursors' secret first, since any cursor may have passed what was lost. With a
        # new secret, all of them are rebased.
        home = by_id[homes[REGISTRY_UNIT]]
        await home.command("HDEL", settings.root + REGISTRY_UNIT + b"/facts", SECRET_FACT)
        await _lost_keys(layout, members, accept=True)
        for server in servers:
            await server.command("DEL", settings.root + b"unfinished")
        for fields in ("seen", "stamp"), ("lost",):
            for server in servers:
                await server.command("HDEL", settings.root + b"meta", *fields)
    return True


async def _lost_keys(layout: Layout, members: Sequence[_setup.Member], *, accept: bool) -> int:
    """Count the signs that keys or their fields were lost. With `accept`, remove those signs."""
    servers, homes = {member.id: member.server for member in members}, layout.home_of_units()
    units = dict.fromkeys(BUCKET_UNITS, _BUCKET_LOSSES)
    units |= dict.fromkeys(SHARD_UNITS[: layout.shards], _SHARD_LOSSES)
    total = 0
    for unit, look in units.items():
        cursor = None
        while cursor != b"0":
            cursor, found = await servers[homes[unit]].run(look, int(accept), unit, cursor or 0)
            total += found
    return total


async def erase(url: StoreUrl) -> None:
    """Delete every key under the URL's prefix."""
    async with _connected(url) as (settings, servers):
        for server in servers:
            async for keys in scan(server, settings.root):
                await server.command("DEL", *keys)


async def memory_used(url: StoreUrl) -> int:
    """The memory that the servers use for all their data, without their buffers."""
    total = 0
    async with _connected(url) as (_, servers):
        for server in servers:
            info = await server.info("memory")
            buffers = int(info["mem_clients_normal"]) + int(info["mem_aof_buffer"])
            total += int(info["used_memory"]) - buffers
    return total


async def check_opens(url: StoreUrl) -> None:
    """Raise whatever opening the store would."""
    await (await open_backend(url, _ONLY_OPEN)).close()


async def check_closed(url: StoreUrl) -> None:
    """Raise StoreLocked if any handle has the store open, even one that only reads."""
    async with _connected(url) as (settings, servers), AsyncExitStack() as cleanup:
        with suppress(NotFound):
            layout = (await _setup.find_or_create(servers, _ONLY_OPEN))[0].layout
            assert layout is not None
            await require_exclusive(settings, layout, servers, cleanup)


async def require_exclusive(
    settings: Settings, layout: Layout, servers: Sequence[Server], cleanup: AsyncExitStack
) -> None:
    """Raise StoreLocked if a handle or a tool has the store open, and count as one from now on."""
    channel = layout.handles_channel(settings.root)
    for server in servers:
        subscriber = Subscriber(settings, server.address)
        cleanup.push_async_callback(subscriber.close)
        own = 0
        with suppress(Overloaded):  # a full Redis 8 takes no subscriber
            await subscriber.listen(channel, lambda _: None)
            own = 1
        for _ in range(_ATTEMPTS):  # the server may not have seen a handle's close yet
            if not (others := (await server.command("PUBSUB", "NUMSUB", channel))[1] - own):
                break
            await asyncio.sleep(_RECHECK_S)
        else:
            raise StoreLocked(f"this store is open in {others} other place(s); close them first")


async def scan(server: Server, root: bytes) -> AsyncIterator[list[bytes]]:
    cursor = b"0"
    while True:
        cursor, keys = await server.command(
            "SCAN", cursor, "MATCH", root + b"*", "COUNT", SCAN_STEP
        )
        if keys:
            yield keys
        if cursor == b"0":
            return


@asynccontextmanager
async def _connected(url: StoreUrl) -> AsyncIterator[tuple[Settings, list[Server]]]:
    settings = _settings.parse(url, os.environ)
    async with AsyncExitStack() as cleanup:
        yield settings, await _setup.connect_all(settings, cleanup)
