import pytest

from qim_store.testing._contracts.log import CommitLogSuite
from tests.kafka.support import drop_topics
from tests.services.shared import kafka_url


class TestCommitLog(CommitLogSuite):
    __test__ = True
    url = "lsm://{path}"
    test_a_rolled_back_offset_gets_another_token = None  # it is in test_own_broker.py

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def find_broker(cls):
        cls.options = {"log": kafka_url(), "shards": 4}

    @pytest.fixture(autouse=True)
    def drop(self, harness):
        yield
        harness.close()
        drop_topics(harness.url.rpartition("/")[2])
