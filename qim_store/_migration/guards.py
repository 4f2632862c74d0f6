"""Keeps the source still, and the destination shut until it has been verified."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from qim_store._model.cursors import SECRET_FACT, STRETCH_TOKEN_BYTES
from qim_store._model.errors import ConfigError, Conflict, QimError, StoreLocked
from qim_store._model.moves import MIGRATION_FACT, MIGRATIONS, Migration
from qim_store._model.records import encode
from qim_store._pipeline import job_names
from qim_store._pipeline.id_source import clock_windows
from qim_store._pipeline.sharing import IDENTITY_BYTES
from qim_store._pipeline.stores import Stores
from qim_store._pipeline.supervisor import LEASE_TTL_S, RENEW_EVERY_S
from qim_store.contracts import ShardRegistry

_PENDING = encode(Migration(b"", 0, b""))


async def check_stopped(source: Stores) -> None:
    """A handle that neither runs workers nor writes holds no lease, and can't be seen."""
    registry = source.registry
    names = [*job_names.possible(source.mailboxes.shards), *await clock_windows(registry)]
    if any(await registry.leases(names)) or await registry.attend(os.urandom(IDENTITY_BYTES), 0):
        raise StoreLocked(
            "the source is in use; stop every process that has it open. One that was killed "
            "counts for up to three minutes more."
        )


async def mark_pending(registry: ShardRegistry) -> None:
    """The first write: unmarked, a destination would open as an empty store."""
    if await registry.fact(MIGRATION_FACT) is None and await registry.fact(SECRET_FACT):
        raise ConfigError("the destination has just been opened as a store; give a new one")
    await registry.fix_fact(MIGRATION_FACT, _PENDING)


@asynccontextmanager
async def sole_writer(registry: ShardRegistry) -> AsyncIterator[None]:
    owner = os.urandom(IDENTITY_BYTES)
    if (lease := await registry.acquire(MIGRATION_FACT, owner, LEASE_TTL_S)) is None:
        raise StoreLocked(
            "another migration is writing to the destination; if it was killed, try again in "
            "ten seconds"
        )

    async def renew() -> None:
        while True:
            await asyncio.sleep(RENEW_EVERY_S)
            with suppress(QimError):  # the copy meets the same fault, and reports it
                await registry.acquire(MIGRATION_FACT, owner, LEASE_TTL_S)

    renewing = asyncio.create_task(renew())
    try:
        yield
    finally:
        renewing.cancel()
        await asyncio.wait([renewing])
        with suppress(QimError):  # it runs out by itself
            await registry.release(lease)


async def begin(target: Stores, source: bytes, seq_floor: int) -> tuple[Migration, bool]:
    """Tie the destination to the source as it is. Also returns whether it was tied already."""
    fresh = Migration(source, seq_floor, os.urandom(STRETCH_TOKEN_BYTES))
    if await target.registry.swap_fact(MIGRATION_FACT, _PENDING, encode(fresh)):
        return fresh, False
    migration = MIGRATIONS.one(await target.registry.fact(MIGRATION_FACT) or _PENDING)
    if migration.source != source:
        raise source_changed()
    if migration.finished:
        raise Conflict("another migration has just finished the destination; run this again")
    return migration, True


async def finish(target: Stores, migration: Migration) -> None:
    done = encode(replace(migration, finished=True))
    if not await target.registry.swap_fact(MIGRATION_FACT, encode(migration), done):
        raise Conflict("another migration has changed the destination; start again with a new one")


def other_writer() -> Conflict:
    return Conflict("something else is writing to the destination; stop it, and run this again")


def source_changed() -> Conflict:
    return Conflict(
        "the source has changed since this migration began, or is another store; delete the "
        "destination and start again"
    )
