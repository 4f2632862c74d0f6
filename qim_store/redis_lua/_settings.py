"""`redis://[[USER]:PASSWORD@]HOST[:PORT][,HOST[:PORT]...][/DB]?OPTIONS`, taken apart."""

import ipaddress
import re
from collections.abc import Mapping
from urllib.parse import unquote, unquote_to_bytes

from msgspec import Struct

from qim_store._model.errors import ConfigError
from qim_store.contracts import StoreUrl

UNSAFE_DEV_VARIABLE = "QIM_REDIS_ALLOW_UNSAFE_DEV"
DEFAULT_PREFIX = "qim"
FSYNC_POLICIES = ("always", "everysec")
INSTANCES_MAX = 64

_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTIONS = ("appendfsync", "prefix", "timeout", "unsafe_dev")
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]{1,253}))(?::([0-9]{1,5}))?")
# No "/", so that one store's keys never start with another's prefix, and nothing that globs.
_PREFIX = re.compile(r"[A-Za-z0-9_.:-]{1,100}")
_FORM = "redis://[[USER]:PASSWORD@]HOST[:PORT][,HOST[:PORT]...][/DB]"


class Address(Struct, frozen=True):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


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
    credentials, _, place = url.location.rpartition("@")
    username, _, password = credentials.partition(":")
    hosts, _, db = place.partition("/")
    if not re.fullmatch("[0-9]{0,5}", db):
        raise _malformed()
    addresses = tuple(map(_address, hosts.split(",")))
    if len(addresses) > INSTANCES_MAX:
        raise ConfigError(f"a store has up to {INSTANCES_MAX} instances, not {len(addresses)}")
    prefix = url.options.get("prefix", DEFAULT_PREFIX)
    if not _PREFIX.fullmatch(prefix):
        raise ConfigError("prefix must be up to 100 ASCII letters, digits or any of _ . : -")
    return Settings(
        addresses,
        int(db or 0),
        unquote(username) or None,
        unquote_to_bytes(password.encode(errors="surrogateescape")) or None,
        {name: url.options[name] for name in _TLS_OPTIONS if name in url.options}
        if secure
        else None,
        f"{prefix}/".encode(),
        url.number("timeout", 10, 1, 3_600),
        _choice(url, "appendfsync", FSYNC_POLICIES),
        _unsafe_dev(url, addresses, environment),
    )


def _address(text: str) -> Address:
    match = _ADDRESS.fullmatch(text)
    if match is None or not 0 < (port := int(match[3] or 6379)) < 65_536:
        raise _malformed()
    return Address(match[1] or match[2], port)


def _choice(url: StoreUrl, name: str, choices: tuple[str, ...]) -> str | None:
    value = url.options.get(name)
    if value is not None and value not in choices:
        raise ConfigError(f"{name} must be {' or '.join(choices)}")
    return value


def _unsafe_dev(
    url: StoreUrl, addresses: tuple[Address, ...], environment: Mapping[str, str]
) -> bool:
    local = all(address.is_loopback() for address in addresses)
    asked = _choice(url, "unsafe_dev", ("1", "0"))
    if asked == "1" and not local:
        raise ConfigError("unsafe_dev=1 is for servers on the loopback interface only")
    return local and (asked or environment.get(UNSAFE_DEV_VARIABLE)) == "1"


def _malformed() -> ConfigError:
    # The text is not quoted: a mistyped password could be any part of it.
    return ConfigError(f"a Redis URL is {_FORM}; percent-encode a password's special characters")
