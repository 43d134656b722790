"""The commands that drain a replica's slot with pg_recvlogical and with Debezium."""

import hashlib
import subprocess
from pathlib import Path

from bench.capture.replica import Replica
from harness.cache import get_cached_directory
from harness.maven import fetch_maven_jars
from harness.ports import HOST
from harness.postgres import find_postgres_home
from harness.resource_usage import Command

DEBEZIUM_VERSION = "3.7.1.Final"
STARTUP_SECONDS = "start-up seconds:"

_DEBEZIUM_MODULES = ("api", "embedded", "connector-postgres")
_LOADER_SOURCE = Path(__file__).with_name("DebeziumLoader.java")
_JVM_OPTIONS = ["-Xms2g", "-Xmx4g", "-XX:+UseParallelGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]


def build_recvlogical_command(replica: Replica, end_lsn: str) -> Command:
    """Uses the pgoutput options that Tailrace uses, and discards the output."""
    return [
        find_postgres_home() / "bin/pg_recvlogical",
        *("--dbname", replica.source.url, "--slot", replica.name, "--start", "--endpos", end_lsn, "--no-loop"),
        *("--option", "proto_version=1", "--option", f"publication_names={replica.name}"),
        *("--file", "/dev/null", "--fsync-interval", "0"),
    ]


def install_debezium() -> str:
    """Fetches Debezium, compiles the loader, and returns the class path."""
    artifacts = [f"io.debezium:debezium-{module}:{DEBEZIUM_VERSION}" for module in _DEBEZIUM_MODULES]
    jars = fetch_maven_jars(f"debezium-{DEBEZIUM_VERSION}", [*artifacts, "org.slf4j:slf4j-simple:1.7.36"]) / "*"

    def compile_loader(classes: Path) -> None:
        subprocess.run(["javac", "-proc:none", "-cp", jars, "-d", classes, _LOADER_SOURCE], check=True, timeout=120)

    source_hash = hashlib.sha256(_LOADER_SOURCE.read_bytes()).hexdigest()[:12]
    return f"{get_cached_directory(f'classes-DebeziumLoader-{source_hash}', compile_loader)}:{jars}"


def build_debezium_command(replica: Replica, change_count: int, directory: Path) -> Command:
    source = replica.source.database
    target = replica.target.database
    # The role `peer` has the settings that make Greenplum's INSERT fastest.
    target_user = "peer" if target.is_greenplum else target.user
    properties = {
        "name": replica.name,
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "offset.storage.file.filename": directory / f"{replica.name}.offsets",
        "topic.prefix": replica.name,
        "database.hostname": HOST,
        "database.port": source.port,
        "database.user": source.user,
        "database.dbname": source.database,
        "database.sslmode": "disable",
        "plugin.name": "pgoutput",
        "slot.name": replica.name,
        "publication.name": replica.name,
        "publication.autocreate.mode": "disabled",
        "snapshot.mode": "no_data",
        # Settings for throughput.
        "max.batch.size": 16_384,
        "max.queue.size": 65_536,
        "poll.interval.ms": 10,
        "tombstones.on.delete": "false",
        "extended.headers.enabled": "false",
        "statistics.metrics.enabled": "false",
        "schema.refresh.mode": "columns_diff_exclude_unchanged_toast",
        # Read by DebeziumLoader.
        "loader.url": f"jdbc:postgresql://{HOST}:{target.port}/{target.database}?user={target_user}",
        "loader.schema": replica.name,
        "loader.change.count": change_count,
        # A small backlog also takes several batches, so that reading overlaps writing.
        "loader.batch.size": min(250_000, change_count // 4),
    }
    file = directory / "debezium.properties"
    file.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
    return ["java", *_JVM_OPTIONS, "-cp", install_debezium(), "DebeziumLoader", file]
