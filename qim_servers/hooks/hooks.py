"""The webhooks of one process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from qim_servers.cluster.presence import Directory
from qim_servers.hooks import config
from qim_servers.settings import Settings
from qim_store._messenger.host import Host


class Hooks:
    def __init__(self, settings: Settings) -> None:
        config.check(settings.hooks)
        self.moderator: None = None
        self.after_send: None = None

    @asynccontextmanager
    async def running(self, host: Host, directory: Directory) -> AsyncIterator[None]:
        yield
