"""The suite as someone with a backend of their own meets it."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from qim_store.testing import Conformance

FORGETFUL_BACKEND = """
from qim_store import memory
from qim_store.contracts import SessionStore, StoreUrl

async def open_backend(url, options):
    backend = await memory.open_backend(StoreUrl.parse("memory://"), options)
    (sessions,) = [store for store in backend.stores if isinstance(store, SessionStore)]

    async def never_read(pairs):
        return [0] * len(pairs)

    sessions.read_positions = never_read
    return backend
"""


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_no_suite_hides_a_test_of_another():
    names = Counter(name for suite in Conformance.__mro__ for name in vars(suite))
    assert [name for name, uses in names.items() if name.startswith("test_") and uses > 1] == []


def test_the_library_does_not_import_the_suite():
    loaded = python("-c", "import sys, qim_store; print(*sys.modules)").stdout.split()
    assert "qim_store" in loaded
    assert not {"qim_store.testing", "pytest", "hypothesis"} & set(loaded)


@pytest.mark.parametrize("missing", ["pytest", "hypothesis"])
def test_a_missing_package_names_the_extra(tmp_path, missing):
    (tmp_path / f"{missing}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    done = python("-m", "qim_store.testing", "memory://", PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert f"needs {missing}; install it with: pip install 'qim-store[testing]'" in done.stderr
    done = python("-c", "import qim_store.testing", PYTHONPATH=str(tmp_path))
    assert f"ModuleNotFoundError: the suite needs {missing}" in done.stderr


def test_the_command_finds_the_fault_in_a_backend_from_an_entry_point(tmp_path):
    (tmp_path / "forgetful.py").write_text(FORGETFUL_BACKEND)
    package = tmp_path / "forgetful-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: forgetful\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[qim_store.backends]\nforgetful = forgetful:open_backend\n"
    )
    chosen = "note_to_self_arrives_once or edit_does_not_make_a_read_message_unread"
    arguments = "forgetful://{name}", "--shards", "2", "-k", chosen
    done = python("-m", "qim_store.testing", *arguments, PYTHONPATH=str(tmp_path))
    assert done.returncode == 1
    assert "1 failed, 1 passed" in done.stdout
    assert "assert 1 == 0" in done.stdout


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("nosuch://{name}", "unknown scheme"),
        ("kafka://", "pass it as --log,"),
        ("lsm://DIR", "{path} or {name}"),
    ],
)
def test_the_command_refuses_a_url_that_it_cannot_test(tmp_path, url, cause):
    done = python("-m", "qim_store.testing", url.replace("DIR", str(tmp_path)))
    assert done.returncode == 2
    assert cause in done.stderr
    assert list(tmp_path.iterdir()) == []
