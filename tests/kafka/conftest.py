import secrets

import pytest
from confluent_kafka.admin import AdminClient

from tests.kafka.support import Operator, client_config, drop_topics
from tests.services.shared import kafka_url


@pytest.fixture
def prefix():
    yield (name := f"qim_{secrets.token_hex(8)}")
    drop_topics(name)


@pytest.fixture
def url(prefix):
    return kafka_url(prefix)


@pytest.fixture
def operator(url, prefix):
    with AdminClient(client_config(url)) as admin:
        yield Operator(admin, prefix)
