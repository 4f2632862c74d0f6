import subprocess
import sys
from importlib.metadata import version

import pytest


def test_the_package_runs_as_a_module():
    command = [sys.executable, "-m", "qim_servers", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == f"qim {version('qim-store')}\n"


@pytest.mark.parametrize("arguments", [[], ["--help"], ["-h"]])
def test_help_lists_the_commands(qim, arguments):
    result = qim(*arguments)
    assert result.status == 0
    assert "demo" in result.out
    assert "replay" in result.out


def test_a_usage_error_is_one_line(qim):
    result = qim("replay", "trace.txt")
    assert (result.status, result.out) == (2, "")
    assert result.err.count("\n") == 1
    assert "--store" in result.err


@pytest.mark.parametrize(
    "url",
    [
        "nosuch://ann:hunter2@host/0",
        "nosuch://:x@y hunter2@host",
        "nosuch://host?db=1&password=hunter2",
    ],
)
@pytest.mark.parametrize(
    "command",
    ["URL", "replay URL --store memory://", "replay FILE --store URL", "demo URL"],
)
def test_a_password_is_not_printed_wherever_the_url_is_put(qim, tmp_path, command, url):
    trace = tmp_path / "trace"
    trace.write_text("1 2 3\n")
    result = qim(*({"URL": url, "FILE": trace}.get(word, word) for word in command.split()))
    assert result.status == 2
    assert "nosuch" in result.err
    assert "hunter2" not in result.out + result.err
