"""Opens an `lsm://` store as its owner if the lock is free, and as a guest if it is not."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from weakref import WeakSet

from msgspec.structs import replace

from qim_store._messenger.backends import Admit, check_schemes, open_stores
from qim_store._messenger.core import Core
from qim_store._messenger.messenger import Messenger
from qim_store._messenger.named_ids.messenger import messenger_on
from qim_store._messenger.options import Settings, for_reopening
from qim_store._messenger.sharing import terms
from qim_store._messenger.sharing.guest import Guest
from qim_store._messenger.sharing.messenger import GuestMessenger
from qim_store._messenger.sharing.owner import Owner
from qim_store._messenger.sharing.stores import stores_of
from qim_store._runtime.forks import after_fork, leave_to_parent, notice_fork
from qim_store._runtime.threads import in_thread
from qim_store._storage import seal
from qim_store._storage.stores import Stores
from qim_store._storage.timekeeping import resume_time
from qim_store.contracts import Backend


async def open_messenger(settings: Settings, page_max_body_bytes: int) -> Messenger:
    """The first handle is a plain Messenger, so a process that is alone pays nothing."""
    settings = await _resolved(settings)
    asked = replace(terms.first_terms(settings), page_max_body_bytes=page_max_body_bytes)
    guest = Guest(settings, asked, _open_with_core)
    await guest.open()
    if (owner := guest.owner) is None or owner.core is None:
        return GuestMessenger(guest)
    guest.hand_over()
    messenger = messenger_on(owner.core)
    owner.core.views.add(messenger)
    _first_owners.add(owner)
    return messenger


async def open_for_tool(settings: Settings, cleanup: AsyncExitStack, admit: Admit) -> Stores:
    """Like `open_stores`, but an application may have the store open, or open it meanwhile."""
    if settings.archive_url is not None:  # the tools need its tiers apart, and guests see one
        return await open_stores(settings, cleanup, admit)
    settings = await _resolved(settings)
    asked = terms.first_terms(settings)
    asked = replace(asked, is_tool=True, stages=frozenset(), retention={})
    guest = Guest(settings, asked, partial(_open_without_core, admit))
    greeting = await guest.open()
    cleanup.push_async_callback(guest.close)
    stores = stores_of(guest, greeting)
    if guest.owner is None:
        await admit(stores.mailboxes.backend)
        await resume_time(settings.time, stores.registry)
    return stores


async def core_for_reading(messenger: Messenger) -> Core:
    """The handle's own Core. For a guest, a new one on the owner's stores, which closes with it."""
    if not isinstance(messenger, GuestMessenger):
        return messenger._core
    guest = messenger._guest
    assert guest.greeting is not None
    settings = replace(for_reopening(guest.settings), workers=False)
    stores = stores_of(guest, guest.greeting)
    await resume_time(settings.time, stores.registry)
    core = await Core.start(stores, settings, AsyncExitStack())
    guest.before_closing.push_async_callback(core.close)
    return core


async def _resolved(settings: Settings) -> Settings:
    check_schemes(settings)
    notice_fork()
    settings.backend.is_shared = True
    return await in_thread(partial(terms.resolved, settings))


async def _open_with_core(settings: Settings, guest: Guest, cleanup: AsyncExitStack) -> Owner:
    stores = await open_stores(settings, cleanup, _same_store(guest, seal.check_writable))
    core = await Core.start(stores, settings, cleanup)
    cleanup.push_async_callback(core.close)
    core.reader.page_max_default = guest.terms.page_max_body_bytes
    owner = core.owner = Owner(settings, stores, core, guest.give_way)
    core.before_closing_stores(owner.close)
    return await owner.listen()


async def _open_without_core(
    admit: Admit, settings: Settings, guest: Guest, cleanup: AsyncExitStack
) -> Owner:
    stores = await open_stores(settings, cleanup, _same_store(guest, admit))
    owner = Owner(settings, stores, None, guest.give_way)
    cleanup.push_async_callback(owner.close)
    return await owner.listen()


def _same_store(guest: Guest, admit: Admit) -> Callable[[Backend], Awaitable[None]]:
    unchecked = [] if guest.greeting is None else [guest.greeting]

    async def check(backend: Backend) -> None:
        if unchecked:  # the main store comes first, and its parts are pinned to it
            terms.check_same_store(unchecked.pop(), backend.identity)
        await admit(backend)

    return check


def _make_guests_of_owners() -> None:
    """In a forked child, the parent is still the owner. So its plain handles become guests."""
    for owner in list(_first_owners):
        assert owner.core is not None
        leave_to_parent(owner)
        if owner.core.is_closed:
            continue
        asked = terms.later_terms(terms.first_terms(owner.settings))
        guest = Guest(owner.settings, asked, _open_with_core, owner.greeting)
        for view in list(owner.core.views):
            view.__class__ = GuestMessenger
            vars(view)["_guest"] = guest
    _first_owners.clear()


_first_owners: WeakSet[Owner] = WeakSet()
after_fork(_make_guests_of_owners)
