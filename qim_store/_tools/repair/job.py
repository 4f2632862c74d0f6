"""What the steps of one repair share, and its report."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

from msgspec import Struct, field
from msgspec.structs import asdict

from qim_store._base.errors import Conflict
from qim_store._formats import ids
from qim_store._formats.cursors import SECRET_BYTES, SECRET_FACT
from qim_store._storage import walking
from qim_store._storage.snapshots import outdate_snapshots
from qim_store._storage.stores import Stores
from qim_store._tools.audit import rules
from qim_store._tools.scratch import Scratch
from qim_store.contracts import ShardRegistry

SCHEMA = """
CREATE TABLE owners (tenant, user, PRIMARY KEY (tenant, user)) WITHOUT ROWID;
CREATE TABLE members (tenant, user, key, PRIMARY KEY (tenant, user, key)) WITHOUT ROWID;
CREATE TABLE listed (tenant, user, key, PRIMARY KEY (tenant, user, key)) WITHOUT ROWID;
CREATE TABLE positions (key, seq, PRIMARY KEY (key, seq)) WITHOUT ROWID;
CREATE TABLE kept (key PRIMARY KEY) WITHOUT ROWID;  -- whose heads must stay as they are
CREATE TABLE commits (key, version, id, is_proven, event, PRIMARY KEY (key, version, id))
    WITHOUT ROWID;  -- those in the outbox that history may have
CREATE TABLE wrong (tenant, user, PRIMARY KEY (tenant, user)) WITHOUT ROWID;
"""


class Report(Struct):
    rebased: bool = False  # whether every cursor was rebased, as it is if anything was mended
    shards: int = 0  # whose log did not fit its readers
    mailboxes: int = 0  # that were emptied
    listed: int = 0  # conversations put back in lists, counted once for each user
    lost_conversations: int = 0  # that lists had and history has lost; they now count as deleted
    lost_events: int = 0  # that the outbox has and history has lost; the feeds now omit them
    sequences: int = 0  # conversations whose next sequence was raised above their users' positions
    found: rules.Report = field(default_factory=rules.Report)  # the audit before any was emptied
    left: rules.Report = field(default_factory=rules.Report)  # the audit at the end

    def to_dict(self) -> dict[str, Any]:
        audits = {"found": self.found.to_dict(), "left": self.left.to_dict()}
        return {"ok": self.left.ok, **asdict(self), **audits}


class Job(Struct, frozen=True):
    stores: Stores
    now_ms: Callable[[], int]
    spill: Scratch
    report: Report = field(default_factory=Report)
    damage: rules.Report = field(default_factory=rules.Report)  # that the other steps found
    _rebasing: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def rebase(self) -> None:
        """Make every cursor, and every stored snapshot of a list, out of date.

        Call it before each mend. A mend removes the sign of the loss, so after a crash in between
        the next run would find nothing, and leave cursors that have skipped what was lost.
        """
        async with self._rebasing:
            if self.report.rebased:
                return
            await set_fact(self.stores.registry, SECRET_FACT, os.urandom(SECRET_BYTES))
            async for keys in walking.pages(self.stores.messages.list_conversations):
                await outdate_snapshots(self.stores.messages, set(map(ids.tenant_of, keys)))
            self.report.rebased = True


async def set_fact(registry: ShardRegistry, name: str, value: bytes) -> None:
    if not await registry.swap_fact(name, await registry.fact(name), value):
        raise Conflict("another process is changing this store; stop it, and run this again")
