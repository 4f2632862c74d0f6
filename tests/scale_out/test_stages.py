"""The pipeline dies before and after its writes to Cassandra and Kafka."""

import pytest

from qim_store.testing._harness import Suite
from tests.kafka.support import drop_topics
from tests.long import LONG
from tests.pipeline.conftest import timers  # noqa: F401
from tests.pipeline.crashing import WRITES, crash_at_each_call
from tests.services.shared import kafka_url, scylla_url


class TestStages(Suite):
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def find_servers(cls):
        cls.url, cls.options = scylla_url(), {"log": kafka_url(query="replay_window=0")}

    @pytest.mark.timeout(1_800)
    @pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
    def test_a_crash_at_a_write_loses_and_repeats_nothing(self, harness, after):
        """At the first of each kind, or at every one in a long run."""
        sweep = crash_at_each_call(harness, 1, WRITES.__contains__ if LONG else None, after, WRITES)
        try:
            assert harness._runner.run(sweep) == WRITES
        finally:
            harness.close()
            drop_topics(harness._name)
