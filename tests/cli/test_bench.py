import json
import pstats
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

import qim_store
from qim_bench.bench import contenders
from qim_bench.bench.catalog import WORKLOADS
from qim_bench.bench.chat.on_messenger import OnMessenger
from qim_bench.bench.chat.traffic import Script
from qim_bench.bench.mailbox.subjects import OnStore
from qim_store.lsm._mailboxes import LsmMailboxStore

TINY = ("--scale", "0.001", "--rounds", "1")
ON_SERVERS = ("redis", "cql", "postgres")
needs_redis = pytest.mark.skipif(not shutil.which("redis-server"), reason="no redis-server")


@pytest.fixture
def lsm(tmp_path):
    return f"lsm://{tmp_path}/stores"


@pytest.fixture
def bench(qim, tmp_path):
    """Runs at a tiny scale. Gives the result, and the JSON if it succeeded."""

    def run(*arguments):
        result = qim("bench", *TINY, "--json", tmp_path / "out.json", *arguments)
        saved = json.loads((tmp_path / "out.json").read_text()) if result.status == 0 else None
        return result, saved

    return run


@pytest.fixture
def no_redis(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


# test_bench_processes.py runs the other two.
@pytest.mark.parametrize("workload", [w for w in WORKLOADS if w not in ("processes", "takeover")])
def test_each_workload_runs_on_a_store_and_its_peers(bench, lsm, no_redis, workload):
    result, saved = bench("--store", lsm, "--peers", "--workload", workload, "--in-process")
    assert result.status == 0, result.err
    peers = [peer for peer in WORKLOADS[workload].peers if not peer.startswith(ON_SERVERS)]
    assert len(saved["results"]) == len(WORKLOADS[workload].figures)
    for table in saved["results"]:
        assert [row["contender"] for row in table["rows"]] == [lsm, *peers]
        assert max(row["ratio"] for row in table["rows"] if row["is_peer"] or not peers) == 1
        assert all(row["rounds"][0]["entries_checked"] > 0 for row in table["rows"])
        assert table["title"] in result.out


@needs_redis
def test_redis_is_a_peer_in_both_layouts(bench, lsm):
    _, saved = bench("--store", lsm, "--peers", "--workload", "direct,polls", "--in-process")
    for table in saved["results"]:
        assert {"redis:copy", "redis:ref"} <= {row["contender"] for row in table["rows"]}


def test_a_missing_redis_server_is_reported(bench, lsm, no_redis):
    result, saved = bench("--store", lsm, "--peers", "--workload", "direct", "--in-process")
    for text in (result.out, result.err, saved["notes"][0]):
        assert "no redis-server" in text


def test_stores_take_turns_in_child_processes_and_compare_with_the_first(bench, lsm, tmp_path):
    plot = tmp_path / "plot.png"
    stores = "--store", "memory://", "--store", lsm
    result, saved = bench(*stores, "--workload", "direct", "--rounds", "2", "--plot", plot)
    turns = [line.split(" on ")[1] for line in result.err.splitlines() if line.startswith("Round")]
    assert turns == ["memory://", lsm, lsm, "memory://"]
    (table,) = saved["results"]
    first, second = table["rows"]
    assert (table["ratio_to"], first["ratio"]) == ("memory://", 1)
    assert second["ratio"] == pytest.approx(second["per_second"] / first["per_second"])
    assert first["bytes_per_entry"] is None
    assert second["bytes_per_entry"] > 80  # a payload is 80 random bytes
    assert second["rounds"][0]["entries_checked"] == second["rounds"][0]["count"]
    assert all(contender["durability"] in result.out for contender in saved["contenders"])
    assert saved["hardware"]["cores"]
    assert saved["versions"]["qim-store"]
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_memory_is_read_without_files_and_has_no_cold_pages(bench):
    result, saved = bench("--store", "memory://", "--workload", "cold,polls,sync", "--in-process")
    assert [table["workload"] for table in saved["results"]] == ["polls", "sync"]
    assert "cold leaves out memory://" in result.out


def test_a_store_at_the_path_is_left_as_it_was(bench, tmp_path):
    path = tmp_path / "my chat"
    with qim_store.open_blocking(f"lsm://{path}") as im:
        im.send(1, qim_store.direct(1, 2), "mine")
    before = {file: file.read_bytes() for file in path.iterdir()}
    result, _ = bench("--store", f"lsm://{path}", "--workload", "direct,polls", "--in-process")
    assert result.status == 0
    assert {file: file.read_bytes() for file in path.iterdir()} == before


def test_the_query_reaches_the_scratch_store_and_nothing_is_left(bench, lsm, tmp_path, monkeypatch):
    urls, really_open = [], qim_store.open
    monkeypatch.setattr(
        qim_store, "open", lambda url, **parts: urls.append(url) or really_open(url, **parts)
    )
    bench("--store", f"{lsm}/deep?cache_size=1MiB", "--workload", "send-lone", "--in-process")
    (url,) = urls
    assert url.startswith(f"{lsm}/deep/qim-bench-")
    assert url.endswith("?cache_size=1MiB")
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]


def test_the_cap_stops_a_writer_and_says_so(bench, lsm):
    result, saved = bench("--store", lsm, "--workload", "direct", "--cap", "1e-9", "--in-process")
    (row,) = saved["results"][0]["rows"]
    assert (row["capped"], row["size_ratio"]) == (True, None)
    assert row["rounds"][0]["entries_checked"] == row["rounds"][0]["count"] == 256
    assert "time cap" in result.out


def test_a_profile_covers_only_the_timed_span(bench, lsm, tmp_path):
    bench("--store", lsm, "--workload", "direct", "--profile", tmp_path / "profile")
    functions = {name for _, _, name in pstats.Stats(str(tmp_path / "profile")).stats}
    assert "apply_dispatches" in functions
    assert "range_scan" not in functions


FAULTS = {
    "lost": lambda items: items[1:],
    "doubled": lambda items: items + items[-1:],
    "reordered": lambda items: items[::-1],
}


@pytest.mark.parametrize("workload", ["direct", "polls", "send-direct"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_store_that_reads_back_wrongly_fails(bench, lsm, tmp_path, monkeypatch, workload, fault):
    if workload == "send-direct":
        owner, method, field = qim_store.Messenger, "sync", "events"
    else:
        owner, method, field = LsmMailboxStore, "range_scan", "entries"
    read = getattr(owner, method)

    async def faulty(*arguments, **options):
        page = await read(*arguments, **options)
        return msgspec.structs.replace(page, **{field: FAULTS[fault](getattr(page, field))})

    monkeypatch.setattr(owner, method, faulty)
    result, _ = bench("--store", lsm, "--workload", workload, "--in-process")
    assert (result.status, result.out) == (1, "")
    assert f"check failed: {workload} on {lsm}" in result.err
    assert not list(tmp_path.iterdir())


def test_a_store_whose_pages_are_short_only_during_writes_fails(bench, lsm, monkeypatch):
    read = OnStore.read_pages  # the check at the end uses `scan`

    async def short(self, queries, latencies_s):
        return await read(self, [(user, after + 100) for user, after in queries], latencies_s)

    monkeypatch.setattr(OnStore, "read_pages", short)
    result, _ = bench("--store", lsm, "--workload", "mixed", "--in-process")
    assert result.status == 1
    assert "check failed: mixed" in result.err


@pytest.mark.parametrize(
    ("workload", "method"), [("conversations", "conversations"), ("badge", "unread_total")]
)
def test_a_store_that_repeats_its_first_answer_fails(bench, monkeypatch, workload, method):
    read, answers = getattr(qim_store.Messenger, method), []

    async def stale(*arguments, **options):
        answers.append(await read(*arguments, **options))
        return answers[0]

    monkeypatch.setattr(qim_store.Messenger, method, stale)
    result, _ = bench("--store", "memory://", "--workload", workload, "--in-process")
    assert (result.status, len(answers)) == (1, 2)


def test_a_variant_says_what_it_costs_beside_the_plain_workload(bench):
    result, saved = bench("--store", "memory://", "--workload", "sync,sync-str", "--in-process")
    (plain,), (variant,) = (table["rows"] for table in saved["results"])
    assert plain["cost_ratio"] is None
    assert variant["cost_ratio"] == pytest.approx(plain["per_second"] / variant["per_second"])
    assert f"{variant['cost_ratio']:,.2f}x that of sync" in " ".join(result.out.split())


def test_a_store_that_delivers_after_the_clock_stops_fails(bench, lsm, monkeypatch):
    read, close, closed = OnMessenger.mailbox, OnMessenger.close, []

    async def late(self, user):
        return await read(self, user) if closed else []

    monkeypatch.setattr(OnMessenger, "mailbox", late)
    monkeypatch.setattr(OnMessenger, "close", lambda self: closed.append(self) or close(self))
    result, _ = bench("--store", lsm, "--workload", "send-group", "--in-process")
    assert result.status == 1
    assert "when the clock stopped" in result.err


def test_rocksdb_is_timed_through_its_flush_but_not_its_compactions(bench, lsm, no_redis, tmp_path):
    """A store's `close` abandons its merges, so it doesn't pay for them either."""
    bench("--store", lsm, "--peers", "--workload", "direct", "--profile", tmp_path / "profile")
    timed = pstats.Stats(str(tmp_path / "profile")).stats
    assert not [name for _, _, name in timed if "time.sleep" in name]
    assert "settle" in {name for file, _, name in timed if file.endswith("on_rocksdb.py")}


def test_concurrent_sends_are_timed_through_the_close(bench, lsm, tmp_path):
    bench("--store", lsm, "--peers", "--workload", "send-group", "--profile", tmp_path / "profile")
    timed = pstats.Stats(str(tmp_path / "profile")).stats
    closed = {Path(file).name for file, _, name in timed if name == "close"}
    assert {"on_messenger.py", "on_sqlite.py"} <= closed


def test_a_huge_cap_does_not_make_a_huge_timetable(bench, monkeypatch):
    sends = Script.sends

    def bounded(self, chats, count):
        assert count < 100_000
        return sends(self, chats, count)

    monkeypatch.setattr(Script, "sends", bounded)
    result, _ = bench(
        "--store", "memory://", "--workload", "big-group", "--cap", "1e9", "--in-process"
    )
    assert result.status == 0


@pytest.mark.parametrize(
    ("method", "error", "said"),
    [
        ("on_sqlite.SqlitePeer.write", sqlite3.OperationalError("disk is full"), "disk is full"),
        ("on_rocksdb.RocksPeer.write", Exception("IO error: No space"), "No space"),
        ("on_lmdb.LmdbPeer.write", MemoryError(), "lower --scale"),
    ],
)
def test_running_out_of_room_is_no_traceback(
    bench, lsm, no_redis, monkeypatch, method, error, said
):
    def fail(*_):
        raise error

    monkeypatch.setattr(f"qim_bench.bench.peers.{method}", fail)
    result, _ = bench("--store", lsm, "--peers", "--workload", "direct", "--in-process")
    assert result.status == 2
    assert said in result.err.splitlines()[-1]


def test_a_peer_that_skips_deduplication_fails(bench, lsm, no_redis, monkeypatch):
    monkeypatch.setattr("qim_bench.bench.peers.on_rocksdb.unseen", lambda batch, _: batch)
    result, _ = bench("--store", lsm, "--peers", "--workload", "direct", "--in-process")
    assert result.status == 1
    assert "check failed: direct on rocksdb:copy" in result.err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--store nosuch://ann:hunter2@host/0", "use one of lsm://, memory://"),
        ("--store nosuch://host?password=hunter2", "use one of lsm://, memory://"),
        ("--store memory://?password=hunter2", "no option"),
        ("--store lsm://", "needs a directory"),
        ("--store lsm://./new?cache_size=lots", "cache_size"),
        ("--store chat", "no scheme"),
        ("--store memory:// --workload nosuch", "choose from direct"),
        ("--store memory:// --scale 0", "--scale"),
        ("--store memory:// --workload direct --scale 1e300", "--scale"),
        ("--store memory:// --workload polls --scale .001 --json a.svg --plot ./a.svg", "two"),
        ("--store memory:// --cap nan", "--cap"),
        ("--store memory:// --rounds 0", "--rounds"),
        ("--store memory:// --plot plot.txt", ".png"),
        ("--store memory:// --json absent/out.json", "can't be written"),
    ],
)
def test_a_bad_argument_is_one_line_and_creates_nothing(
    qim, tmp_path, monkeypatch, arguments, said
):
    monkeypatch.chdir(tmp_path)
    result = qim("bench", *arguments.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert said in result.err
    assert "hunter2" not in result.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("module", ["numpy", "rocksdict", "lmdb", "matplotlib"])
def test_a_missing_package_names_the_extra(bench, tmp_path, monkeypatch, module):
    monkeypatch.setattr(contenders, "find_spec", lambda name: None if name == module else name)
    result, _ = bench("--store", "memory://", "--peers", "--plot", tmp_path / "plot.png")
    assert result.status == 2
    assert result.err == f"qim: this needs {module}: pip install 'qim-store[bench]'\n"


def test_the_command_line_loads_none_of_the_extra():
    program = "import sys, qim_cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    extra = {"numpy", "rocksdict", "lmdb", "matplotlib", "redis", "sqlite3", "asyncpg"}
    assert not extra & set(loaded)
