"""TPC-H's lineitem in each kind of source. Every copy is made once, and stays in the cache."""

import sys
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import pyarrow as pa
from pyarrow import csv, parquet

from bench.environment import BenchmarkEnvironment
from bench.locations import Location
from bench.table import Table, get_or_create_table
from harness import LINEITEM_COLUMNS, load_lineitem, mysql
from harness.cache import get_cached_directory
from harness.jdbc import build_jdbc_connection
from harness.tpch import generate_lineitem_csv

LINEITEM_KEY = ["l_orderkey", "l_linenumber"]
_ARROW_TYPES = {"bigint": pa.int64(), "integer": pa.int32(), "numeric(15,2)": pa.decimal128(15, 2), "date": pa.date32()}


@dataclass(frozen=True)
class Source:
    """`name` is a table or a file at `location`, with the rows of `table`."""

    location: Location
    name: str
    table: Table


def get_tpch_scale(rows: int) -> float:
    return float(f"{rows / 6e6:.3g}")


@cache
def create_postgres_source(environment: BenchmarkEnvironment, rows: int) -> Source:
    database, name = environment.persistent_source.database, f"lineitem_{rows}"
    create = partial(load_lineitem, database, get_tpch_scale(rows), name)
    table = get_or_create_table(database, name, "l_orderkey", LINEITEM_COLUMNS, create)
    return Source(environment.persistent_source, table.qualified_name, table)


def create_jdbc_source(environment: BenchmarkEnvironment, rows: int) -> Source:
    """The same table, which Tailrace reads with the driver that Spark uses."""
    environment.connect("bridge", build_jdbc_connection(environment.persistent_source.database))
    return replace(
        create_postgres_source(environment, rows), location=replace(environment.persistent_source, name="bridge")
    )


@cache
def create_mariadb_source(environment: BenchmarkEnvironment, rows: int) -> Source:
    (location, database), table = environment.mariadb, create_postgres_source(environment, rows).table
    # Counting also fills the buffer pool.
    if table.name not in database.fetch_column("show tables") or database.count_rows(table.name) != table.rows:
        print(f"==> Generating {table.name} in MariaDB", file=sys.stderr)
        database.execute(f"drop table if exists {table.name}")
        mysql.load_lineitem(database, get_tpch_scale(rows), table.name)
    return Source(location, database.qualify_table(table.name), table)


def create_csv_source(environment: BenchmarkEnvironment, rows: int) -> Source:
    return _create_file_source(environment, rows, generate_lineitem_csv(get_tpch_scale(rows)))


def create_parquet_source(environment: BenchmarkEnvironment, rows: int) -> Source:
    return _create_file_source(environment, rows, generate_parquet_file(environment, rows))


def generate_parquet_file(environment: BenchmarkEnvironment, rows: int) -> Path:
    """Writes lineitem with pyarrow: Snappy-compressed, sorted by key, and with enough row groups for parallel reads."""
    csv_file, table = generate_lineitem_csv(get_tpch_scale(rows)), create_postgres_source(environment, rows).table

    def write(file: Path) -> None:
        types = {name: _ARROW_TYPES.get(column_type, pa.string()) for name, column_type in table.types.items()}
        content = csv.read_csv(csv_file, convert_options=csv.ConvertOptions(column_types=types))
        parquet.write_table(content, file, row_group_size=table.rows // 12 + 1)

    return get_cached_directory(f"tpch/{csv_file.stem}.parquet", write)


def _create_file_source(environment: BenchmarkEnvironment, rows: int, file: Path) -> Source:
    # Warms the page cache, so that the first case does not include disk reads.
    with file.open("rb") as content:
        while content.read(1 << 20):
            pass
    return Source(
        environment.create_file_location("tpch", file.parent),
        file.name,
        create_postgres_source(environment, rows).table,
    )
