"""One process of the stack: its roles, started and stopped in a safe order."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import msgspec

from qim_servers.cluster import rpc
from qim_servers.cluster.inlet import Inlets
from qim_servers.cluster.peers import Listing
from qim_servers.cluster.presence import Directory
from qim_servers.gateway import listening
from qim_servers.gateway.gateway import Gateway
from qim_servers.gateway.reads import PAGE_BODY_BYTES
from qim_servers.hooks.hooks import Hooks
from qim_servers.settings import Role, Settings
from qim_servers.tasks import Tasks
from qim_servers.writer.writer import Writer
from qim_store import ConfigError, QimError
from qim_store._messenger.host import Host
from qim_store._model.urls import Address

DRAIN_TIMEOUT_S = 10.0
_LISTED_FOR_S = 5.0
_ATTEND_EVERY_S = 0.5
_MEET_GATEWAYS_S = 2.0

_STAGES = {
    Role.WRITER: "housekeeping",
    Role.FANOUT: "fanout",
    Role.MAILBOX: "mailbox",
    Role.SESSION: "sessions",
    Role.ARCHIVER: "archiver",
}
_LINKED = {Role.GATEWAY, Role.WRITER, Role.MAILBOX}


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Address | None]:
    """Gives the gateway's address, if it has one. Leaving the block drains."""
    roles = settings.roles
    tls = listening.prepare(settings.gateway) if Role.GATEWAY in roles else None
    if Role.ARCHIVER in roles and not settings.options.get("archive"):
        raise ConfigError("the archiver role needs --archive")
    hooks = Hooks(settings)
    async with AsyncExitStack() as cleanup:
        host = await Host.open(
            settings.store, settings.options, page_max_body_bytes=PAGE_BODY_BYTES
        )
        cleanup.push_async_callback(host.messenger.close)
        if not host.is_shared and not roles >= set(Role) - {Role.ARCHIVER}:
            raise ConfigError(
                "this store belongs to one process, which must run every role; leave --role out, "
                "or use a redis:// or scylla:// store"
            )
        directory = Directory()
        await cleanup.enter_async_context(hooks.running(host, directory))
        if stages := [stage for role, stage in _STAGES.items() if role in roles]:
            await host.start(stages, directory, fanout_batch_size=settings.fanout_batch_size)
        writer = None
        if Role.WRITER in roles:
            writer = Writer(host, directory.announce, hooks.after_send)
        gateway = None
        if Role.GATEWAY in roles:
            gateway = Gateway(settings.gateway, host, directory, writer, hooks)
            cleanup.push_async_callback(gateway.peers.close)
        if host.is_shared and roles & _LINKED:
            inlets = Inlets(host, directory, writer, gateway.seen_elsewhere if gateway else None)
            await cleanup.enter_async_context(_linked(settings, host, inlets, gateway))
        cleanup.enter_context(directory.complete())  # only while the links are up
        if gateway is not None:
            cleanup.push_async_callback(gateway.drain, DRAIN_TIMEOUT_S)
        yield await gateway.listen(tls) if gateway else None


@asynccontextmanager
async def _linked(
    settings: Settings, host: Host, inlets: Inlets, gateway: Gateway | None
) -> AsyncIterator[None]:
    """Listed in the store's registry, where gateways find each process and dial it."""
    listing = Listing(
        rpc.HOST,
        await inlets.listen(settings.rpc_port),
        writes=Role.WRITER in settings.roles,
        delivers=Role.MAILBOX in settings.roles,
        serves=gateway is not None,
    )
    note, chores = msgspec.json.encode(listing), Tasks()

    async def attend() -> dict[bytes, Listing]:
        listed = {}
        for identity, other in (await host.attend(note, _LISTED_FOR_S)).items():
            with suppress(msgspec.DecodeError):  # a process of a version that can't be linked to
                listed[identity] = msgspec.json.decode(other, type=Listing)
        if gateway is not None:
            gateway.peers.update(listed)
        return listed

    async def keep_attending() -> None:
        while True:
            await asyncio.sleep(_ATTEND_EVERY_S)
            with suppress(QimError):  # links outlast an outage of the store
                await attend()

    try:
        gateways = {identity for identity, other in (await attend()).items() if other.serves}
        chores.spawn(keep_attending())
        if gateway is not None:
            await gateway.peers.tried()
        await inlets.met(gateways, _MEET_GATEWAYS_S)  # they tell who is logged in already
        yield
    finally:
        await chores.finish(0)
        await inlets.drain(DRAIN_TIMEOUT_S)
        with suppress(QimError):  # the listing runs out by itself
            await host.attend(note, 0)
