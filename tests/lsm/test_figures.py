"""What the engine adds to `stats()`."""

import errno
import os

import pytest

import qim_store
from qim_store import OutcomeUnknown, Outgoing, Unavailable, direct
from tests.durability.disk import SimDisk, os_error
from tests.durability.ledger import Ledger
from tests.durability.setups import Setup
from tests.durability.simulation import simulate
from tests.lsm.support import TINY, engine_of, in_a_loop, url_of

CHAT = direct(1, 2)


@in_a_loop
async def test_flushes_and_compactions_are_counted(tmp_path):
    async with qim_store.open(url_of(tmp_path, TINY)) as im:
        assert (await im.stats()).handle.engine["compactions_total"] == 0
        for _ in range(20):
            await im.send_many([Outgoing(1, CHAT, os.urandom(100)) for _ in range(20)])
        await im.settle()
        await engine_of(im).tidy()
        engine = (await im.stats()).handle.engine
        sizes = [run.stat().st_size for run in tmp_path.glob("*.run")]
        assert (engine["runs"], engine["run_bytes"]) == (len(sizes), sum(sizes))
        assert min(engine["flushes_total"], engine["compactions_total"]) > 1
        assert engine["compacted_bytes_total"] > 40_000


@in_a_loop
async def test_damage_that_a_compaction_meets_breaks_an_invariant(tmp_path):
    async with qim_store.open(url_of(tmp_path, "cache_size=1KiB"), workers=False) as im:
        for _ in range(2):
            await im.send_many([Outgoing(1, CHAT, os.urandom(100)) for _ in range(500)])
            await engine_of(im).flush()
        for run in tmp_path.glob("*.run"):
            os.truncate(run, 10)
        maintenance = engine_of(im).maintenance
        maintenance.poke(quiet=True)
        await maintenance.idle()
        assert im._core.pipeline.stats().invariants["corrupt_entry"] > 0


def test_a_log_that_has_failed_breaks_an_invariant():
    def refuse(operation, path):
        if operation == "sync":
            raise os_error(errno.EIO, path)

    async def main():
        async with Setup().open(Ledger()) as im:
            before = (await im.stats()).handle.invariants["write_failed"]
            disk.hook = refuse
            with pytest.raises((OutcomeUnknown, Unavailable)):
                await im.send(1, CHAT, "during")
            return before, (await im.stats()).handle.invariants["write_failed"]

    disk = SimDisk()
    assert simulate(disk, main(), complaints=[])[0] == (0, 1)
