"""The benchmark of concurrent sends runs, and tells the two versions apart."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import qim_store
from tests.long import only_when_long
from tests.services.shared import kafka_url, scylla_url

pytestmark = [only_when_long, pytest.mark.timeout(600)]


def run(other, *options):
    command = [
        sys.executable,
        "-m",
        "qim_bench.sends",
        "--store",
        scylla_url("sends"),
        "--log",
        kafka_url("sends"),
    ]
    command += ["--against", other, "--cold", "--rounds", "1", "--scale", "0.01", *options]
    return subprocess.run(command, capture_output=True, text=True)


def test_it_gives_a_ratio_for_each_workload():
    done = run(Path(qim_store.__file__).parents[1], "--json")
    assert done.returncode == 0, done.stderr
    medians = json.loads(done.stdout)["medians"]
    assert medians.keys() == {"direct", "group"}
    assert all(
        own["ratio"] == own["this"]["rate"] / own["other"]["rate"] for own in medians.values()
    )


def test_it_runs_the_other_versions_code(tmp_path):
    (tmp_path / "qim_store").mkdir()
    (tmp_path / "qim_store/__init__.py").write_text("raise SystemExit('the other version')")
    done = run(tmp_path)
    assert done.returncode == 2
    assert "the other version" in done.stderr.splitlines()  # the drivers may print warnings too
