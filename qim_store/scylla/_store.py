"""What the stores of a Scylla backend share."""

from qim_store.contracts import Backend, BackendOptions, Store
from qim_store.scylla._cql import Cql


class ScyllaStore(Store):
    def __init__(self, backend: Backend, options: BackendOptions) -> None:
        super().__init__(backend)
        self._options = options

    def attach(self, cql: Cql) -> None:
        """Make all that belongs to one process. A forked child calls it again."""
        self._cql = cql
