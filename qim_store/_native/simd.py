"""Which instruction set the C kernels use. All of them give the same results."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from qim_store._native._core import lib

_NAMES: Final = ("portable", "sse4.2", "avx2")  # indexed by the QIM_SIMD_ levels


def active() -> str:
    level: int = lib.qim_simd_active()
    return _NAMES[level]


def available() -> list[str]:
    """What this CPU can run, slowest first."""
    return list(_NAMES[: lib.qim_simd_best() + 1])


@contextmanager
def forced(name: str) -> Iterator[None]:
    """Use `name` inside the block, in every thread of the process."""
    if name not in available():
        raise ValueError(f"{name!r} is not available on this CPU: choose from {available()}")
    previous = lib.qim_simd_active()
    lib.qim_simd_limit(_NAMES.index(name))
    try:
        yield
    finally:
        lib.qim_simd_limit(previous)


def apply_environment() -> None:
    """Use nothing above the instruction set that QIM_SIMD names, if it is set."""
    name = os.environ.get("QIM_SIMD")
    if name in _NAMES:
        lib.qim_simd_limit(_NAMES.index(name))
    elif name:
        warnings.warn(f"ignoring QIM_SIMD={name}: choose from {list(_NAMES)}", stacklevel=2)
