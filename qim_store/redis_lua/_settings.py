"""What the URL asks for, and whether a server can keep the guarantees, judged from what it says.

A URL is `redis://[[USER]:PASSWORD@]HOST[:PORT][,HOST[:PORT]...][/DB]?OPTIONS`. With
`sentinel=`, its hosts are Sentinels.
"""

import re
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from qim_store import ConfigError, Durability, Unavailable
from qim_store.contracts import StoreUrl
from qim_store.contracts.toolkit import (
    TLS_OPTIONS,
    Address,
    allows_unsafe_dev,
    prefix_option,
    switch_option,
    tls_options,
)

UNSAFE_DEV_VARIABLE = "QIM_REDIS_ALLOW_UNSAFE_DEV"
FSYNC_POLICIES = ("always", "everysec")
INSTANCES_MAX = 64

_OPTIONS = ("appendfsync", "durability", "prefix", "timeout", "unsafe_dev")
_SENTINEL_OPTIONS = ("sentinel", "sentinel_username", "sentinel_password")
_FORM = "redis://[[USER]:PASSWORD@]HOST[:PORT][,HOST[:PORT]...][/DB]"

CONFIG_NAMES = ("appendfsync", "no-appendfsync-on-rewrite", "aof-load-truncated")

_LOWEST_MAJOR_VERSION = 7
_PRIMARY_NAME = re.compile(r"[A-Za-z0-9_.-]{1,200}")
_REPLICA_FIELD = re.compile(r"slave\d+")


class Primary(Struct, frozen=True):
    """Whichever server the Sentinels call by this name."""

    name: str

    def __str__(self) -> str:
        return f"the Sentinels' {self.name}"


Place = Address | Primary  # where an instance is


class Settings(Struct, frozen=True):
    addresses: tuple[Place, ...]
    db: int
    username: str | None
    password: bytes | None
    tls: Mapping[str, str] | None  # None: plain text
    root: bytes  # what every key and channel starts with
    timeout_s: int
    declared_fsync: str | None  # for servers that block CONFIG
    replicated: bool  # whether replicas may stand in for a synced AOF
    unsafe_dev: bool
    sentinels: "Settings | None" = None  # their addresses, and how to log in to them

    def __repr__(self) -> str:
        return f"Settings({', '.join(map(str, self.addresses))})"  # never the password


def parse(url: StoreUrl, environment: Mapping[str, str]) -> Settings:
    secure = url.scheme == "rediss"
    has_sentinels = "sentinel" in url.options
    known = _OPTIONS + _SENTINEL_OPTIONS[: None if has_sentinels else 1]
    url.allow_only(known + TLS_OPTIONS if secure else known)
    port = 26379 if has_sentinels else 6379
    servers = url.servers(port, "[0-9]{0,5}", f"a Redis URL is {_FORM}")
    addresses = servers.addresses
    if len(addresses) > INSTANCES_MAX:
        raise ConfigError(f"a store has up to {INSTANCES_MAX} instances, not {len(addresses)}")
    settings = Settings(
        addresses,
        int(servers.path or 0),
        servers.username,
        servers.password.encode(errors="surrogateescape") if servers.password else None,
        tls_options(url) if secure else None,
        f"{prefix_option(url)}/".encode(),
        url.number("timeout", 10, 1, 3_600),
        url.choice("appendfsync", FSYNC_POLICIES),
        url.choice("durability", ("replicated",)) is not None,
        _unsafe_dev(url, servers.are_local(), environment),
    )
    return _behind_sentinels(settings, url) if has_sentinels else settings


def _behind_sentinels(given: Settings, url: StoreUrl) -> Settings:
    names = url.options["sentinel"].split(",")
    if len(names) > INSTANCES_MAX or not all(map(_PRIMARY_NAME.fullmatch, names)):
        raise ConfigError(
            f"sentinel must be the names of up to {INSTANCES_MAX} primaries, as in "
            "sentinel=mymaster, with commas between them"
        )
    sentinels = replace(
        given,
        addresses=tuple(dict.fromkeys(given.addresses)),
        db=0,
        username=url.options.get("sentinel_username") or None,
        password=url.options.get("sentinel_password", "").encode(errors="surrogateescape") or None,
    )
    return replace(given, addresses=tuple(map(Primary, names)), sentinels=sentinels)


def _unsafe_dev(url: StoreUrl, local: bool, environment: Mapping[str, str]) -> bool:
    if switch_option(url, "unsafe_dev") and not local:
        raise ConfigError("unsafe_dev=1 is for servers on the loopback interface only")
    return local and allows_unsafe_dev(url, environment, UNSAFE_DEV_VARIABLE)


def durability(
    address: Place, settings: Settings, info: Mapping[str, str], config: Mapping[str, str]
) -> Durability:
    """`config` is empty where CONFIG is blocked. Raises ConfigError, with every fix at once."""
    policy = config.get("appendfsync", settings.declared_fsync)
    fixes = _aof_fixes(info, config, policy)
    level = Durability.SYNCED if policy == "always" else Durability.BUFFERED
    # Sentinels may replace a primary at any moment, and what only its own disk has is then lost.
    if settings.sentinels or (settings.replicated and (fixes or level is not Durability.SYNCED)):
        level = Durability.REPLICATED
        fixes = [] if online_replicas(info) else ["durability=replicated needs a replica online"]
    if info.get("maxmemory_policy") != "noeviction":
        fixes.append("set `maxmemory-policy noeviction`")
    if not fixes:
        return level
    if settings.unsafe_dev:
        return Durability.VOLATILE
    if settings.sentinels and not online_replicas(info):  # as for a moment in each failover
        raise Unavailable(f"Redis at {address} has no replica online, and sentinel= needs one")
    is_local = isinstance(address, Address) and address.is_loopback()
    advice = " For development, add unsafe_dev=1 to the URL." if is_local else ""
    raise ConfigError(f"Redis at {address} could lose messages: {'; '.join(fixes)}.{advice}")


def online_replicas(info: Mapping[str, str]) -> int:
    return sum("state=online" in info[name] for name in filter(_REPLICA_FIELD.fullmatch, info))


def attached_replicas(info: Mapping[str, str]) -> int:
    """Those that follow the server, including any that is still receiving its first copy."""
    lines = (info[name] for name in filter(_REPLICA_FIELD.fullmatch, info))
    # A replica may use two connections for a full sync, and a backup tool listens on no port.
    addresses = {line.partition(",state=")[0] for line in lines}
    return sum(not address.endswith(",port=0") for address in addresses)


def _aof_fixes(info: Mapping[str, str], config: Mapping[str, str], policy: str | None) -> list[str]:
    fixes = []
    if info.get("aof_enabled") != "1":
        fixes.append(
            "set `appendonly yes` (or, where there are replicas and no AOF, add "
            "durability=replicated to the URL)"
        )
    if policy is None:
        fixes.append(
            "CONFIG is blocked, so add the server's policy to the URL, as appendfsync=always "
            "or appendfsync=everysec"
        )
    elif policy not in FSYNC_POLICIES:
        fixes.append("set `appendfsync always` (or everysec)")
    if config.get("no-appendfsync-on-rewrite") == "yes":
        fixes.append("set `no-appendfsync-on-rewrite no`")
    return fixes


def loads_torn_aof(info: Mapping[str, str], config: Mapping[str, str]) -> bool:
    return info.get("aof_enabled") == "1" and config.get("aof-load-truncated") != "no"


def check_kind(address: Place, info: Mapping[str, str]) -> None:
    """Refuse a server that no option makes usable."""
    # Valkey reports a Redis version too, and has no `redis_mode`.
    version = info.get("redis_version", "unknown")
    major = version.partition(".")[0]
    if not major.isdecimal() or int(major) < _LOWEST_MAJOR_VERSION:
        raise ConfigError(
            f"the server at {address} is version {version}; upgrade to Redis 7.0+ or Valkey"
        )
    if info.get("cluster_enabled") != "0":
        raise ConfigError(
            f"the server at {address} is not standalone; list standalone servers in the URL, "
            "and qim-store will spread the data over them"
        )
    if info.get("role") != "master" and isinstance(address, Primary):
        raise Unavailable(f"Redis at {address} has just become a replica; try again")
    if info.get("role") != "master":
        raise ConfigError(f"the server at {address} is a replica; give its primary's address")
