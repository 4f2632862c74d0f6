"""The storage contracts for a tool or a server, whichever handle owns the store.

To them it is like a database server: others write to it too, and it may restart between two calls.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Raw

from qim_store._messenger.sharing import link, store_calls
from qim_store._messenger.sharing.calls import Effect
from qim_store._messenger.sharing.guest import Guest
from qim_store._messenger.sharing.pending import Request
from qim_store._messenger.sharing.protocol import Call, Greeting
from qim_store._storage.stores import Stores
from qim_store.contracts import Backend, Store, check_unbroken


def stores_of(guest: Guest, greeting: Greeting) -> Stores:
    """They are closed with the guest."""
    backend = _ForwardingBackend(guest, greeting)
    parts: dict[str, Any] = {
        part: _forwarding(part, contract)(backend)
        for part, contract in store_calls.CONTRACTS.items()
    }
    backend.stores = tuple(parts.values())
    return Stores(**parts, has_inline_elsewhere=not greeting.parts)


class _ForwardingBackend(Backend):
    exclusive = False

    def __init__(self, guest: Guest, greeting: Greeting) -> None:
        self._guest = guest
        self.identity, self.shards = greeting.identity, greeting.shards
        self.durability, self.is_split = greeting.durability, bool(greeting.parts)

    def check_open(self) -> None:
        self._guest.check_usable()

    async def barrier(self) -> None:
        for part in ("messages", "log", "mailboxes") if self.is_split else ("mailboxes",):
            await self.call(f"{part}.barrier", (), {})

    async def close(self) -> None:
        await self._guest.close()

    async def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        guest, method, writes = self._guest, store_calls.method(name), name in store_calls.WRITES
        guest.check_usable()
        check_unbroken(guest, guest.run_token)
        if (owner := guest.owner) is not None:
            with guest.calling_own_stores():
                return await method.on(owner.stores)(*args, **kwargs)
        call = Call(0, name, Raw(method.encode_arguments(args, kwargs)))
        result = await guest.call(Request(call, Effect.ONCE if writes else Effect.NONE))
        if not writes:  # it may have been repeated on another owner
            check_unbroken(guest, guest.run_token)
        return link.decoded(method.decode_result, result, guest.holder)


class _ForwardingStore(Store):
    backend: _ForwardingBackend

    async def hand_over(self, dependent: Store) -> None:
        if self.backend.is_split:
            await self.barrier()


def _forwarding(part: str, contract: type[Store]) -> type[Store]:
    def forwarder(name: str) -> Callable[..., Awaitable[Any]]:
        return lambda self, *args, **kwargs: self.backend.call(name, args, kwargs)

    names = (name for name in store_calls.NAMES if name.startswith(f"{part}."))
    methods = {name.partition(".")[2]: forwarder(name) for name in names}
    return type(contract.__name__, (_ForwardingStore, contract), methods)
