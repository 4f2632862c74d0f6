"""Provides `durability=replicated`: a write returns once every online replica has it.

One replica would not be enough, since a failover may promote any of them. WAIT is sent on the
connection that makes the writes, as it covers no other.

A replica that Sentinel promotes leaves its old primary, which may live on and keep the others. So
whenever the replicas have changed, nothing is confirmed until each one follows this primary, or
the Sentinels say that it is down. One that is in a full sync follows it, but can confirm nothing.
"""

import asyncio
from typing import TYPE_CHECKING

from qim_store import OutcomeUnknown, QimError, Unavailable
from qim_store.redis_lua._sentinel import ask_majority
from qim_store.redis_lua._settings import Primary, Settings, attached_replicas, online_replicas

if TYPE_CHECKING:
    from qim_store.redis_lua._server import Server

_WAIT_MAX_S = 3.0  # the connection carries nothing else meanwhile
# The last two also show a replica that has come and gone between two writes.
_SIGNS_OF_CHANGE = "connected_slaves", "sync_full", "sync_partial_ok"


class Replicas:
    def __init__(self, server: "Server", settings: Settings) -> None:
        self._server, self._settings = server, settings
        self._wait_ms = int(1000 * min(_WAIT_MAX_S, settings.timeout_s / 2))
        self._turn = asyncio.Lock()
        self._waits_begun = self._last_finished = 0
        self._problem: str | None = None  # what the last finished wait met
        self._has_too_few = False
        self._last_enough: object = None  # the replicas' state when they last were enough

    async def check_present(self) -> None:
        """Before a write: refuse it if it is already known that nothing could confirm it."""
        if self._has_too_few:
            try:
                await self._count()
            except Unavailable as error:
                raise Unavailable(
                    f"Redis at {self._server.address} takes no write: {error}; try again"
                ) from None

    async def confirm(self) -> None:
        """After a write. Writers that are waiting at the same time share one WAIT."""
        begun_before = self._waits_begun
        async with self._turn:
            if self._last_finished <= begun_before:
                self._waits_begun += 1
                self._problem = await self._wait()
                self._last_finished = self._waits_begun
            if self._problem is not None:
                raise OutcomeUnknown(
                    f"Redis at {self._server.address} took a write that a failover could lose: "
                    f"{self._problem}"
                )

    async def _wait(self) -> str | None:
        try:
            online = await self._count()
            confirmed = await self._server.command("WAIT", online, self._wait_ms)
        except QimError as error:
            return str(error)
        return None if confirmed >= online else f"{confirmed} of its {online} replicas confirmed it"

    async def _count(self) -> int:
        """Those that are online. Raises Unavailable if they are too few."""
        info = await self._server.info("replication", "stats")
        state = [online := online_replicas(info), *map(info.get, _SIGNS_OF_CHANGE)]
        try:
            if not online:
                raise Unavailable("it has no replica online")
            if state != self._last_enough and isinstance(self._server.address, Primary):
                await self._check_with_sentinels(self._server.address, attached_replicas(info))
        except Unavailable:
            self._has_too_few = True
            raise
        self._has_too_few, self._last_enough = False, state
        return online

    async def _check_with_sentinels(self, primary: Primary, attached: int) -> None:
        try:
            report = await ask_majority(self._settings, primary)
        except QimError as error:
            raise Unavailable(str(error)) from error
        if report.address != self._server.link.peer:
            await self._server.close()
            raise Unavailable("the Sentinels have chosen another primary")
        if attached < report.replicas:
            raise Unavailable(
                f"only {attached} of the {report.replicas} replicas that are up follow it"
            )
