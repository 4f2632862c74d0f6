"""For the `qim` command."""

import os

from confluent_kafka import KafkaError

from qim_store.contracts import StoreUrl
from qim_store.kafka import _settings
from qim_store.kafka._admin import Admin
from qim_store.kafka._driver import Driver


async def delete_topics(url: StoreUrl) -> None:
    settings = _settings.parse(url, os.environ)
    admin, topics = Admin(Driver(settings)), list(settings.names.topics)
    try:
        await admin.ask(
            f"delete the topics {settings.names.prefix}.*",
            lambda client, left_s: client.delete_topics(topics, request_timeout=left_s),
            [KafkaError.UNKNOWN_TOPIC_OR_PART],
        )
    finally:
        admin.stop()
        await admin.join()
