"""The servers that a benchmark runs on, each started when it is first needed."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bench.locations import DatabaseLocation, Kind, Location
from bench.persistent_servers import start_persistent_kafka, start_persistent_mariadb, start_persistent_postgres
from harness import BackgroundCommand, Cluster, Database, Greenplum, Job, Kafka, Postgres, Process, Result, Tailrace
from harness.greenplum import find_greenplum_home
from harness.mysql_database import MySqlDatabase
from harness.postgres import CAPTURE_SETTINGS
from harness.resource_usage import Command, run_measured

# Autovacuum would add the cost of one case's dead rows to another case's measurement.
_POSTGRES_SETTINGS = {"autovacuum": "off"}


class BenchmarkEnvironment:
    """Runs sources and targets as separate servers, to measure their CPU separately. Targets have fsync enabled.

    `source` is an empty database. `persistent_source` is on the same server, and keeps its tables between benchmarks.
    """

    def __init__(self, cleanup: ExitStack, binary: Path | None, baseline_binary: Path | None) -> None:
        self.cleanup = cleanup
        self._baseline_binary = baseline_binary
        self.directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tailrace-bench-")))
        self._tailrace = cleanup.enter_context(Tailrace(self.directory, binary))
        self._cluster_cleanup = cleanup.enter_context(ExitStack())

        server = cleanup.enter_context(start_persistent_postgres(_POSTGRES_SETTINGS))
        server.admin.execute("drop database if exists source")
        if not server.admin.fetch_column("select 1 from pg_database where datname = 'kept'"):
            server.create_database("kept")
        self.source = self._register_database("source", server.create_database("source"), server.process)
        self.persistent_source = self._register_database("kept", server.get_database("kept"), server.process)

    @cached_property
    def postgres(self) -> DatabaseLocation:
        server = self.cleanup.enter_context(Postgres(fsync=True, settings=_POSTGRES_SETTINGS))
        return self._register_database("postgres", server.create_database("dwh"), server.process)

    @cached_property
    def warehouse(self) -> DatabaseLocation:
        if not find_greenplum_home():
            return self.postgres
        server = self.cleanup.enter_context(Greenplum(fsync=True))
        location = self._register_database(
            "greenplum", server.create_database("dwh"), server.coordinator, server.segments
        )
        # By default, Greenplum analyzes a table after its first INSERT and plans each INSERT with the slower GPORCA.
        peer = location.database.create_role("peer", "superuser")
        location.database.execute("alter role peer set gp_autostats_mode = none; alter role peer set optimizer = off")
        return replace(location, url=peer.url)

    @contextmanager
    def drop_extension(self) -> Iterator[None]:
        """Drops the warehouse's extension until the block exits."""
        self.warehouse.database.execute("drop extension tailrace")
        try:
            yield
        finally:
            self.warehouse.database.execute("create extension tailrace")

    @contextmanager
    def start_capture_source(self) -> Iterator[DatabaseLocation]:
        """Yields an empty database on a new server with logical decoding, so that no scenario reads another's WAL."""
        # Only flushed WAL is decoded, and the workloads commit asynchronously.
        settings = {**_POSTGRES_SETTINGS, **CAPTURE_SETTINGS, "wal_writer_delay": "10ms"}
        with Postgres(fsync=True, settings=settings) as server:
            yield self._register_database("captured", server.create_database("captured"), server.process)

    @cached_property
    def mariadb(self) -> tuple[Location, MySqlDatabase]:
        server = self.cleanup.enter_context(start_persistent_mariadb())
        server.admin.execute("create database if not exists kept")
        database = replace(server.admin, database="kept")
        self.connect("mariadb", database.url)
        return Location(kind="MariaDB", name="mariadb", url=database.url, server=server.process), database

    @cached_property
    def kafka(self) -> Kafka:
        broker = self.cleanup.enter_context(start_persistent_kafka())
        self.connect("bus", broker.url)
        return broker

    @cached_property
    def cluster(self) -> Cluster:
        return self._cluster_cleanup.enter_context(Cluster(self._tailrace, workers=1))

    def list_cluster_nodes(self) -> list[Process]:
        return [*self.cluster.coordinators, *self.cluster.workers]

    def create_file_location(self, name: str, path: Path) -> Location:
        self.connect(name, path.as_uri())
        return Location(kind="files", name=name, url=str(path))

    def connect(self, name: str, connection: str | Mapping[str, Any]) -> None:
        if self._tailrace.connections.get(name) != connection:
            self._tailrace.connections[name] = connection
            # A worker reads its connections when it starts.
            self._cluster_cleanup.close()
            vars(self).pop("cluster", None)

    def create_tailrace(self) -> Tailrace:
        """Returns a `Tailrace` that has no connections."""
        return Tailrace(Path(tempfile.mkdtemp(dir=self.directory)), self._tailrace.binary)

    def start_run(self, job: Job, *arguments: str) -> BackgroundCommand:
        return self._tailrace.start_run(job, *arguments)

    def build_tailrace_command(
        self, subcommand: str, job: Job, *arguments: str, cluster: Cluster | None = None
    ) -> Command:
        file = self._tailrace.write_job_file(job)
        if subcommand == "submit":
            options = ["--wait", "--coordinator", (cluster or self.cluster).url]
            return self._tailrace.build_command_line(subcommand, file, *arguments, *options, connections=False)
        return self._tailrace.build_command_line(subcommand, file, *arguments)

    def build_baseline_command(self, job: Mapping[str, Any], *arguments: str) -> Command:
        """Returns `run` with the baseline binary."""
        tailrace = Tailrace(Path(tempfile.mkdtemp(dir=self.directory)), self._baseline_binary)
        tailrace.connections = dict(self._tailrace.connections)
        url = tailrace.connections[job["target"]]
        if isinstance(url, str) and url.startswith("postgres://"):
            # An older binary may be unable to read the ledger that a newer one has written.
            tailrace.connections[job["target"]] = {"url": url, "ledger_schema": "tailrace_baseline"}
        return tailrace.build_command_line("run", tailrace.write_job_file(job), *arguments)

    def build_script_command(self, lines: Sequence[str]) -> Command:
        file = self.directory / "script.sh"
        file.write_text("\n".join(lines) + "\n")
        return ["bash", "-e", "-o", "pipefail", file]

    def run_untimed(self, command: Command) -> Result:
        return run_measured(command, self.directory).result.expect()

    def _register_database(
        self, name: str, database: Database, server: Process, segments: Sequence[Process] = ()
    ) -> DatabaseLocation:
        self.connect(name, database.url)
        kind: Kind = "Greenplum" if segments else "PostgreSQL"
        return DatabaseLocation(
            kind=kind, name=name, url=database.url, database=database, server=server, segments=segments
        )
