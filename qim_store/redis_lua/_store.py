"""What the five stores share."""

from collections.abc import Callable

from qim_store.contracts import Backend, Store
from qim_store.redis_lua._fleet import Fleet


class RedisStore(Store):
    """`fleet` gives this process's connections, or raises StoreClosed."""

    def __init__(self, backend: Backend, fleet: Callable[[], Fleet]) -> None:
        super().__init__(backend)
        self._fleet = fleet
        self.start_afresh()

    def start_afresh(self) -> None:
        """Make all that belongs to one process. A forked child calls it again."""
