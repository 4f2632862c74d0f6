"""Puts the gateway together, and manages each connection from its accept to its close."""

import asyncio
import ssl
import time
from collections.abc import Awaitable
from operator import attrgetter

from qim_servers._cluster.access import Credentials
from qim_servers._cluster.peers import Peers
from qim_servers._cluster.presence import Directory, Login
from qim_servers._gateway.backlogs import Backlogs, LargePages
from qim_servers._gateway.connection import Connection
from qim_servers._gateway.logins import Logins
from qim_servers._gateway.pushes import Pusher
from qim_servers._gateway.reads import Reader
from qim_servers._gateway.requests import Requests
from qim_servers._gateway.site import Site
from qim_servers._gateway.writes import Writes
from qim_servers._hooks.hooks import Hooks
from qim_servers._net.channel import WriteBatch
from qim_servers._settings import GatewaySettings
from qim_servers._tasks import Tasks
from qim_servers._tokens import check_secret, token_expired
from qim_servers._wire import frames, payloads
from qim_servers._wire import qim_pb2 as pb
from qim_servers._wire.errors import ProtocolViolation
from qim_servers._writer.calls import refusal
from qim_servers._writer.writer import Writer
from qim_store import ConfigError, Overloaded, QimError, Unavailable
from qim_store.hosting import Address, Host

_SWEEP_EVERY_S = 1.0
_SWEPT_IN_A_TURN = 2_000
_ACCEPT_BACKLOG = 4_096
_SURPLUS_CONNECTIONS = 1_024  # accepted only so that they can be told that the gateway is full
_CLOSE_TIMEOUT_S = 2.5
_CODE_NAMES = {number: name for name, number in pb.ErrorCode.items() if number}


class Gateway:
    def __init__(
        self,
        settings: GatewaySettings,
        host: Host,
        directory: Directory,
        writer: Writer | None,
        hooks: Hooks,
        credentials: Credentials | None,
    ) -> None:
        self.settings = settings
        self.errors = dict.fromkeys(_CODE_NAMES.values(), 0)  # sent to clients, by code
        self.slow_consumers = 0
        self.backlogs = Backlogs(settings.backlogs_max_bytes)
        self.write_batch = WriteBatch()
        self._host = host
        self._has_own_writer = writer is not None
        self._work, self._background = Tasks(), Tasks()
        self._connections: set[Connection] = set()
        self._server: asyncio.Server | None = None
        online = directory.enter(self)
        self.logins = Logins(settings, host.identity, directory, online)
        self._pusher = Pusher(host, self.logins, online, self.write_batch)
        self.peers = Peers(host, credentials, self, online)
        writes = Writes(host, writer, self.peers, self._work)
        reader = Reader(host, directory, LargePages(self.backlogs, self._work))
        self._requests = Requests(reader, writes, self._work, hooks.moderator)
        self._ping_interval_ms = round(1000 * settings.ping_interval_s)
        self._pong = pb.Pong(ping_interval_ms=self._ping_interval_ms).SerializeToString()
        # To the Directory and to the links, this is a `presence.Gateway`.
        self.push, self.resync = self._pusher.push, self._pusher.resync
        self.send_typing, self.room_batch = self._pusher.send_typing, self._requests.rooms.tell
        self.upgrade = Site(is_development=settings.jwt_secret is None).upgrade

    async def listen(self, tls: ssl.SSLContext | None) -> Address:
        for work in (self._pusher.keep_pushing, self._pusher.keep_hinting, self._keep_sweeping):
            self._background.spawn(work())
        try:
            self._server = await asyncio.get_running_loop().create_server(
                lambda: Connection(self),
                self.settings.host,
                self.settings.port,
                backlog=_ACCEPT_BACKLOG,
                ssl=tls,
                ssl_handshake_timeout=self.settings.unauthenticated_timeout_s if tls else None,
            )
        except OSError as error:
            raise ConfigError(f"{error.strerror or error}; change --host or --port") from None
        return Address(*self._server.sockets[0].getsockname()[:2])

    async def drain(self, timeout_s: float) -> None:
        """Refuses new requests, answers those that were accepted, then closes every connection."""
        self._requests.are_refused = True
        if self._server is not None:
            self._server.close()
        await self._work.finish(timeout_s)
        await self._background.finish(0)
        for connection in list(self._connections):
            connection.close(Unavailable("the server is shutting down; connect again"))
        deadline = time.monotonic() + _CLOSE_TIMEOUT_S
        while self._connections and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        await self.peers.close()

    def has_writer(self) -> bool:
        return self._has_own_writer or bool(self.peers.writers())

    def connection_counts(self) -> dict[str, int]:
        ready = sum(map(attrgetter("is_ready"), self._connections))
        return {"logged_in": ready, "anonymous": len(self._connections) - ready}

    def failed(self, error: bytes) -> None:
        """Counts an error that a request is being answered with."""
        self.errors[_CODE_NAMES.get(payloads.parse(pb.Error, error).code, "INTERNAL")] += 1

    def opened(self, connection: Connection) -> None:
        if len(self._connections) >= self.settings.max_connections + _SURPLUS_CONNECTIONS:
            connection.abort()
        else:
            self._connections.add(connection)

    def closed(self, connection: Connection) -> None:
        self._connections.discard(connection)
        if connection.login is not None:
            for room in list(connection.rooms or ()):
                self._requests.rooms.leave(connection, connection.login.tenant, room)
        if (logout := self.logins.release(connection)) is not None:
            self.peers.withdraw(logout)

    def handle(self, connection: Connection, opcode: int, request_id: int, payload: bytes) -> None:
        """A QimError from here ends the connection."""
        if not request_id:
            raise ProtocolViolation("a request needs a request id above 0")
        if connection.login is None and opcode == pb.AUTH:
            self._log_in(connection, request_id, payloads.parse(pb.Auth, payload))
        elif connection.login is None or not connection.is_ready:
            raise ProtocolViolation("send AUTH, and wait for AUTH_OK before the rest")
        elif opcode == pb.PING:
            connection.send(pb.PONG, request_id, self._pong)
        else:
            self._requests.take(connection, connection.login, opcode, request_id, payload)

    def _log_in(self, connection: Connection, request_id: int, request: pb.Auth) -> None:
        try:
            if len(self._connections) > self.settings.max_connections:
                raise Overloaded("this gateway has all the connections that it takes; try again")
            login = self.logins.admit(connection, request)
        except QimError as error:
            opcode, payload = refusal(error)
            self.failed(payload)
            connection.send(opcode, request_id, payload)
            connection.close()
        else:
            self._work.spawn(
                self._welcome(connection, request_id, login, self.peers.publish(login))
            )

    async def _welcome(
        self, connection: Connection, request_id: int, login: Login, known: Awaitable[object]
    ) -> None:
        await known  # or a message delivered just after the client's first pull could go unpushed
        welcome = pb.AuthOk(
            tenant=str(login.tenant),
            user=str(login.user),
            device=login.device,
            session_epoch=login.session_epoch,
            ping_interval_ms=self._ping_interval_ms,
            dedup_window_ms=self._host.dedup_window_ms,
        )
        connection.is_ready, connection.decoder.limit = True, frames.MAX_FRAME_BYTES
        connection.send(pb.AUTH_OK, request_id, welcome.SerializeToString())

    async def _keep_sweeping(self) -> None:
        """One pass a second costs less than a timer for each connection."""
        while True:
            await asyncio.sleep(_SWEEP_EVERY_S)
            now_s, unix_s = time.monotonic(), time.time()
            for count, connection in enumerate(list(self._connections), 1):
                connection.sweep(now_s)
                if connection.is_ready and connection.expires_at <= unix_s:
                    connection.close(token_expired())
                if not count % _SWEPT_IN_A_TURN:
                    await asyncio.sleep(0)
            self.logins.forget_idle(now_s)


def prepare_to_listen(settings: GatewaySettings) -> ssl.SSLContext | None:
    """Checks the secret and the address, and loads the certificate, before anything is opened."""
    check_secret(settings.jwt_secret)
    if settings.jwt_secret is None and not Address(settings.host, 0).is_loopback():
        raise ConfigError(
            "without a secret anyone can log in as anyone, so the gateway listens on loopback "
            f"only; set QIM_JWT_SECRET to listen on {settings.host!r}"
        )
    if settings.tls_cert is None:
        if settings.tls_key is not None:
            raise ConfigError("--tls-key needs --tls-cert")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")  # never a prompt
    except OSError as error:
        raise ConfigError(
            f"the certificate {settings.tls_cert} with its key in "
            f"{settings.tls_key or settings.tls_cert} can't be loaded ({error.strerror or error}); "
            "--tls-cert and --tls-key take a matching pair of unencrypted PEM files"
        ) from None
    return context
