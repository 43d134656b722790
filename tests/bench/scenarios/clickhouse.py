import shlex
from dataclasses import replace
from functools import cache
from urllib.parse import urlencode

import pyarrow as pa
from pyarrow import parquet

from bench.environment import BenchmarkEnvironment
from bench.loads import Load, build_case
from bench.locations import Location
from bench.peers.pipes import build_psql_command
from bench.runner import Runner
from bench.sinks import Sink, expect_lineitem
from bench.sources import LINEITEM_KEY, create_postgres_source, generate_parquet_file
from harness.clickhouse import ClickHouse
from harness.clickhouse_database import PASSWORD, USER, ClickHouseDatabase
from harness.ports import HOST
from harness.resource_usage import Command

_TYPES = {"bigint": "Int64", "integer": "Int32", "numeric(15,2)": "Decimal(15,2)", "date": "Date32"}


def benchmark_clickhouse(runner: Runner) -> None:
    """lineitem into ClickHouse (chdb, whose HTTP front takes a whole body first), versus psql into curl."""
    environment = runner.environment
    source, sink = create_postgres_source(environment, runner.rows), _MergeTree(environment, runner.rows)
    load = Load(source, sink)

    def prepare_pipe() -> Command:
        sink.prepare()
        parameters = urlencode({"query": f"INSERT INTO {sink.name} FORMAT TabSeparated"})
        url = f"http://{HOST}:{sink.database.port}/?{parameters}"
        curl = ["curl", "-fsS", "--noproxy", "*", "-u", f"{USER}:{PASSWORD}", "-X", "POST", "-T", "-", url]
        return environment.build_script_command(
            [f"{build_psql_command(source.location, f'copy {source.name} to stdout')} | {shlex.join(curl)}"]
        )

    cases = [build_case(environment, tool, load) for tool in ("run", "submit")]
    cases.append(replace(build_case(environment, "psql", load), prepare=prepare_pipe))
    runner.compare(f"lineitem: {source.table.rows:,} rows", source.location, sink.location, cases)


class _MergeTree(Sink):
    def __init__(self, environment: BenchmarkEnvironment, rows: int) -> None:
        self.location, self.database = _start_server(environment)
        table = create_postgres_source(environment, rows).table
        self.name, self.keys = self.database.qualify_table(table.name), {}
        self._expected = generate_parquet_file(environment, rows)
        columns = ", ".join(f"{name} {_TYPES.get(column_type, 'String')}" for name, column_type in table.types.items())
        self.database.create_table(f"{self.name} ({columns})", f"MergeTree ORDER BY ({', '.join(LINEITEM_KEY)})")

    def prepare(self) -> None:
        self.database.execute(f"TRUNCATE TABLE {self.name}")

    def check(self) -> None:
        content = self.database.post(f"SELECT * FROM {self.name} FORMAT Parquet")
        # Truncates the table, so that background merges do not run during the next comparison.
        self.prepare()
        expect_lineitem(parquet.read_table(pa.BufferReader(content)), self._expected)


@cache
def _start_server(environment: BenchmarkEnvironment) -> tuple[Location, ClickHouseDatabase]:
    server = environment.cleanup.enter_context(ClickHouse())
    database = server.create_database("marts")
    environment.connect("clickhouse", database.url)
    return Location(kind="ClickHouse", name="clickhouse", url=database.url, server=server.process), database
