"""A temporary Apache Kafka broker that is its own KRaft controller."""

import base64
import logging
import os
import struct
import uuid
from collections.abc import Mapping
from typing import Any

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from harness.certificates import Certificates
from harness.kafka_jars import fetch_kafka_jars
from harness.kafka_topic import Topic
from harness.ports import HOST, allocate_port, is_listening
from harness.process import Process
from harness.server import ProcessServer

VERSION = "4.4.0"

_SETTINGS = {
    "node.id": 1,
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "auto.create.topics.enable": "false",
    "offsets.topic.num.partitions": 1,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
    # Tests set arbitrary message timestamps.
    "log.retention.ms": -1,
    "log.message.timestamp.after.max.ms": 2**63 - 1,
    "message.max.bytes": 16 << 20,
    "log.cleaner.backoff.ms": 100,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "log.index.size.max.bytes": 1 << 20,
    # A killed broker can register again only after its previous session expires.
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 5000,
    "controlled.shutdown.enable": "false",
}
_FAST_STARTUP_OPTIONS = ["-Xmx384m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]
_THROUGHPUT_OPTIONS = ["-Xmx1g"]
_LOGGING = ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-Dorg.slf4j.simpleLogger.showDateTime=true"]


class Kafka(ProcessServer):
    """`url` needs no authentication. `tls` adds three `ports`, and users other than `USER` then need ACLs.

    "SSL" requires a client certificate. "SASL_SSL" and "SASL_PLAINTEXT" accept `USER` and `PASSWORD` by PLAIN or SCRAM.
    `optimize_throughput` enables the optimizing JIT compiler for benchmarks, which slows start-up.
    """

    USER = "loader"
    PASSWORD = "s3cret/p@ss"

    def __init__(
        self,
        *,
        tls: Certificates | None = None,
        settings: Mapping[str, object] | None = None,
        optimize_throughput: bool = False,
        version: str = VERSION,
    ) -> None:
        jars = fetch_kafka_jars(version)
        super().__init__()
        self.ports = {
            name: allocate_port() for name in ["PLAINTEXT", *(["SSL", "SASL_SSL", "SASL_PLAINTEXT"] * bool(tls))]
        }
        self.port = self.ports["PLAINTEXT"]
        self.address = f"{HOST}:{self.port}"
        self.url = f"kafka://{self.address}"
        self._tls = tls
        self._settings = dict(settings or {})
        self._file = self.directory / "server.properties"
        self._java = [
            "java",
            *(_THROUGHPUT_OPTIONS if optimize_throughput else _FAST_STARTUP_OPTIONS),
            *_LOGGING,
            "-cp",
            f"{jars}/*",
        ]
        # The codecs extract native libraries into java.io.tmpdir, and a killed broker does not delete them.
        self._java += [f"-Djava.io.tmpdir={self.directory}", "-Djava.net.preferIPv4Stack=true"]
        self._admin: AdminClient | None = None
        self.process = Process([*self._java, "kafka.Kafka", self._file], self.directory / "kafka.log")

    def _set_up(self) -> None:
        settings = _SETTINGS | self._build_listener_settings() | self._build_security_settings() | self._settings
        self._file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        command = [*self._java, "kafka.tools.StorageTool", "format", f"--cluster-id={cluster_id}"]
        for mechanism in ("SCRAM-SHA-256", "SCRAM-SHA-512") if self._tls else ():
            command += ["--add-scram", f"{mechanism}=[name={self.USER},password={self.PASSWORD}]"]
        Process([*command, f"--config={self._file}"], self.directory / "format.log").run_to_success()
        self.start()

    def _build_listener_settings(self) -> dict[str, object]:
        controller = f"{HOST}:{allocate_port()}"
        listeners = ",".join(f"{name}://{HOST}:{port}" for name, port in self.ports.items())
        protocols = ",".join(f"{name}:{name}" for name in self.ports)
        return {
            "listeners": f"{listeners},CONTROLLER://{controller}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": f"{protocols},CONTROLLER:PLAINTEXT",
            "controller.quorum.voters": f"1@{controller}",
            "log.dirs": self.directory / "data",
        }

    def _build_security_settings(self) -> dict[str, object]:
        if not self._tls:
            return {}
        keystore = self.directory / "server.pem"
        keystore.write_text(self._tls.server.key.read_text() + self._tls.server.certificate.read_text())
        settings: dict[str, object] = {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keystore,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self._tls.ca,
            "listener.name.ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": f"User:ANONYMOUS;User:CN=client;User:{self.USER}",
        }
        modules = "org.apache.kafka.common.security"
        logins = {
            "plain": f'{modules}.plain.PlainLoginModule required user_{self.USER}="{self.PASSWORD}";',
            "scram-sha-256": f"{modules}.scram.ScramLoginModule required;",
            "scram-sha-512": f"{modules}.scram.ScramLoginModule required;",
        }
        for listener in ("sasl_ssl", "sasl_plaintext"):
            settings |= {f"listener.name.{listener}.{name}.sasl.jaas.config": login for name, login in logins.items()}
        return settings

    def start(self) -> None:
        self.process.start()
        self.process.wait_for(self._leads_every_partition, "Kafka to lead every partition", timeout=120)

    def _leads_every_partition(self) -> bool:
        if not is_listening(self.port):
            return False
        try:
            metadata = self.admin.list_topics(timeout=2)
        except KafkaException:
            return False
        partitions = [partition for topic in metadata.topics.values() for partition in topic.partitions.values()]
        return bool(metadata.brokers) and all(partition.leader == 1 for partition in partitions)

    def __exit__(self, *_: object) -> None:
        # A client that outlived the broker would keep reconnecting to its port.
        self._admin = None
        super().__exit__()

    @property
    def client_settings(self) -> dict[str, Any]:
        """Settings for a confluent-kafka client with full privileges."""
        return {
            "bootstrap.servers": self.address,
            "reconnect.backoff.max.ms": 200,
            "retry.backoff.ms": 20,
            "log_level": 0,
            "logger": logging.getLogger("harness.kafka"),
        }

    @property
    def admin(self) -> AdminClient:
        if self._admin is None:
            self._admin = AdminClient(self.client_settings)
        return self._admin

    def create_topic(self, name: str, partitions: int = 1, config: Mapping[str, str] | None = None) -> Topic:
        topic = Topic(self.admin, self.client_settings, name)
        topic.create(partitions, config)
        return topic

    def truncate_logs(self, end_offsets: Mapping[tuple[str, int], int]) -> None:
        """Crashes the broker, cuts the log of each (topic, partition) at its offset, and starts the broker again.

        As after an unclean election, the leader then has a new epoch and assigns the lost offsets to other messages.
        Each offset must be where a record batch starts.
        """
        self.kill()
        try:
            for (topic, partition), end_offset in end_offsets.items():
                (segment,) = self.directory.glob(f"data/{topic}-{partition}/*.log")
                os.truncate(segment, _find_batch(segment.read_bytes(), end_offset))
        finally:
            self.start()


def _find_batch(segment: bytes, offset: int) -> int:
    """Returns the byte index of the record batch that starts at `offset`."""
    index = 0
    while index < len(segment):
        base_offset, batch_length = struct.unpack_from(">qi", segment, index)
        if base_offset == offset:
            return index
        index += struct.calcsize(">qi") + batch_length
    raise ValueError(f"no record batch starts at offset {offset}")
