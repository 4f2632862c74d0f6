"""The devices on this gateway, and the rule that a device has one connection."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

from qim_servers._cluster.presence import Directory, Login, Online
from qim_servers._gateway.connection import Connection
from qim_servers._gateway.rate_limits import RateLimiter
from qim_servers._settings import GatewaySettings
from qim_servers._tokens import verify_token
from qim_servers._wire import qim_pb2 as pb
from qim_servers._wire.errors import DeviceLimitExceeded
from qim_store import PermissionDenied
from qim_store.hosting import checks

_NOBODY: dict[str, Connection] = {}


@dataclass
class Logins:
    _settings: GatewaySettings
    _identity: bytes  # this gateway's
    _directory: Directory
    _online: Online
    _devices: dict[tuple[int, int], dict[str, Connection]] = field(default_factory=dict)
    _rate_limiters: dict[tuple[int, int], RateLimiter] = field(default_factory=dict)

    def connections(self, user: tuple[int, int]) -> Collection[Connection]:
        """By tenant and user. A closed connection stays in this view until the loop's next turn."""
        return self._devices.get(user, _NOBODY).values()

    def admit(self, connection: Connection, request: pb.Auth) -> Login:
        settings = self._settings
        claims = verify_token(settings.jwt_secret, request.token)
        device = checks.label("device", request.device or claims.device or "default").decode()
        if claims.device not in (None, device):
            raise PermissionDenied("the token was issued for another device")
        key = claims.tenant, claims.user
        present = self._directory.devices(*key)
        if device not in present and len(present) >= settings.max_devices:
            raise DeviceLimitExceeded(
                f"a user may have {settings.max_devices} devices connected; disconnect one"
            )
        # Above the login that it replaces, whatever that gateway's clock said.
        epoch = max(time.time_ns() // 1_000, present.get(device, 0) + 1)
        login = Login(*key, device, epoch)
        devices = self._devices.setdefault(key, {})
        if device in devices:
            _kick(devices[device], pb.Kicked.REPLACED, epoch)
        devices[device] = connection
        self._online.change(login)
        if key not in self._rate_limiters:
            self._rate_limiters[key] = RateLimiter(settings.message_rate, settings.message_burst)
        connection.login, connection.expires_at = login, claims.expires_at
        connection.rate_limiter = self._rate_limiters[key]
        return login

    def release(self, connection: Connection) -> Login | None:
        """The logout to publish, unless a newer connection has taken the device."""
        if (login := connection.login) is None:
            return None
        devices = self._devices.get(key := (login.tenant, login.user), _NOBODY)
        if devices.get(login.device) is not connection:
            return None
        del devices[login.device]
        if not devices:
            del self._devices[key]
        self._online.change(logout := login._replace(session_epoch=0))
        return logout

    def seen_elsewhere(self, login: Login, gateway: bytes) -> None:
        """Kicks our login if it is older. Both gateways do this, so one of two logins stays."""
        wins_ties = gateway > self._identity
        ours = self._devices.get((login.tenant, login.user), _NOBODY).get(login.device)
        if ours and ours.login and login.session_epoch + wins_ties > ours.login.session_epoch:
            _kick(ours, pb.Kicked.REPLACED, login.session_epoch)

    def kick(
        self, tenant: int, user: int, device: str | None, reason: pb.Kicked.Reason
    ) -> list[str]:
        devices = self._devices.get((tenant, user), _NOBODY)
        names = [name for name, own in devices.items() if device in (None, name) and own.is_open]
        for name in names:
            _kick(devices[name], reason)
        return names

    def forget_idle(self, now_s: float) -> None:
        for key in self._rate_limiters.keys() - self._devices.keys():
            if self._rate_limiters[key].is_unused(now_s):
                del self._rate_limiters[key]


def _kick(connection: Connection, reason: pb.Kicked.Reason, session_epoch: int = 0) -> None:
    kicked = pb.Kicked(reason=reason, session_epoch=session_epoch)
    connection.send(pb.KICKED, 0, kicked.SerializeToString())
    connection.close()
