"""Finds the backend for a URL, and puts together the stores of one or several."""

from contextlib import AsyncExitStack, suppress
from importlib.metadata import EntryPoint, entry_points
from typing import TypeVar

from msgspec.structs import replace

from qim_store._messenger.options import Settings
from qim_store._model.errors import ConfigError, NotFound
from qim_store._pipeline.stores import Stores
from qim_store.contracts import (
    Backend,
    BackendOptions,
    CommitLog,
    MailboxStore,
    MessageStore,
    SessionStore,
    ShardRegistry,
    Store,
    StoreUrl,
)

ENTRY_POINT_GROUP = "qim_store.backends"
_BUILT_IN = {
    "memory": "qim_store.memory:open_backend",
    "lsm": "qim_store.lsm:open_backend",
    "redis": "qim_store.redis_lua:open_backend",
    "rediss": "qim_store.redis_lua:open_backend",
    "scylla": "qim_store.scylla:open_backend",
    "kafka": "qim_store.kafka:open_backend",
}

S = TypeVar("S", bound=Store)


async def open_backend(url: StoreUrl, options: BackendOptions) -> Backend:
    backend: Backend = await _entry_point(url).load()(url, options)
    return backend


def _entry_point(url: StoreUrl) -> EntryPoint:
    if url.scheme in _BUILT_IN:
        return EntryPoint(url.scheme, _BUILT_IN[url.scheme], ENTRY_POINT_GROUP)
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if url.scheme not in installed.names:
        known = ", ".join(f"{name}://" for name in sorted({*_BUILT_IN, *installed.names}))
        raise ConfigError(f"{url} has an unknown scheme; the installed ones are {known}")
    return installed[url.scheme]


def store_of(backend: Backend, contract: type[S]) -> S:
    for store in backend.stores:
        if isinstance(store, contract):
            return store
    raise ConfigError(f"{type(backend).__name__} has no {contract.__name__}; give a URL for one")


def check_schemes(settings: Settings) -> None:
    for url in (settings.url, settings.messages_url, settings.log_url):
        if url is not None:
            _entry_point(url)
            if url.scheme == "memory" != settings.url.scheme:
                raise ConfigError(f"{settings.url} would outlive a part of it in memory://")


async def open_stores(settings: Settings, cleanup: AsyncExitStack) -> Stores:
    """What exists is opened before anything is created, so that a mistake creates nothing."""
    check_schemes(settings)
    opened: list[tuple[StoreUrl, Backend]] = []

    async def backend_at(url: StoreUrl, options: BackendOptions) -> Backend:
        for known, backend in opened:
            if url == known:
                return backend
        backend = await open_backend(url, options)
        cleanup.push_async_callback(backend.close)
        opened.append((url, backend))
        return backend

    parts = {"messages": settings.messages_url, "log": settings.log_url}
    for part in filter(None, parts.values()):
        with suppress(NotFound):
            await backend_at(part, replace(settings.backend, create=False))
    main = await backend_at(settings.url, settings.backend)
    registry, found = store_of(main, ShardRegistry), {}
    for option, url in parts.items():
        options = replace(settings.backend, shards=main.shards)
        options = replace(options, create=await registry.fact(option) is None)
        try:
            found[option] = await backend_at(url or settings.url, options)
        except NotFound:
            raise _another(option) from None
        options.shard_count(stored=found[option].shards, default=main.shards)
    stores = assemble(main, **found)
    for option, backend in found.items():
        # Mailboxes refer to one log and one message store, and would misread any other.
        if await registry.fix_fact(option, backend.identity) != backend.identity:
            raise _another(option)
    return stores


def assemble(main: Backend, messages: Backend, log: Backend) -> Stores:
    return Stores(
        store_of(main, MailboxStore),
        store_of(messages, MessageStore),
        store_of(main, SessionStore),
        store_of(log, CommitLog),
        store_of(main, ShardRegistry),
    )


def _another(option: str) -> ConfigError:
    return ConfigError(
        f"this store was created with another {option}= than the one given, or that one has "
        "been wiped; open it with the same URLs as before"
    )
