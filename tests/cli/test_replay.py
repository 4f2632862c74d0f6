import json
import os
import time
from urllib.parse import quote

import pytest

import qim_store
from qim_bench.replay import run

COLLEGE_MESSAGES = os.environ.get("QIM_TEST_COLLEGEMSG")  # the path of that trace

# A reply, two identical lines, a note to self, and the smallest and largest ids.
TRACE = f"src dst time\n1 2 10\n2 1 11\n1 2 12\n1 2 12\n3 3 13\n0 {2**63 - 1} 14\n"
CLEAN = {"ok": True, "lost": 0, "duplicated": 0, "misordered": 0, "unexpected": 0}


@pytest.fixture
def store(tmp_path):
    return "lsm://" + quote(str(tmp_path / "store"))


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.txt"
    path.write_text(TRACE)
    return path


def replay(qim, path, url):
    result = qim("replay", path, "--store", url, "--json")
    assert result.status == 0, result.err
    report = json.loads(result.out)
    assert report.items() >= CLEAN.items()
    return report


def texts(url, a, b):
    with qim_store.open_blocking(url) as im:
        return [message.text for message in im.history(a, qim_store.direct(a, b)).messages]


def test_every_line_is_delivered(qim, trace, store):
    for url in ("memory://", store):
        report = replay(qim, trace, url)
        assert (report["messages"], report["users"], report["entries"]) == (6, 5, 11)
        assert isinstance(report["seconds"], float)
    assert [text.split(" ", 1)[1] for text in texts(store, 1, 2)] == [
        "line 2 at 10",
        "line 3 at 11",
        "line 4 at 12",
        "line 5 at 12",
    ]


def test_the_summary_goes_to_stdout_and_progress_to_stderr(qim, trace):
    result = qim("replay", trace, "--store", "memory://")
    assert result.status == 0
    assert "6 messages" in result.out
    assert "passed" in result.out
    assert "6/6" in result.err


def test_other_data_and_earlier_replays_are_not_counted(qim, trace, store):
    with qim_store.open_blocking(store) as im:
        im.send(1, qim_store.direct(1, 2), "from before")
        group = im.create_group(7, [1, 2, 3])
        im.send(2, group, b"\xff")
        im.recall(3, group, im.send(3, group, "oops").conversation_seq)
    assert [replay(qim, trace, store)["entries"] for _ in range(2)] == [11, 11]
    assert len(texts(store, 1, 2)) == 1 + 4 + 4


def test_old_entries_are_left_alone(qim, trace, store):
    def long_ago():
        return time.time() - 90 * 86_400

    with qim_store.open_blocking(store, mailbox_retention=None, clock=long_ago) as im:
        im.send(1, qim_store.direct(1, 2), "old")
    # Expired entries go only in the engine's housekeeping, so give it plenty to do.
    trace.write_text("1 2 5\n" * 5_000)
    replay(qim, trace, store + "?memtable_size=16KiB&tidy_interval_ms=10")
    with qim_store.open_blocking(store, mailbox_retention=None) as im:
        assert im.sync(2).events[0].message.text == "old"


def test_a_store_keeps_its_own_options(qim, trace, store):
    qim_store.open_blocking(store, mailbox_max_entries=5).close()
    for _ in range(2):
        replay(qim, trace, store)
    trace.write_text("1 2 5\n" * 6)
    result = qim("replay", trace, "--store", store)
    assert result.status == 2
    assert "user 1 has 6 messages, but a mailbox holds at most 5" in result.err
    assert len(texts(store, 1, 2)) == 8


def test_a_mailbox_may_outgrow_the_default_cap(qim, trace, store):
    trace.write_text("1 1 5\n" * 51_000)
    assert replay(qim, trace, store)["entries"] == 51_000


def test_a_mailbox_over_the_highest_cap_is_refused(qim, trace, store, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "MAILBOX_MAX_ENTRIES", 3)
    result = qim("replay", trace, "--store", store)
    assert result.status == 2
    assert "user 1 has 4 messages" in result.err
    assert not (tmp_path / "store").exists()


def test_an_empty_file_passes_with_a_warning(qim, trace):
    trace.write_text("")
    result = qim("replay", trace, "--store", "memory://", "--json")
    assert (result.status, json.loads(result.out)["messages"]) == (0, 0)
    assert "no messages" in result.err


def test_a_failed_check_is_reported_and_exits_with_1(qim, trace, monkeypatch):
    honest = run.Plan.outgoing

    def line_2_in_place_of_line_3(plan, row):
        if row.line != 3:
            return honest(plan, row)
        return qim_store.Outgoing(1, qim_store.direct(1, 2), plan.body(plan.rows[0]))

    monkeypatch.setattr(run.Plan, "outgoing", line_2_in_place_of_line_3)
    result = qim("replay", trace, "--store", "memory://", "--json")
    report = json.loads(result.out)
    assert (result.status, report["ok"], report["lost"], report["duplicated"]) == (1, False, 1, 1)
    result = qim("replay", trace, "--store", "memory://")
    assert result.status == 1
    assert "1 (line 3)" in result.out
    assert "FAILED" in result.out


def test_a_refused_send_names_its_line(qim, trace, monkeypatch):
    monkeypatch.setattr(run.Plan, "body", lambda plan, row: "x" * (2**21 if row.line == 4 else 1))
    result = qim("replay", trace, "--store", "memory://", "--json")
    assert (result.status, result.out) == (2, "")
    assert result.err.splitlines()[-1].startswith("qim: sending line 4: ")
    assert "PAYLOAD_TOO_LARGE" in result.err


def test_a_bad_line_stops_the_replay_before_the_store_is_opened(qim, trace, store, tmp_path):
    trace.write_text(TRACE + "1 [/b]\x1b[2J 15\n")
    result = qim("replay", trace, "--store", store, "--json")
    assert (result.status, result.out) == (2, "")
    cause = r"line 8: the recipient '[/b]\x1b[2J' is not an integer id"
    assert result.err == f"qim: {trace}: {cause}\n"
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("name", "cause"), [("absent\x1b\n", r"absent\x1b\n: No such file"), ("", "Is a directory")]
)
def test_a_file_error_is_one_line(qim, tmp_path, name, cause):
    result = qim("replay", tmp_path / name, "--store", "memory://")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err


def test_a_store_error_is_one_line(qim, trace, store):
    with qim_store.open_blocking(store, ids=str):
        result = qim("replay", trace, "--store", store, "--json")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert "CONFIG_ERROR" in result.err


@pytest.mark.skipif(not COLLEGE_MESSAGES, reason="QIM_TEST_COLLEGEMSG is not set")
def test_a_real_trace(qim, store):
    report = replay(qim, COLLEGE_MESSAGES, store)
    assert (report["messages"], report["users"]) == (59_835, 1_899)
