import asyncio
import shutil

import pytest

from tests.cli.conftest import qim as qim
from tests.migration.support import Clients, lsm


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    async def make():
        await clients.found(lsm(path, 4))
        async with lsm(path).open() as store:
            await clients.trim(store)
            await clients.carry_on(store)
            return await clients.view(store)

    path, clients = tmp_path_factory.mktemp("original") / "store", Clients()
    return path, clients, asyncio.run(make())


@pytest.fixture
def source(original, tmp_path):
    return lsm(shutil.copytree(original[0], tmp_path / "source"))


@pytest.fixture
def clients(original):
    own = Clients()
    vars(own).update({name: list(held) for name, held in vars(original[1]).items()})
    return own


@pytest.fixture
def seen(original):
    return original[2]
