from datetime import timedelta

import pytest

from qim_store._write import archiver
from tests.conformance.support import ABOVE_THE_CONTRACTS, BIG_GROUPS, Configuration
from tests.kafka.support import drop_topics
from tests.long import LONG
from tests.redis_lua.servers import running, url_of
from tests.scylla.support import empty_if_crowded, forget_store, new_keyspace
from tests.services.shared import kafka_url, scylla_url, scylla_url_of


class WithKafka(Configuration):
    """The servers are shared, so the tests that restore a copy are in tests/scale_out."""

    __test__ = False
    model_runs = 15 if LONG else 2  # the first history that Hypothesis tries is trivial

    @pytest.fixture(scope="class")
    @classmethod
    def own_keyspace(cls):
        """For a long run. An audit scans whole tables, so other tests' rows would slow each one."""
        if not LONG:
            yield None
            return
        with new_keyspace() as (_, session), pytest.MonkeyPatch.context() as patch:
            patch.setenv("QIM_TEST_SCYLLA_URL", scylla_url_of(session.keyspace))
            yield session

    @pytest.fixture(autouse=True)
    def clean_up(self, own_keyspace, harness):
        yield
        harness.close()
        for each in harness, *harness._siblings:
            drop_topics(each._name)
        if own_keyspace is not None:
            empty_if_crowded(own_keyspace)

    def wipe(self, path, name):
        drop_topics(name)
        forget_store(scylla_url(name))


class TestCassandraAndKafka(WithKafka):
    __test__ = True
    model_seed = 9
    model_stores_snapshots = LONG
    long_only = (
        *BIG_GROUPS,
        "agree[",
        "thousands_of_conversations",
        "reconnecting_without_news",
        *("_snapshot", "snapshots test_a_mention", "snapshots test_a_list", "test_pieces_"),
        "contracts.log",  # tests/kafka runs it
        "mailbox_arguments",
        "bad_input",
        "messenger.limits",
        "messenger.results",
        "messenger.sending",
        *ABOVE_THE_CONTRACTS,
        *(f"messenger.{name}" for name in ("ordering", "handles", "waiting", "policies")),
        *(f"messenger.{name}" for name in ("streams", "hiding", "threads", "user_export")),
        *(f"messenger.{name}" for name in ("revisions", "unread", "visibility", "deletion")),
        *(f"messenger.{name}" for name in ("groups", "paging", "tenants", "lanes", "ids")),
    )

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def find_servers(cls, own_keyspace):
        cls.url, cls.options = scylla_url(), {"log": kafka_url(), "shards": 2}


class TestRedisKafkaAndArchive(WithKafka):
    __test__ = True
    model_seed = 10
    # These are not about the archive, and test_redis.py or the class above runs each.
    long_only = (
        "contracts.mailbox",
        "contracts.log",
        "registry",
        "sessions",
        "materializer",
        "agree[",
        "messenger.snapshots",
        "bad_input",
        *(f"messenger.{name}" for name in ("cursors", "delivery", "groups", "handles", "lanes")),
        *(f"messenger.{name}" for name in ("limits", "ordering", "results", "sending", "waiting")),
        *(f"messenger.{name}" for name in ("crowds", "retries", "unread", "inline", "model")),
        *(f"messenger.{name}" for name in ("visibility", "streams", "user_export", "hiding")),
        *(f"messenger.{name}" for name in ("ids", "tenants", "threads", "changes")),
        *ABOVE_THE_CONTRACTS,
        "from_a_snapshot",
    )

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def start_servers(cls, own_keyspace, tmp_path_factory):
        """Messages leave Redis at once, so that reads meet them in either tier and in between."""
        with running(tmp_path_factory.mktemp("redis"), 1) as cls.servers:
            cls.url = url_of(cls.servers, "prefix={name}")
            cls.options = {"log": kafka_url(), "archive": scylla_url(), "shards": 2}
            cls.options["archive_after"] = timedelta(0)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(archiver, "DROP_EVERY_S", 0.02)
                yield

    def teardown_method(self):
        self.servers[0].command("FLUSHALL")

    def wipe(self, path, name):
        super().wipe(path, name)
        self.servers[0].command("FLUSHALL")
