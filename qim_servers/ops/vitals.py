"""Whether a process is healthy and ready, and the figures behind that."""

import asyncio
from datetime import datetime
from time import monotonic

from qim_servers.gateway.gateway import Gateway
from qim_servers.tasks import expected
from qim_store import QimError, Stats, Unavailable
from qim_store._messenger.host import Host
from qim_store._model.stats import CORRUPT_ENTRY

_STORE_PATIENCE_S = 3.0
_FRESH_FOR_S = 0.5


class Vitals:
    """It answers from before the store opens. The node fills its parts in as they start."""

    def __init__(self) -> None:
        self.host: Host | None = None
        self.gateway: Gateway | None = None
        self.certificate_expires_at: datetime | None = None
        self.phase = "starting"
        self._looking: asyncio.Task[Stats | QimError] | None = None
        self._fresh_until = 0.0

    def invariants(self) -> dict[str, int]:
        """With no I/O, since an outage of the store breaks none."""
        if self.host is None:
            return {}
        found = self.host.stats().invariants
        if self.gateway is not None:  # a reader's damage is an answer, which no stage sees
            found[CORRUPT_ENTRY] += self.gateway.errors["CORRUPT_ENTRY"]
        return found

    async def unreadiness(self) -> str | None:
        """Why it should be given no traffic."""
        if self.phase != "running":
            return self.phase
        if isinstance(stats := await self.stats(), QimError):
            return f"the store does not answer ({stats.code})"
        if self.gateway is not None and not self.gateway.has_writer():
            return "no writer can be reached"
        return None

    async def stats(self) -> Stats | QimError:
        """However many ask, the store gets one look at a time, and then a rest."""
        if self._looking is None or (self._looking.done() and monotonic() >= self._fresh_until):
            self._looking = asyncio.create_task(self._look())
        return await asyncio.shield(self._looking)

    async def _look(self) -> Stats | QimError:
        if self.host is None:
            return Unavailable("the store is not open yet")
        try:
            async with asyncio.timeout(_STORE_PATIENCE_S):
                return await self.host.messenger.stats()
        except TimeoutError:
            return Unavailable(f"the store gave no figures within {_STORE_PATIENCE_S:.0f} s")
        except Exception as error:
            return expected(error)
        finally:
            self._fresh_until = monotonic() + _FRESH_FOR_S
