"""Short ways to open a Kafka log, and to go behind its back."""

import logging
import time

from confluent_kafka.admin import AdminClient

from qim_store.contracts import BackendOptions, StoreUrl
from qim_store.kafka import _settings, open_backend
from tests.services.shared import kafka_url

_QUIET = logging.Logger("kafka tests", logging.CRITICAL)


def client_config(url):
    settings = _settings.parse(StoreUrl.parse(url), {})
    return {"bootstrap.servers": settings.hosts, "logger": _QUIET, **settings.driver}


def drop_topics(prefix):
    """Delete a store's topics from the shared broker, if it has any."""
    topics = [f"{prefix}.{kind}" for kind in ("outbox", "dispatch", "state")]
    # Not kept between calls: a forked child would hang at exit, closing its copy.
    with AdminClient(client_config(kafka_url(prefix))) as admin:
        for deletion in admin.delete_topics(topics, request_timeout=30).values():
            if (error := deletion.exception()) and error.args[0].name() != "UNKNOWN_TOPIC_OR_PART":
                raise error


async def open_log(url, shards=2, create=True):
    options = BackendOptions(
        shards=shards,
        now_ms=lambda: time.time_ns() // 1_000_000,
        mailbox_retention_ms=None,
        mailbox_max_entries=1,
        create=create,
    )
    (log,) = (await open_backend(StoreUrl.parse(url), options)).stores
    return log
