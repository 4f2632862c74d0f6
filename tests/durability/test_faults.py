"""Every operation fails in turn. tests/durability/faults.py has what must then hold."""

import asyncio
import errno

import pytest

from qim_store import OutcomeUnknown, Overloaded, QimError, Unavailable, direct
from tests.durability.damage import Specimen, Verdict, files_in, image_with, killed_store
from tests.durability.disk import SimDisk, os_error
from tests.durability.faults import KINDS, Scenario
from tests.durability.ledger import Ledger
from tests.durability.setups import Setup
from tests.durability.simulation import simulate
from tests.long import LONG, only_when_long

CHAT = direct(1, 2)

each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
once_and_for_good = pytest.mark.parametrize("persistent", [False, True], ids=["once", "for good"])


@each_kind
@once_and_for_good
def test_a_new_store(kind, persistent):
    faults = Scenario.new_store("new", Setup(), rounds=1).fail_each(kind, persistent=persistent)
    assert {"_open", "_close"} <= {fault.asker for fault in faults}


@each_kind
@pytest.mark.parametrize(
    "persistent", [False, pytest.param(True, marks=only_when_long)], ids=["once", "for good"]
)
def test_recovery_then_flushes_and_merges(kind, persistent):
    setup = Setup(memtable_size=4_096, cache_size=1_024)
    # The name is the seed. With this one, closing finds something to flush.
    scenario = Scenario.after_a_kill("busy 1", setup, rounds=1)
    faults = scenario.fail_each(kind, persistent=persistent, stride=1 if LONG else 3)
    assert {"_open", "flush", "_compact", "_close"} <= {fault.asker for fault in faults}


def test_one_of_three_directories():
    setup = Setup(log="/log", messages="/messages")
    scenario = Scenario.new_store("apart", setup, rounds=1)
    faults = scenario.fail_each(KINDS["ENOSPC"], persistent=False)
    failed_logs = {fault.struck[0][1].split("/")[1] for fault in faults if fault.log_failed}
    assert failed_logs == {"srv", "log", "messages"}


@pytest.mark.parametrize("failing", ["write", "sync"])
def test_a_failed_log_fails_those_queued_behind_it_and_is_never_touched_again(failing):
    disk, touched, queued = SimDisk(), [], []

    async def main():
        def hook(operation, path):
            if queued:
                touched.append((operation, path.rpartition("/")[2]))
            elif operation == failing:
                queued.append(asyncio.create_task(im.send(2, CHAT, "behind")))
                raise os_error(errno.EIO, path)

        async with Setup().open(Ledger()) as im:
            await im.send(1, CHAT, "before")
            await im.settle()
            await asyncio.sleep(0.1)
            disk.hook = hook
            with pytest.raises(OutcomeUnknown):
                await im.send(1, CHAT, "during")
            with pytest.raises((OutcomeUnknown, Unavailable)):
                await queued[0]
            await asyncio.sleep(5)
            with pytest.raises(Unavailable, match="open it again"):
                await im.send(1, CHAT, "after")
            return [event.message.text for event in (await im.sync(2)).events]

    assert simulate(disk, main(), complaints=[])[0] == ["before"]
    noted = [("write", "SYNCED")] if failing == "sync" else []  # that the frame is in doubt
    assert [step for step in touched if step[0] != "close"] == noted


def test_failing_flushes_stop_writers_leave_no_files_and_resume():
    disk = SimDisk()

    def no_room_for_runs(operation, path):
        if operation == "write" and path.endswith(".run"):
            raise os_error(errno.ENOSPC, path)

    async def main():
        async with Setup(memtable_size=16_384).open(Ledger()) as im:
            await asyncio.sleep(0.5)
            disk.hook, healthy = no_room_for_runs, disk.hook
            acknowledged, errors = [], []
            while len(errors) < 5 and len(acknowledged) < 1_000:
                try:
                    acknowledged.append((await im.send(1, CHAT, "x" * 500)).message_id)
                except QimError as error:
                    errors.append(error)
            assert isinstance(errors[-1], Overloaded)
            assert "No space" in str(errors[-1])
            counts = []
            for _ in range(60):
                await asyncio.sleep(1)
                counts.append(len(files_in(disk.image())))
            assert max(counts) <= counts[0] + 1
            disk.hook = healthy
            await asyncio.sleep(3)
            acknowledged.append((await im.send(1, CHAT, "again")).message_id)
            await im.settle()
            delivered = [event.message.message_id for event in (await im.sync(2)).events]
            assert [name for name in delivered if name in acknowledged] == acknowledged

    complaints = []
    simulate(disk, main(), complaints=complaints)
    assert any("No space" in complaint for complaint in complaints)


@pytest.mark.parametrize("failing", ["write", "sync", "sync_dir"])
def test_failed_opens_do_not_pile_up_files(failing):
    def broken(operation, path):
        if operation == failing:
            raise os_error(errno.EIO, path)

    async def main():
        with pytest.raises(Unavailable, match="Input/output"):
            await Setup().open(store.ledger)

    store = killed_store()
    image, counts = image_with(store.files), []
    for _ in range(4):
        disk = SimDisk(image)
        disk.hook = broken
        _, image = simulate(disk, main())
        counts.append(len(files_in(image)))
    assert len(set(counts)) == 1
    assert Specimen(files_in(image), store.ledger).read_back({}) is Verdict.UNAFFECTED


def test_a_store_opens_on_a_disk_that_its_own_unfinished_merge_has_filled():
    def full_of_the_orphan(operation, path):
        if operation == "write" and "000099.run" in files_in(disk.image()):
            raise os_error(errno.ENOSPC, path)

    async def main():
        async with Setup().open(store.ledger) as im:
            return await im.send(1, CHAT, "there is room again")

    store = killed_store()
    disk = SimDisk(image_with(store.files | {"000099.run": bytes(9_999)}))
    disk.hook = full_of_the_orphan
    assert not simulate(disk, main())[0].duplicate
