"""The databases, directories and topic of one scenario.

Their names are fixed, because a job's fingerprint covers the names in the job.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from confluent_kafka import TopicCollection

from harness import Cluster, Database, Etcd, MySqlDatabase, Postgres, Tailrace, Topic
from harness.clickhouse_database import ClickHouseDatabase
from harness.jdbc import build_jdbc_connection

ETCD_PREFIX = "/compatibility"
CLICKHOUSE_DATABASES = ("marts", "tailrace")
SOURCE_FILE_TIME = datetime(2024, 1, 1, tzinfo=UTC).timestamp()


def create_idle_postgres() -> Postgres:
    """Returns a server for the source database only.

    A cursor's checkpoint lists the source's open transactions. Those include any backend that is starting, whatever its
    database, such as a connection to the warehouse or an autovacuum worker.
    """
    return Postgres(settings={"autovacuum": "off"})


class Environment:
    """Creates each resource on first use, adds it to the connections of `tailrace`, and removes it on exit.

    `get_server` returns a running server by the name of its pytest fixture. `warehouse_server` is such a name.
    """

    def __init__(
        self, tailrace: Tailrace, get_server: Callable[[str], Any], warehouse_server: str = "postgres"
    ) -> None:
        self.tailrace = tailrace
        self._get_server = get_server
        self._warehouse_server = warehouse_server
        self._cleanup = ExitStack()

    def has_resource(self, name: str) -> bool:
        """Whether the property `name` has been used."""
        return name in vars(self)

    def create_resources(self, *names: str) -> None:
        for name in names:
            getattr(self, name)

    @cached_property
    def postgres_source(self) -> Database:
        database = self._create_database("idle_postgres", "compatibility_source")
        self.tailrace.connections["source"] = database.url
        return database

    @cached_property
    def jdbc_source(self) -> Database:
        """`postgres_source`, read through its JDBC driver. Each connection is a JVM, so there is only one."""
        self.tailrace.connections["jdbc"] = {**build_jdbc_connection(self.postgres_source), "max_connections": 1}
        return self.postgres_source

    @cached_property
    def mysql_source(self) -> MySqlDatabase:
        server = self._get_server("mariadb")
        database: MySqlDatabase = server.create_database("shop")
        self._cleanup.callback(server.admin.execute, "drop database shop")
        self.tailrace.connections["mysql"] = database.url
        return database

    @cached_property
    def topic(self) -> Topic:
        server = self._get_server("kafka")
        topic: Topic = server.create_topic("compatibility_events", partitions=2)
        self._cleanup.callback(topic.delete)
        self.tailrace.connections["bus"] = server.url
        return topic

    @cached_property
    def landing(self) -> Path:
        """The directory of source files."""
        return self._create_directory("landing")

    @cached_property
    def warehouse(self) -> Database:
        database = self._create_database(self._warehouse_server, "compatibility_dwh")
        # Restored records are up to two days old, and must not be collected before a test has used them.
        self.tailrace.connections["dwh"] = {"url": database.url, "keep_scratch": "7d"}
        return database

    @cached_property
    def clickhouse(self) -> ClickHouseDatabase:
        database: ClickHouseDatabase = self._get_server("clickhouse").create_database("marts")
        for name in CLICKHOUSE_DATABASES:
            self._cleanup.callback(database.post, f"DROP DATABASE IF EXISTS {name} SYNC")
        self.tailrace.connections["marts"] = database.url
        return database

    @cached_property
    def lake(self) -> Path:
        """The directory of exported files."""
        return self._create_directory("lake")

    @cached_property
    def etcd(self) -> Etcd:
        server: Etcd = self._get_server("etcd")
        self._cleanup.callback(server.run_etcdctl, "del", "--prefix", ETCD_PREFIX)
        return server

    def create_cluster(self) -> Cluster:
        """One coordinator and no worker, to be entered with `with`."""
        cluster = Cluster(self.tailrace, etcd=self.etcd, workers=0)
        cluster.prefix = ETCD_PREFIX
        return cluster

    def write_source_file(self, name: str, content: str | bytes) -> None:
        file = self.landing / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        os.utime(file, (SOURCE_FILE_TIME, SOURCE_FILE_TIME))

    def get_topic_id(self) -> str:
        """In the ledger's notation."""
        descriptions = self._get_server("kafka").admin.describe_topics(TopicCollection([self.topic.name]))
        topic_id = descriptions[self.topic.name].result(60).topic_id
        halves = [topic_id.get_most_significant_bits(), topic_id.get_least_significant_bits()]
        return "".join(f"{half % 2**64:016x}" for half in halves)

    def _create_database(self, server_name: str, name: str) -> Database:
        server = self._get_server(server_name)
        database: Database = server.create_database(name)
        self._cleanup.callback(server.admin.execute, f"drop database {name}")
        self._cleanup.callback(database.terminate_other_sessions)
        return database

    def _create_directory(self, name: str) -> Path:
        directory = self.tailrace.directory / name
        directory.mkdir()
        self.tailrace.connections[name] = directory.as_uri()
        return directory

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.tailrace.kill_all()
        self._cleanup.close()
