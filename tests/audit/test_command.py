import asyncio
import json
import subprocess
import sys

import pytest

import qim_store
from qim_cli import main
from qim_store._rules import dispatching
from tests.services.shared import redis_url, scylla_url


@pytest.fixture
def audit(capsys):
    def run(*arguments):
        return main(["audit", *arguments]), *capsys.readouterr()

    return run


def fill(url, **options):
    with qim_store.open_blocking(url, **options) as im:
        im.send(1, qim_store.direct(1, 2), "a secret")
        im.settle()


async def make_mailboxes_alone(url):
    await (await qim_store.open_mailbox_store(url)).close()


def test_a_sound_store_exits_with_0(audit, tmp_path, monkeypatch):
    url, log = f"lsm://{tmp_path}/store", f"lsm://{tmp_path}/log"
    fill(url, log=log)
    status, out, _ = audit(url, "--log", log, "--json")
    counts = {"conversations": 1, "messages": 1, "mailboxes": 2, "entries": 2, "pending": 0}
    assert status == 0
    assert json.loads(out).items() >= ({"ok": True, "defects": {}} | counts).items()

    assert audit(url)[0] == 2
    monkeypatch.setenv("QIM_STORE", url)
    monkeypatch.setenv("QIM_LOG", log)
    assert audit()[1].endswith("No defects.\n")


def test_a_defect_exits_with_1(audit, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatching, "audience", lambda *_: (1).to_bytes(8, "little"))
    fill(url := f"lsm://{tmp_path}", shards=2)  # where the C core plans no send
    status, out, _ = audit(url)
    assert status == 1
    assert "missing_entry: 1\n  tenant=0 user=2 conversation_id=d_1_2 seq=1" in out
    assert "secret" not in out + audit(url, "--json")[1]


def test_it_runs_no_stage(audit, tmp_path):
    with qim_store.open_blocking(url := f"lsm://{tmp_path}", workers=False) as im:
        im.send(1, qim_store.direct(1, 2), "hello")
    for _ in range(2):
        status, out, _ = audit(url, "--json", "--grace-secs", "3600")
        assert (status, json.loads(out)["pending"]) == (0, 1)
    status, out, _ = audit(url, "--json", "--grace-secs", "0")
    assert (status, json.loads(out)["defects"]) == (1, {"stuck_stage": 1})


def test_damage_to_any_file_exits_with_1(audit, tmp_path):
    fill(url := f"lsm://{tmp_path}")
    for run in tmp_path.glob("*.run"):
        run.write_bytes(bytes(8) + run.read_bytes()[8:])
    status, out, _ = audit(url, "--json")
    assert (status, list(json.loads(out)["defects"])) == (1, ["damage"])


@pytest.mark.full
def test_a_mistyped_url_creates_nothing(audit, tmp_path):
    name = f"typo_{tmp_path.stat().st_mtime_ns}"
    log = "--log", f"lsm://{tmp_path}/log"
    for arguments in (
        [f"lsm://{tmp_path}/typo"],
        ["memory://"],
        [redis_url(name)],
        [scylla_url(name), *log],
    ):
        status, out, err = audit(*arguments)
        assert (status, out) == (2, "")
        assert qim_store.NotFound.code in err
    assert not list(tmp_path.iterdir())


def test_a_python_without_sqlite3_is_told_so(tmp_path):
    program = (
        "import sys; sys.modules['_sqlite3'] = None; from qim_cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", program, "audit", f"lsm://{tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "needs the sqlite3 module" in done.stderr


@pytest.mark.full
def test_only_a_whole_store_with_its_own_parts_is_audited(audit, tmp_path):
    fill(url := f"lsm://{tmp_path}/store", log=(log := f"lsm://{tmp_path}/log"))
    asyncio.run(make_mailboxes_alone(part := f"lsm://{tmp_path}/boxes"))
    assert "only a part" in audit(part)[2]
    assert "has no archive" in audit(url, "--log", log, "--archive", scylla_url("unused"))[2]
    with qim_store.open_blocking(url, log=log):
        assert audit(url)[0] == 2
        assert audit(url, "--log", log)[0] == 0
