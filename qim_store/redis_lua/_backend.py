import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial

from qim_store._model.errors import StoreClosed
from qim_store._model.results import weakest
from qim_store.contracts import Backend, BackendOptions, StoreUrl
from qim_store.contracts._forking import leave_to_parent
from qim_store.redis_lua import _enrolment, _settings
from qim_store.redis_lua._enrolment import Member
from qim_store.redis_lua._fleet import Fleet
from qim_store.redis_lua._log import RedisLog
from qim_store.redis_lua._mailboxes import RedisMailboxStore
from qim_store.redis_lua._messages import RedisMessageStore
from qim_store.redis_lua._registry import RedisRegistry
from qim_store.redis_lua._sessions import RedisSessionStore
from qim_store.redis_lua._settings import Settings


async def open_backend(url: StoreUrl, options: BackendOptions) -> Backend:
    settings = _settings.parse(url, os.environ)
    async with AsyncExitStack() as cleanup:
        servers = await _enrolment.connect_all(settings, cleanup)
        members = await _enrolment.find_or_create(servers, options)
    backend = RedisBackend(settings, members, options)
    try:
        await backend.fleet().connect()
    except BaseException:
        await backend.close()
        raise
    return backend


class RedisBackend(Backend):
    """Each write is as durable as it will be when it returns, so a barrier has nothing to do."""

    exclusive = False

    def __init__(
        self, settings: Settings, members: Sequence[Member], options: BackendOptions
    ) -> None:
        layout = members[0].layout
        assert layout is not None
        self.identity = layout.identity
        self.shards = options.shard_count(stored=layout.shards, default=layout.shards)
        self.durability = weakest(member.server.durability for member in members)
        addresses = [m.server.address for m in sorted(members, key=lambda member: member.id)]
        self._new_fleet = partial(Fleet, settings, layout, addresses, self.durability)
        self._fleet = self._new_fleet()
        self._pid = os.getpid()
        self._closed = False
        self._messages = RedisMessageStore(self, self.fleet)
        self._now_ms = options.now_ms
        self.stores = self._stores = (
            RedisMailboxStore(self, self.fleet, options),
            self._messages,
            RedisSessionStore(self, self.fleet),
            RedisRegistry(self, self.fleet),
            RedisLog(self, self.fleet),
        )

    def fleet(self) -> Fleet:
        self.check_open()
        return self._fleet

    def check_open(self) -> None:
        if self._closed:
            raise StoreClosed("this store was closed; open it again")
        if self._pid != os.getpid():
            leave_to_parent(self._fleet)
            self._pid, self._fleet = os.getpid(), self._new_fleet()
            for store in self._stores:
                store.start_afresh()

    async def barrier(self) -> None:
        self.check_open()

    async def tidy(self) -> None:
        await self._messages.drop_expired(self._now_ms())

    async def close(self) -> None:
        if not self._closed:
            fleet, self._closed = self.fleet(), True
            await fleet.close()
