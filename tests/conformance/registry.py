"""The connectors that the suite runs over, one line each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pytest

from conformance.adapters import clickhouse, files, jdbc, mysql, postgres
from conformance.protocols import Sink, Source


@dataclass(frozen=True)
class Connector[T]:
    """`adapter` is a generator like a pytest fixture: it starts a server or requests a shared one, and yields."""

    name: str
    adapter: Callable[[pytest.FixtureRequest], Iterator[T]]
    slow: bool = False


_FILES = [
    Connector("parquet_in_s3", files.make_s3_adapter("parquet")),
    Connector("csv_on_disk", files.make_local_adapter("csv")),
    Connector("jsonl_on_disk", files.make_local_adapter("jsonl"), slow=True),
    Connector("parquet_on_disk", files.make_local_adapter("parquet"), slow=True),
    Connector("csv_in_s3", files.make_s3_adapter("csv"), slow=True),
]

SOURCES: list[Connector[Source]] = [
    Connector("postgres", postgres.open_postgres),
    Connector("greenplum", postgres.open_greenplum),
    Connector("greenplum_by_copy", postgres.open_greenplum_with_copy, slow=True),
    Connector("mariadb", mysql.open_mariadb),
    Connector("mysql", mysql.open_mysql, slow=True),
    Connector("h2", jdbc.open_h2),
    Connector("derby", jdbc.open_derby, slow=True),
    Connector("avatica", jdbc.open_avatica, slow=True),
    Connector("jdbc_postgresql", jdbc.open_postgresql, slow=True),
    *_FILES,
]

SINKS: list[Connector[Sink]] = [
    Connector("postgres", postgres.open_postgres),
    Connector("greenplum", postgres.open_greenplum),
    Connector("greenplum_by_text", postgres.open_greenplum_with_text, slow=True),
    Connector("greenplum_by_copy", postgres.open_greenplum_with_copy, slow=True),
    *_FILES,
    Connector("clickhouse", clickhouse.open_clickhouse),
    Connector("clickhouse_22", clickhouse.open_clickhouse_22, slow=True),
]
