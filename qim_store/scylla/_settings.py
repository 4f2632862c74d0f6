"""`scylla://[USER:PASSWORD@]HOST[:PORT][,HOST[:PORT]...]/KEYSPACE?OPTIONS`, taken apart."""

import re
from collections.abc import Mapping

from msgspec import Struct

from qim_store._model.errors import ConfigError
from qim_store._model.urls import Servers
from qim_store.contracts import StoreUrl

UNSAFE_DEV_VARIABLE = "QIM_SCYLLA_ALLOW_UNSAFE_DEV"

_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTIONS = ("commitlog_sync", "concurrency", "create", "dc", "prefix", "ssl", "timeout")
_KEYSPACE = "[A-Za-z0-9_]{1,48}"  # which is safe between quotes in a statement
_PREFIX = re.compile(r"[A-Za-z0-9_.:-]{1,100}")
_FORM = (
    "a Scylla URL is scylla://[USER:PASSWORD@]HOST[:PORT][,HOST[:PORT]...]/KEYSPACE, with up to "
    "48 ASCII letters, digits or _ in the keyspace"
)


class Settings(Struct, frozen=True):
    servers: Servers
    keyspace: str
    prefix: str  # names one of the stores in the keyspace
    datacenter: str | None  # None: that of the first host that answers
    tls: Mapping[str, str] | None  # None: plain text
    timeout_s: int
    concurrency: int
    declared_sync: str | None  # for servers that don't show their settings
    may_create: bool
    unsafe_dev: bool


def parse(url: StoreUrl, environment: Mapping[str, str]) -> Settings:
    url.allow_only((*_OPTIONS, *_TLS_OPTIONS, "unsafe_dev"))
    servers = url.servers(9042, _KEYSPACE, _FORM)
    if len({address.port for address in servers.addresses}) > 1:
        raise ConfigError("the hosts of a scylla:// URL must have the same port")
    prefix = url.options.get("prefix", "qim")
    if not _PREFIX.fullmatch(prefix):
        raise ConfigError("prefix must be up to 100 ASCII letters, digits or any of _ . : -")
    tls = {name: url.options[name] for name in _TLS_OPTIONS if name in url.options}
    secure, create = url.choice("ssl", ("1", "0")), url.choice("create", ("1", "0"))
    if tls and secure == "0":
        raise ConfigError(f"ssl=0 contradicts {min(tls)}; leave one out")
    if "ssl_keyfile" in tls and "ssl_certfile" not in tls:
        raise ConfigError("ssl_keyfile needs ssl_certfile")
    return Settings(
        servers,
        servers.path.lower(),  # as CQL does with a name that is not quoted
        prefix,
        url.options.get("dc"),
        tls if tls or secure == "1" else None,
        url.number("timeout", 10, 1, 3_600),
        url.number("concurrency", 256, 1, 8_192),
        url.choice("commitlog_sync", ("batch", "group")),
        servers.are_local() if create is None else create == "1",
        (url.choice("unsafe_dev", ("1", "0")) or environment.get(UNSAFE_DEV_VARIABLE)) == "1",
    )
