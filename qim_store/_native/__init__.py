"""The C core. Every call releases the GIL, and none does I/O."""

from qim_store._native import simd
from qim_store._native._core import ffi, lib

__all__ = ["ffi", "lib"]

simd.apply_environment()
