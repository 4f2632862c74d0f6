"""Tokens, and which refusals of them are for good."""

import asyncio
import inspect
import ssl
from collections.abc import Awaitable, Callable

from qim_servers._net.dialing import Endpoint
from qim_servers._wire import qim_pb2 as pb
from qim_servers._wire.errors import DeviceLimitExceeded, ProtocolViolation, TokenExpired
from qim_servers.client._identity import identity_of
from qim_servers.client._link import Link
from qim_store import ConfigError, InvalidArgument, PermissionDenied, QimError, Unavailable

TokenSource = str | Callable[[], str | Awaitable[str]]

_TOKEN_TIMEOUT_S = 30
_EXPIRED_TOKENS_MAX = 3  # in a row: a source that caches may be a moment behind the server
_FINAL = ConfigError, DeviceLimitExceeded, InvalidArgument, PermissionDenied, ProtocolViolation


async def fetch_token(source: TokenSource) -> str:
    if not callable(source):
        return source
    try:
        async with asyncio.timeout(_TOKEN_TIMEOUT_S):
            # A plain function may well block on a request of its own.
            is_async = inspect.iscoroutinefunction(source)
            token = source() if is_async else await asyncio.to_thread(source)
            return await token if inspect.isawaitable(token) else token
    except Exception as error:
        raise Unavailable(f"the token function failed: {error!r}") from error


class Login:
    def __init__(
        self,
        endpoint: Endpoint,
        tls: ssl.SSLContext | None,
        source: TokenSource,
        first_token: str,
        device: str,
    ) -> None:
        self.identity = identity_of(first_token)
        self._endpoint, self._tls, self._source, self._device = endpoint, tls, source, device
        self._unused_token: str | None = first_token
        self._expired_tokens = 0

    async def log_in(self, link: Link) -> None:
        token, self._unused_token = self._unused_token, None
        if token is None:
            token = await self._renew()
        await link.log_in(self._endpoint, self._tls, pb.Auth(token=token, device=self._device))
        self._expired_tokens = 0

    def is_final(self, error: QimError, *, is_first: bool) -> bool:
        if isinstance(error, TokenExpired):
            self._expired_tokens += 1
            hopeless = is_first or not callable(self._source)
            return hopeless or self._expired_tokens >= _EXPIRED_TOKENS_MAX
        return isinstance(error, _FINAL)

    async def _renew(self) -> str:
        token = await fetch_token(self._source)
        if identity_of(token) != self.identity:
            raise InvalidArgument("the new token is for another tenant or user than the first")
        return token
