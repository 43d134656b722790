"""Source servers whose data stays in the cache between benchmarks, so that each table or topic is generated once."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import Kafka, Postgres
from harness.cache import CACHE
from harness.kafka import VERSION as KAFKA_VERSION
from harness.mysql import MariaDb
from harness.postmaster import Settings
from harness.server import Server


class _Postgres(Postgres):
    def _create_data(self) -> None:
        if not self.process.data.exists():
            super()._create_data()


class _MariaDb(MariaDb):
    def _create_data(self) -> None:
        if not (self.directory / "data").exists():
            super()._create_data()


class _Kafka(Kafka):
    """Kafka's storage tool refuses existing data, so the cached data replaces the directory that it has formatted."""

    def _set_up(self) -> None:
        if (self.directory / "data").exists():
            (self.directory / "data").rename(self.directory / "cached")
        super()._set_up()

    def start(self) -> None:
        if (self.directory / "cached").exists():
            shutil.rmtree(self.directory / "data")
            (self.directory / "cached").rename(self.directory / "data")
        super().start()


@contextmanager
def start_persistent_postgres(settings: Settings) -> Iterator[Postgres]:
    # With `wal_level = minimal`, a table that is created and filled in one transaction bypasses the WAL.
    server = _Postgres(fsync=True, settings={**settings, "wal_level": "minimal", "max_wal_senders": 0})
    with _run_with_cached_data(server, server.process.data, f"postgres-{server.process.home.name}"):
        yield server


@contextmanager
def start_persistent_mariadb() -> Iterator[MariaDb]:
    server = _MariaDb(settings={"innodb-buffer-pool-size": "2G"})
    with _run_with_cached_data(server, server.directory / "data", "mariadb"):
        yield server


@contextmanager
def start_persistent_kafka() -> Iterator[Kafka]:
    server = _Kafka(optimize_throughput=True)
    with _run_with_cached_data(server, server.directory / "data", f"kafka-{KAFKA_VERSION}"):
        yield server


@contextmanager
def _run_with_cached_data(server: Server, data_directory: Path, name: str) -> Iterator[None]:
    """Moves the data directory out of the cache while the server runs.

    A concurrent benchmark, or one that starts after a crash, therefore generates new data.
    """
    cache_directory = CACHE / "bench" / name
    cache_directory.parent.mkdir(parents=True, exist_ok=True)
    if cache_directory.exists():
        shutil.move(cache_directory, data_directory)
    with server:
        try:
            yield
        finally:
            server.stop()
            if not cache_directory.exists():
                shutil.move(data_directory, cache_directory)
