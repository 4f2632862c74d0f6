"""Real Apache Cassandra nodes on the loopback interface."""

import json
import socket
import time
from contextlib import contextmanager

from cassandra.cluster import EXEC_PROFILE_DEFAULT, Cluster, ExecutionProfile
from cassandra.policies import WhiteListRoundRobinPolicy

from tests.redis_lua.servers import free_port
from tests.services import jars
from tests.services.jvm import JavaServer

_EXPORTS = [
    "java.base/jdk.internal.misc",
    "java.base/java.lang.ref",
    "java.rmi/sun.rmi.registry",
    "java.rmi/sun.rmi.server",
    "java.management.rmi/com.sun.jmx.remote.internal.rmi",
    "java.management/com.sun.jmx.remote.security",
    "java.sql/java.sql",
    "jdk.unsupported/sun.misc",
]
_OPENS = [
    *(f"java.base/java.{name}" for name in ("io", "nio", "util", "lang")),
    *(f"java.base/java.lang.{name}" for name in ("module", "reflect")),
    *(f"java.base/jdk.internal.{name}" for name in ("loader", "ref", "reflect", "math", "module")),
    "java.base/jdk.internal.util.jar",
    "java.base/sun.nio.ch",
    "jdk.management/com.sun.management.internal",
]
_LOGBACK = """<configuration>
  <appender name="out" class="ch.qos.logback.core.ConsoleAppender">
    <encoder><pattern>%date %level %logger{0} %msg%n</pattern></encoder>
  </appender>
  <root level="INFO"><appender-ref ref="out"/></root>
</configuration>"""


class Cassandra(JavaServer):
    """Settings are cassandra.yaml's."""

    name = "cassandra"

    def __init__(self, directory, *, host="127.0.0.1", ports=None, brief=True, **settings):
        super().__init__(directory, brief=brief)
        self.host = host
        self.port, storage_port = ports or (free_port(), free_port())
        self.settings = {
            "cluster_name": "qim",
            "partitioner": "org.apache.cassandra.dht.Murmur3Partitioner",
            "endpoint_snitch": "SimpleSnitch",
            "commitlog_sync": "batch",
            "listen_address": host,
            "rpc_address": host,
            "storage_port": storage_port,
            "native_transport_port": self.port,
            "start_native_transport": True,
            "num_tokens": 1,
            "auto_snapshot": False,
            "auto_bootstrap": False,
            "paxos_variant": "v2",
            "seed_provider": [
                {
                    "class_name": "org.apache.cassandra.locator.SimpleSeedProvider",
                    "parameters": [{"seeds": f"127.0.0.1:{storage_port}"}],
                }
            ],
            **settings,
        }

    @property
    def address(self):
        return f"{self.host}:{self.port}"

    def arguments(self):
        config, logback = self.directory / "cassandra.yaml", self.directory / "logback.xml"
        config.write_text(json.dumps(self.settings))  # JSON is YAML
        logback.write_text(_LOGBACK)
        properties = {
            "cassandra-foreground": "yes",
            "cassandra.config": config.as_uri(),
            "cassandra.storagedir": self.data,
            "cassandra.skip_wait_for_gossip_to_settle": 0,
            "cassandra.ring_delay_ms": 1_000,
            "cassandra.superuser_setup_delay_ms": 0,
            "logback.configurationFile": logback,
            "jdk.attach.allowAttachSelf": "true",
            "io.netty.tryReflectionSetAccessible": "true",
        }
        return [
            "-Xms1g",
            "-Xmx2g",
            f"-javaagent:{next(jars.library(self.name).glob('jamm-*.jar'))}",
            *(f"--add-exports={name}=ALL-UNNAMED" for name in _EXPORTS),
            *(f"--add-opens={name}=ALL-UNNAMED" for name in _OPENS),
            *(f"-D{name}={value}" for name, value in properties.items()),
            "org.apache.cassandra.service.CassandraDaemon",
        ]

    def answers(self):
        options = bytes([4, 0, 0, 0, 5, 0, 0, 0, 0])  # the one request that needs no login
        try:
            with socket.create_connection((self.host, self.port), timeout=5) as connection:
                connection.sendall(options)
                return bool(connection.recv(9))
        except OSError:
            return False


@contextmanager
def ring(directory, count, **settings):
    """Nodes on 127.0.0.1, 127.0.0.2 and so on, with an equal share of the tokens each."""
    ports = free_port(), free_port()
    nodes = [
        Cassandra(
            directory / f"cassandra-{number}",
            host=f"127.0.0.{number + 1}",
            ports=ports,
            initial_token=str(2**64 * number // count - 2**63 + 1),
            **settings,
        )
        for number in range(count)
    ]
    try:
        for node in nodes:
            node.start()
        for node in nodes:
            _wait_for_peers(node, count - 1)
        yield nodes
    finally:
        for node in nodes:
            node.stop()


def _wait_for_peers(node, count):
    """A node answers before it has heard of the others."""
    only_it = ExecutionProfile(WhiteListRoundRobinPolicy([node.host]))
    profiles = {EXEC_PROFILE_DEFAULT: only_it}
    with Cluster(
        [node.host], node.port, protocol_version=4, execution_profiles=profiles
    ) as cluster:
        session, deadline = cluster.connect(), time.monotonic() + 120
        while (
            sum(bool(row.tokens) for row in session.execute("SELECT tokens FROM system.peers"))
            < count
        ):
            assert time.monotonic() < deadline, "the nodes did not find each other"
            time.sleep(0.2)
