import secrets

import pytest

from tests.services.shared import redis_url, scylla_url


@pytest.fixture
def name():
    return f"qim_{secrets.token_hex(8)}"


@pytest.fixture
def url(name):
    return scylla_url(name)


@pytest.fixture
def log(name):
    """On Redis, which opens faster than Kafka, for tests that are not about the log."""
    return redis_url(name)
