import os
import subprocess
import sys

import pytest

from qim_store._native import simd


def test_portable_is_always_available() -> None:
    assert simd.available()[0] == "portable"
    assert simd.active() in simd.available()


@pytest.mark.parametrize("name", simd.available())
def test_forcing_nests_and_is_undone_after_an_error(name: str) -> None:
    with simd.forced(name):
        with pytest.raises(KeyError), simd.forced("portable"):
            raise KeyError
        assert simd.active() == name


def test_an_unknown_name_cannot_be_forced() -> None:
    with pytest.raises(ValueError, match="mmx"), simd.forced("mmx"):
        pass


def test_the_environment_applies_to_any_import_of_the_core() -> None:
    program = "from qim_store._native import lib; print(lib.qim_simd_active())"
    environment = os.environ | {"QIM_SIMD": "portable"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"0\n"


def test_a_misspelt_environment_value_warns(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("QIM_SIMD", "protable")
    with pytest.warns(UserWarning, match="protable"):
        simd.apply_environment()
