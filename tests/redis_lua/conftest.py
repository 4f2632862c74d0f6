import pytest

from tests.redis_lua.servers import Server


@pytest.fixture
def start(tmp_path):
    """Starts a server, which ends with the test."""
    started = []

    def start(**settings):
        started.append(server := Server(tmp_path / f"redis-{len(started)}", **settings))
        return server.start()

    yield start
    for server in started:
        server.stop()


@pytest.fixture
def server(start):
    return start()


@pytest.fixture
def three(start):
    return [start() for _ in range(3)]
