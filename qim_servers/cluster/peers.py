"""A gateway's links to the other processes, which it finds in the store's registry."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import suppress

import msgspec

from qim_servers.cluster import rpc
from qim_servers.cluster.presence import Gateway, Login, Online
from qim_servers.net.caller import Caller
from qim_servers.net.dialing import Endpoint, dial
from qim_servers.tasks import Tasks
from qim_servers.wire import internal_pb2 as internal
from qim_servers.wire import payloads
from qim_servers.writer.calls import Call, Reply
from qim_store import QimError, Unavailable
from qim_store._messenger.host import Host

logger = logging.getLogger("qim_servers")

_PATIENCE_S = 3.0  # for an answer that takes no work
_PROBE_EVERY_S = 1.0
_RECONNECT_AFTER_S = 0.5


class Listing(msgspec.Struct, frozen=True):
    """What a process says of itself in the registry."""

    host: str
    port: int
    writes: bool
    delivers: bool
    serves: bool  # clients: it is a gateway


class Link:
    def __init__(self, caller: Caller, listing: Listing) -> None:
        self.caller = caller
        self.listing = listing

    async def execute(self, calls: Sequence[Call], not_after_ms: int) -> list[Reply]:
        """Raises Unavailable if none was made, and OutcomeUnknown if some may have been."""
        reply = self.caller.request(internal.CALLS, rpc.pack_calls(calls, not_after_ms))
        return rpc.unpack_replies(await reply)

    async def confirm(self, replies: Iterable[asyncio.Future[bytes]]) -> bool:
        """Whether they all came in time. If not, the link is cut, and made again later."""
        timer = asyncio.get_running_loop().call_later(_PATIENCE_S, self.caller.abort)
        try:
            answers = await asyncio.gather(*replies, return_exceptions=True)
        finally:
            timer.cancel()
        return not any(isinstance(answer, BaseException) for answer in answers)

    def tell(self, logins: Iterable[Login]) -> list[asyncio.Future[bytes]]:
        return [self.caller.request(internal.PRESENCE, lot) for lot in rpc.pack_presence(logins)]


class Peers:
    """`on_gap` is called when pushes may have been missed."""

    def __init__(
        self, host: Host, gateway: Gateway, online: Online, on_gap: Callable[[], None]
    ) -> None:
        self._host = host
        self._gateway = gateway
        self._online = online
        self._on_gap = on_gap
        self._tasks = Tasks()
        self._listed: dict[bytes, Listing] = {}
        self._tried: dict[bytes, asyncio.Event] = {}
        self.links: dict[bytes, Link] = {}

    def update(self, listed: dict[bytes, Listing]) -> None:
        """A link that works is kept even if its listing lapses, as in an outage of the store."""
        self._listed = listed
        for identity in listed.keys() - self._tried.keys():
            self._tried[identity] = asyncio.Event()
            self._tasks.spawn(self._keep_linked(identity))

    async def tried(self) -> None:
        """Until each listed process has been linked, or has failed to be."""
        for event in list(self._tried.values()):
            await event.wait()

    def publish(self, login: Login) -> Awaitable[object]:
        """Sent at once, so that its logout can't pass it. Done when every linked process knows."""
        return asyncio.gather(*[link.confirm(link.tell([login])) for link in self._open_links()])

    def withdraw(self, login: Login) -> None:
        (payload,) = rpc.pack_presence([login])
        for link in self._open_links():
            link.caller.send(internal.PRESENCE, 0, payload)

    def writers(self) -> Collection[bytes]:
        return [n for n, link in self.links.items() if link.listing.writes and link.caller.is_open]

    async def close(self) -> None:
        await self._tasks.finish(0)

    def _open_links(self) -> list[Link]:
        return [link for link in self.links.values() if link.caller.is_open]

    async def _keep_linked(self, identity: bytes) -> None:
        try:
            while (listing := self._listed.get(identity)) is not None:
                link = Link(Caller(self._notice, rpc.LINK_FRAME_MAX_BYTES), listing)
                try:
                    with suppress(QimError):
                        await self._run(identity, link)
                finally:
                    self.links.pop(identity, None)
                    if link.caller.is_open:
                        link.caller.abort()
                self._tried[identity].set()
                await asyncio.sleep(_RECONNECT_AFTER_S)
        finally:
            self._tried.pop(identity).set()

    async def _run(self, identity: bytes, link: Link) -> None:
        own, caller, listing = self._host.identity, link.caller, link.listing
        await dial(Endpoint("qim", listing.host, listing.port), caller)
        hello = internal.Hello(identity=own, proof=self._host.proof(own, identity))
        if not await link.confirm([caller.request(internal.HELLO, hello.SerializeToString())]):
            raise Unavailable("it did not answer")
        # No await between these two, so that each later change follows the snapshot.
        self.links[identity], told = link, link.tell(self._online)
        if await link.confirm(told) and listing.delivers:
            self._on_gap()
        self._tried[identity].set()
        while caller.is_open and await link.confirm([caller.request(internal.PROBE, b"")]):
            with suppress(TimeoutError):
                await asyncio.wait_for(caller.ended.wait(), _PROBE_EVERY_S)
        logger.info("the link to the process at port %d has ended", listing.port)

    def _notice(self, opcode: int, payload: bytes) -> None:
        if opcode == internal.PUSH_BATCH:
            self._gateway.push(rpc.unpack_entries(payload))
        elif opcode == internal.STIR:
            self._gateway.stir(payloads.parse(internal.Stir, payload).shard)
        elif opcode == internal.SIGNAL:
            signal = payloads.parse(internal.Signal, payload)
            self._gateway.signal(signal.tenant, rpc.unpack_users(signal.users), signal.payload)
        elif opcode == internal.ROOM_NEWS:
            news = payloads.parse(internal.RoomNews, payload)
            self._gateway.room_news(news.tenant, news.room, news.payload)
