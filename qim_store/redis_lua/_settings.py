"""`redis://[[USER]:PASSWORD@]HOST[:PORT][,HOST[:PORT]...][/DB]?OPTIONS`, taken apart."""

import re
from collections.abc import Mapping

from msgspec import Struct

from qim_store._model.errors import ConfigError
from qim_store._model.urls import Address
from qim_store.contracts import StoreUrl

UNSAFE_DEV_VARIABLE = "QIM_REDIS_ALLOW_UNSAFE_DEV"
DEFAULT_PREFIX = "qim"
FSYNC_POLICIES = ("always", "everysec")
INSTANCES_MAX = 64

_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTIONS = ("appendfsync", "prefix", "timeout", "unsafe_dev")
# No "/", so that one store's keys never start with another's prefix, and nothing that globs.
_PREFIX = re.compile(r"[A-Za-z0-9_.:-]{1,100}")
_FORM = "redis://[[USER]:PASSWORD@]HOST[:PORT][,HOST[:PORT]...][/DB]"


class Settings(Struct, frozen=True):
    addresses: tuple[Address, ...]
    db: int
    username: str | None
    password: bytes | None
    tls: Mapping[str, str] | None  # None: plain text
    root: bytes  # what every key and channel starts with
    timeout_s: int
    declared_fsync: str | None  # for servers that block CONFIG
    unsafe_dev: bool

    def __repr__(self) -> str:
        return f"Settings({', '.join(map(str, self.addresses))})"  # never the password


def parse(url: StoreUrl, environment: Mapping[str, str]) -> Settings:
    secure = url.scheme == "rediss"
    url.allow_only(_OPTIONS + _TLS_OPTIONS if secure else _OPTIONS)
    servers = url.servers(6379, "[0-9]{0,5}", f"a Redis URL is {_FORM}")
    addresses = servers.addresses
    if len(addresses) > INSTANCES_MAX:
        raise ConfigError(f"a store has up to {INSTANCES_MAX} instances, not {len(addresses)}")
    prefix = url.options.get("prefix", DEFAULT_PREFIX)
    if not _PREFIX.fullmatch(prefix):
        raise ConfigError("prefix must be up to 100 ASCII letters, digits or any of _ . : -")
    return Settings(
        addresses,
        int(servers.path or 0),
        servers.username,
        servers.password.encode(errors="surrogateescape") if servers.password else None,
        {name: url.options[name] for name in _TLS_OPTIONS if name in url.options}
        if secure
        else None,
        f"{prefix}/".encode(),
        url.number("timeout", 10, 1, 3_600),
        url.choice("appendfsync", FSYNC_POLICIES),
        _unsafe_dev(url, servers.are_local(), environment),
    )


def _unsafe_dev(url: StoreUrl, local: bool, environment: Mapping[str, str]) -> bool:
    asked = url.choice("unsafe_dev", ("1", "0"))
    if asked == "1" and not local:
        raise ConfigError("unsafe_dev=1 is for servers on the loopback interface only")
    return local and (asked or environment.get(UNSAFE_DEV_VARIABLE)) == "1"
