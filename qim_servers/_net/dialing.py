"""Connecting a channel to a server's URL."""

import asyncio
import ssl
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from websockets.client import ClientProtocol
from websockets.protocol import OPEN
from websockets.uri import parse_uri

from qim_servers._net import websocket
from qim_servers._net.channel import Channel
from qim_servers._settings import DEFAULT_PORT
from qim_store import ConfigError, Unavailable

WEBSOCKET_PATH = "/ws"
_CONNECT_TIMEOUT_S = 10.0
_PORTS = {"qim": DEFAULT_PORT, "qims": DEFAULT_PORT, "ws": 80, "wss": 443}

C = TypeVar("C", bound=Channel)


class Endpoint(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str = ""

    @classmethod
    def parse(cls, url: object) -> "Endpoint":
        try:
            parts = urlsplit(url if isinstance(url, str) else "")
            has_extras = parts.query or "@" in parts.netloc
            if parts.scheme in _PORTS and parts.hostname and parts.port != 0 and not has_extras:
                parts.hostname.encode("idna")
                path = parts.path.rstrip("/") or WEBSOCKET_PATH
                port = parts.port or _PORTS[parts.scheme]
                return cls(parts.scheme, parts.hostname, port, path * parts.scheme.startswith("ws"))
        except ValueError:
            pass
        raise ConfigError(
            "a server's URL is qim://HOST:PORT, or qims:// for TLS, or ws:// or wss:// for a "
            "WebSocket, with no password or query"
        )

    @property
    def is_secure(self) -> bool:
        return self.scheme in ("qims", "wss")

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{self.path}"


async def dial(
    endpoint: Endpoint,
    channel: C,
    tls: ssl.SSLContext | None = None,
    timeout_s: float = _CONNECT_TIMEOUT_S,
) -> C:
    """Raises Unavailable, or ConfigError for a certificate that can't be trusted."""
    if endpoint.is_secure and tls is None:
        tls = await asyncio.to_thread(ssl.create_default_context)
    try:
        async with asyncio.timeout(timeout_s):
            await asyncio.get_running_loop().create_connection(
                lambda: channel,
                endpoint.host,
                endpoint.port,
                ssl=tls if endpoint.is_secure else None,
            )
            if endpoint.path:
                await _upgrade(endpoint, channel)
    except BaseException as error:
        if channel.is_open:
            channel.abort()
        if isinstance(error, ssl.SSLCertVerificationError):
            raise ConfigError(f"{endpoint} has a certificate that fails: {error}") from error
        if isinstance(error, OSError | UnicodeError):
            cause = str(error) or type(error).__name__
            raise Unavailable(f"{endpoint} can't be reached: {cause}") from error
        raise
    return channel


async def _upgrade(endpoint: Endpoint, channel: Channel) -> None:
    protocol = ClientProtocol(
        parse_uri(str(endpoint)), max_size=websocket.MESSAGE_MAX_BYTES, logger=websocket.quiet
    )
    settled = asyncio.Event()
    channel.websocket = websocket.WebSocket(
        protocol, channel.transport, lambda _: settled.set(), on_lost=settled.set
    )
    if channel.is_open:
        protocol.send_request(protocol.connect())
        channel.websocket.flush()
        await settled.wait()
    if protocol.state is not OPEN:
        cause = protocol.handshake_exc or "the server hung up"
        raise ConnectionRefusedError(f"the WebSocket handshake failed: {cause}")
