"""Finds the backend for a URL, and puts together the stores of one or several."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from importlib.metadata import EntryPoint, entry_points
from typing import TypeVar

from msgspec.structs import replace

from qim_store._messenger.options import Settings
from qim_store._model.errors import ConfigError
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
_BUILT_IN = {"memory": "qim_store.memory:open_backend", "lsm": "qim_store.lsm:open_backend"}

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


async def open_stores(settings: Settings, cleanup: AsyncExitStack) -> Stores:
    check_schemes(settings)  # a bad scheme anywhere creates nothing
    main = await open_backend(settings.url, settings.backend)
    cleanup.push_async_callback(main.close)
    opened = [(settings.url, main)]

    async def backend_at(url: StoreUrl | None) -> Backend:
        if url is None:
            return main
        for known, backend in opened:
            if url == known:
                return backend
        backend = await open_backend(url, replace(settings.backend, shards=main.shards))
        cleanup.push_async_callback(backend.close)
        opened.append((url, backend))
        return backend

    stores = assemble(
        main, await backend_at(settings.messages_url), await backend_at(settings.log_url)
    )
    await _bind(stores.registry, "messages", stores.messages.backend)
    await _bind(stores.registry, "log", stores.log.backend)
    return stores


def assemble(main: Backend, messages: Backend, log: Backend) -> Stores:
    return Stores(
        store_of(main, MailboxStore),
        store_of(messages, MessageStore),
        store_of(main, SessionStore),
        store_of(log, CommitLog),
        store_of(main, ShardRegistry),
    )


async def _bind(registry: ShardRegistry, option: str, backend: Backend) -> None:
    """Mailboxes refer to one log and one message store, and would misread any other."""
    if await registry.fix_fact(option, backend.identity) != backend.identity:
        raise ConfigError(
            f"this store was created with another {option}= than the one given, or that one has "
            "been wiped; open it with the same URLs as before"
        )


def backends_of(stores: Stores) -> Sequence[Backend]:
    found = (stores.mailboxes.backend, stores.messages.backend, stores.log.backend)
    return list(dict.fromkeys(found))
