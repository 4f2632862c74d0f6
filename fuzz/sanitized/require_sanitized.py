"""A pytest plugin that refuses to test any core but a sanitized one, in workers too."""

import os
from pathlib import Path

import pytest


def _loaded():
    from qim_store._native import _core

    return Path(_core.__file__)


def pytest_configure():
    binary = _loaded().read_bytes()
    instrumented = b"__asan_report_load" in binary and b"__ubsan_handle_" in binary
    if not instrumented or _loaded() != Path(os.environ["QIM_SANITIZED_CORE"]):
        raise pytest.UsageError(f"{_loaded()} was loaded, and is not the sanitized core")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"tested under ASan and UBSan: {_loaded()}")
