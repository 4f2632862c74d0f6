"""Builds the C core. Everything else is declared in pyproject.toml."""

import sysconfig

from setuptools import setup

# Free-threaded builds have no stable ABI.
abi3 = {} if sysconfig.get_config_var("Py_GIL_DISABLED") else {"py_limited_api": "cp311"}

setup(cffi_modules=["native/ffi_build.py:ffi"], options={"bdist_wheel": abi3})
