"""A real Apache Kafka broker on the loopback interface."""

import base64
import logging
import os
import socket
import subprocess

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from tests.redis_lua.servers import free_port
from tests.services.jvm import JavaServer

_QUIET = logging.Logger("kafka probe", logging.CRITICAL)


class Kafka(JavaServer):
    """`settings` are server.properties'."""

    name = "kafka"

    def __init__(self, directory, *, brief=True, settings=None):
        super().__init__(directory, brief=brief)
        self.port, controller = free_port(), f"127.0.0.1:{free_port()}"
        self.settings = {
            "node.id": 1,
            "process.roles": "broker,controller",
            "log.dirs": self.data,
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}",
            "advertised.listeners": f"PLAINTEXT://{self.address}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "log.cleaner.dedupe.buffer.size": 2 << 20,
            "log.index.size.max.bytes": 256 << 10,
            # A killed broker can't register again until its old session has run out.
            "broker.session.timeout.ms": 4_000,
            "broker.heartbeat.interval.ms": 500,
            "metadata.max.idle.interval.ms": 0,
            **(settings or {}),
        }

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def arguments(self):
        config = self.directory / "server.properties"
        config.write_text("".join(f"{name}={value}\n" for name, value in self.settings.items()))
        if not (self.data / "meta.properties").exists():
            cluster = base64.urlsafe_b64encode(b"q" + os.urandom(15)).decode().rstrip("=")
            command = self.java("kafka.tools.StorageTool", "format", "-t", cluster, "-c", config)
            subprocess.run(command, check=True, capture_output=True)
        return ["-Xms256m", "-Xmx1g", "kafka.Kafka", config]

    def answers(self):
        try:
            socket.create_connection(("127.0.0.1", self.port), timeout=1).close()
            admin = AdminClient({"bootstrap.servers": self.address}, logger=_QUIET)
            return bool(admin.list_topics(timeout=2).brokers)
        except (OSError, KafkaException):
            return False
