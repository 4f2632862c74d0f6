"""The settings that topics get, and those that they must have."""

from collections.abc import Iterator, Mapping

from qim_store._model.errors import ConfigError
from qim_store._model.results import Durability, weakest
from qim_store.kafka._cluster import Survey
from qim_store.kafka._driver import BATCH_MAX_BYTES, TOPIC_MAX_BYTES
from qim_store.kafka._names import STATE

REPLICAS, IN_SYNC_REPLICAS = 3, 2

Config = Mapping[str, str | None]


def topic_config(replicas: int) -> dict[str, str]:
    return {
        "cleanup.policy": "delete",
        "retention.ms": "-1",
        "retention.bytes": "-1",
        "max.message.bytes": str(TOPIC_MAX_BYTES),
        "flush.messages": "1",
        "min.insync.replicas": str(min(IN_SYNC_REPLICAS, replicas)),
        "unclean.leader.election.enable": "false",
    }


def check(found: Survey, configs: Mapping[str, Config], *, unsafe_dev: bool) -> Durability:
    names = found.names
    for name, topic in found.topics.items():
        config = configs[name]
        needs = list(_always(config))
        if name != names.topic(0) and topic.partitions != 1:
            needs.append(f"1 partition, not {topic.partitions}")
        if name == names.topic(STATE):  # an idle store's checkpoints are old
            needs += _kept(config)
        if needs:
            raise ConfigError(f"topic {name} needs {'; '.join(needs)}")
        if not unsafe_dev and (needs := [*_safe(config, topic.replicas), *_kept(config)]):
            raise ConfigError(
                f"topic {name} could lose acknowledged messages: it needs {'; '.join(needs)}. "
                "For development, add unsafe_dev=1 to the URL."
            )
    return weakest(
        Durability.VOLATILE if _unsynced(config) else Durability.SYNCED
        for config in configs.values()
    )


def _always(config: Config) -> Iterator[str]:
    yield from _exactly(config, "cleanup.policy", "delete")
    yield from _at_least(config, "max.message.bytes", BATCH_MAX_BYTES)


def _kept(config: Config) -> Iterator[str]:
    yield from _exactly(config, "retention.ms", "-1")
    yield from _exactly(config, "retention.bytes", "-1")


def _safe(config: Config, replicas: int) -> Iterator[str]:
    if replicas < REPLICAS:
        yield f"a replication factor of {REPLICAS} or more, not {replicas}"
    if not _is_redpanda(config):  # whose Raft always waits for a majority, and elects cleanly
        yield from _at_least(config, "min.insync.replicas", IN_SYNC_REPLICAS)
        yield from _exactly(config, "unclean.leader.election.enable", "false")
    yield from _unsynced(config)


def _unsynced(config: Config) -> list[str]:
    if not _is_redpanda(config):
        return _exactly(config, "flush.messages", "1")
    if config["write.caching"] == "disabled":  # for the whole cluster
        return []
    return _exactly(config, "write.caching", "false")


def _is_redpanda(config: Config) -> bool:
    return "write.caching" in config


def _exactly(config: Config, name: str, value: str) -> list[str]:
    return [] if config.get(name) == value else [f"{name}={value}, not {config.get(name)}"]


def _at_least(config: Config, name: str, least: int) -> list[str]:
    value = config.get(name) or ""
    enough = value.isdecimal() and int(value) >= least
    return [] if enough else [f"{name} of {least} or more, not {config.get(name)}"]
