"""The Messenger's suites, through a handle that does not own its `lsm://` store."""

import asyncio
from contextlib import closing

import pytest

import qim_store
from qim_store._messenger.sharing.messenger import GuestMessenger
from qim_store.testing._harness import Harness
from qim_store.testing._messenger import MessengerSuites
from tests.long import LONG


class GuestHarness(Harness):
    """Each open makes an owner that the test never calls, and a guest that closes it too."""

    async def open(self, **given):
        owner = await super().open(**given)
        guest = self._own(await qim_store.open(self.url, **self.options(**given)))
        assert isinstance(guest, GuestMessenger)
        guest._guest.owners_core = owner._core
        guest._guest._ownership.push_async_callback(owner.close)
        return guest


@pytest.mark.full
class TestThroughAGuest(MessengerSuites):
    url = "lsm://{path}"
    model_seed = 7
    model_runs = 15 if LONG else 5

    @pytest.fixture(autouse=True)
    def harness(self, tmp_path, monkeypatch):
        # The tests inject their faults into the stores, which the owner has.
        owners_core = property(lambda im: im._guest.owners_core)
        monkeypatch.setattr(GuestMessenger, "_core", owners_core, raising=False)
        with asyncio.Runner() as runner, closing(GuestHarness(self, tmp_path, runner)) as harness:
            self._harness = harness
            yield harness
            del self._harness
