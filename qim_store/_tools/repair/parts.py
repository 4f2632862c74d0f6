"""Opens the store for a repair, and if asked, starts anew a part that was wiped."""

from contextlib import AsyncExitStack

from msgspec.structs import replace

from qim_store._base.errors import ConfigError, NotFound
from qim_store._messenger import backends
from qim_store._messenger.backends import store_of
from qim_store._messenger.options import Settings
from qim_store._storage import seal, walking
from qim_store._storage.stores import Stores, registry_of
from qim_store._tools.migration.sealing import check_no_lease
from qim_store._tools.repair.job import set_fact
from qim_store.contracts import Backend, CommitLog, MessageStore, ShardRegistry, StoreUrl

_STORE = "the store"


async def open_alone(settings: Settings, cleanup: AsyncExitStack, *, wiped: bool) -> Stores:
    """Raises StoreLocked if the store is in use."""
    backends.check_schemes(settings)
    for url in settings.url, settings.messages_url, settings.log_url:
        if url is not None and url.scheme in ("redis", "rediss"):
            from qim_store.redis_lua._tools import check_closed  # it needs an extra

            await check_closed(url)
    if wiped:
        await _replace_wiped(settings)
    try:
        stores = await backends.open_stores(settings, cleanup)
    except NotFound as error:
        raise NotFound(f"{error}. If it was wiped and its messages survive, add --wiped") from None
    await check_no_lease(stores.registry, stores.mailboxes.shards, _STORE)
    return stores


async def _replace_wiped(settings: Settings) -> None:
    """Create the main store or the log where there is none, and tie it to the messages."""
    async with AsyncExitStack() as cleanup:
        opened: list[tuple[StoreUrl, Backend]] = []

        async def part(url: StoreUrl, shards: int | None = None) -> Backend:
            """Given a count of shards, it creates the part if that is missing."""
            for known, backend in opened:
                if url == known:
                    return backend
            options = replace(settings.backend, shards=shards, create=shards is not None)
            backend = await backends.open_backend(url, options)
            cleanup.push_async_callback(backend.close)
            opened.append((url, backend))
            await seal.check_writable(backend)
            return backend

        messages = await part(settings.messages_url or settings.url)
        if not await walking.has_any(store_of(messages, MessageStore).list_conversations):
            raise ConfigError("there is no history here to repair from; check messages=")
        main = await part(settings.url, messages.shards)
        registry = store_of(main, ShardRegistry)
        await check_no_lease(registry, main.shards, _STORE)
        if await registry.fix_fact("messages", messages.identity) != messages.identity:
            raise ConfigError("this messages= is another store's; give the store's own")
        facts = registry_of(messages) or registry
        pinned = await registry.fact("log") or await facts.fact("log")
        log_url = settings.log_url or settings.url
        if log_url in (settings.url, settings.messages_url):  # it is no part of its own
            await registry.fix_fact("log", pinned or (await part(log_url)).identity)
            return
        if pinned in (None, main.identity, messages.identity):
            raise ConfigError("this store was created with no separate log=; leave it out")
        log = await part(log_url, main.shards)
        partitions = store_of(log, CommitLog).outbox_partitions
        # With fewer, what the store keeps for each of the others would have no job to mend it.
        if partitions < (
            before := int.from_bytes(await facts.fact(backends.PARTITIONS_FACT) or b"")
        ):
            raise ConfigError(
                f"the lost log had {before} outbox partitions, and this one has {partitions}; give "
                f"another empty log, with outbox_partitions={before} in its URL"
            )
        if await store_of(log, CommitLog).bind(messages.identity) != messages.identity:
            raise ConfigError("this log= is another store's; give this store an empty one")
        await set_fact(facts, backends.PARTITIONS_FACT, bytes([partitions]))
        for own in facts, registry:
            await set_fact(own, "log", log.identity)
