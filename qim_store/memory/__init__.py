"""`memory://`: the reference model. Plain Python, as simple as the contracts allow."""

from qim_store.memory._backend import open_backend

__all__ = ["open_backend"]
