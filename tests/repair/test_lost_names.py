"""An older copy of the messages lacks the str ids that the logs, lists and mailboxes refer to."""

import shutil
from datetime import timedelta

import pytest

from qim_store import direct, group
from tests.repair.support import Site

NEW_CHAT = direct("ann", "cat")


async def begin(im):
    await im.send("ann", direct("ann", "bob"), "hello")
    await im.settle()


async def create_a_group(im):
    await im.create_group("ops", ["ann", "bob"])
    ack = await im.send("ann", group("ops"), "lost")
    await im.mark_read("bob", group("ops"), ack.conversation_seq)


async def write_to_a_new_user(im):
    ack = await im.send("ann", NEW_CHAT, "lost")
    await im.mark_read("cat", NEW_CHAT, ack.conversation_seq)


async def pin_a_new_chat(im):
    await im.update_inbox("ann", NEW_CHAT, pinned=True)


async def read_everything(im):
    kept = direct("ann", "bob")
    assert [own.conversation_id for own in (await im.changes()).events] == [kept]
    assert {own.conversation_id for own in (await im.sync("ann")).events} <= {kept}
    assert [own.conversation_id for own in (await im.conversations("ann")).items] == [kept]
    assert "hello" in repr(await im.export_user("ann"))


@pytest.mark.parametrize("workers", [True, False])
@pytest.mark.parametrize("work", [create_a_group, write_to_a_new_user, pin_a_new_chat])
def test_a_repaired_store_can_be_read_audited_and_exported(tmp_path, work, workers):
    site = Site(f"lsm://{tmp_path}/main", messages=f"lsm://{tmp_path}/messages")
    site.using(begin, ids=str, shards=2, changes_retention=timedelta(days=1))
    shutil.copytree(tmp_path / "messages", tmp_path / "copy")
    site.using(work, workers=workers)
    if workers:
        site.using(lambda im: im.settle())
    shutil.rmtree(tmp_path / "messages")
    (tmp_path / "copy").rename(tmp_path / "messages")

    assert site.repair()["rebased"]
    site.using(read_everything)
    for command in ["audit"], ["export", str(tmp_path / "all.jsonl")]:
        status, output = site.qim(*command)
        assert status == 0, output
    assert not site.repair()["rebased"]
