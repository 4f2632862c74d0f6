import os

from qim_store._model.results import Durability
from qim_store.contracts import OUTBOX, Backend, BackendOptions, StoreUrl
from qim_store.kafka import _settings, _topics
from qim_store.kafka._admin import Admin
from qim_store.kafka._driver import Driver, closed
from qim_store.kafka._identity import Identity
from qim_store.kafka._log import KafkaLog
from qim_store.kafka._session import Session


async def open_backend(url: StoreUrl, options: BackendOptions) -> Backend:
    driver = Driver(_settings.parse(url, os.environ))
    admin = Admin(driver)
    try:
        identity, durability = await _topics.find_or_create(admin, driver.settings, options)
    except BaseException:
        admin.stop()
        await admin.join()
        raise
    backend = KafkaBackend(driver, admin, identity, durability)
    try:
        session = await backend.session()
        # Before anything is appended, which would hide that a stream is behind its checkpoint.
        await session.look({OUTBOX, *session.state.ledger.checkpoints})
    except BaseException:
        await backend.close()
        raise
    return backend


class KafkaBackend(Backend):
    """Each write is as durable as it will be when it returns, so a barrier has nothing to do."""

    exclusive = False

    def __init__(
        self, driver: Driver, admin: Admin, identity: Identity, durability: Durability
    ) -> None:
        self.identity = identity.pack()
        self.shards = identity.shards
        self.durability = durability
        self._driver = driver
        self._identity = identity
        self._session = Session(driver, admin, identity)
        self._pid = os.getpid()
        self._closed = False
        log = KafkaLog(self, self.session)
        log.replay_window_ms = driver.settings.replay_window_ms
        self.stores = (log,)

    async def session(self) -> Session:
        self.check_open()
        await self._session.ready()
        return self._session

    def check_open(self) -> None:
        if self._closed:
            raise closed()
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._session = Session(self._driver, Admin(self._driver), self._identity)

    def difference_from(self, identity: bytes) -> str:
        return self._identity.difference_from(identity, self._driver.settings.names)

    async def barrier(self) -> None:
        self.check_open()
        self._session.streams.health.check()

    async def tidy(self) -> None:
        await (await self.session()).state.compact()

    async def close(self) -> None:
        if not self._closed:
            self.check_open()
            self._closed = True
            await self._session.close()
