"""Load targets. Each is reset before a measurement and checked after it."""

import itertools
import shutil
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
from pyarrow import compute, dataset, parquet

from bench.benchmark_case import WrongResultError, expect_equal
from bench.environment import BenchmarkEnvironment
from bench.locations import DatabaseLocation, Location
from bench.peers.pipes import build_pipe_script
from bench.sources import LINEITEM_KEY, Source, create_postgres_source, generate_parquet_file
from bench.table import Table, compute_digest, get_column_types

_COLUMN_STORE = "with (appendonly=true, orientation=column, compresstype=zstd, compresslevel=1)"
_TABLE_COUNTER = itertools.count(1)


class Sink(ABC):
    """`name` is a table or a directory at `location`. `keys` are the job entry keys needed to write to it."""

    location: Location
    name: str
    keys: dict[str, Any]
    has_old_rows = False

    @abstractmethod
    def prepare(self) -> None: ...

    @abstractmethod
    def check(self) -> None: ...


class EmptyTable(Sink):
    """A new table, which all the tools share, so that they write the same layout."""

    location: DatabaseLocation

    def __init__(self, location: DatabaseLocation, table: Table, *, column_store: bool = True) -> None:
        self.location, self.keys = location, {}
        # If the name were reused, the ledger would treat another source's types as a schema change and widen the
        # columns.
        self.name = f"{table.qualified_name}_copy_{next(_TABLE_COUNTER)}"
        self._table = table
        layout = f"{_COLUMN_STORE if column_store else ''} distributed by ({table.key})" if location.segments else ""
        location.database.execute(f"create table {self.name} ({table.definition}) {layout}")

    def prepare(self) -> None:
        self.location.database.execute(f"truncate {self.name}")

    def check(self) -> None:
        database = self.location.database
        expect_equal(f"the types of {self.name}", get_column_types(database, self.name), self._table.types)
        expect_equal(self.name, compute_digest(database, self.name), (self._table.rows, self._table.digest))


class FullTable(EmptyTable):
    """A table that already has the source's rows except for one key, so that a load that writes nothing fails its
    check.
    """

    has_old_rows = True

    def __init__(
        self,
        environment: BenchmarkEnvironment,
        location: DatabaseLocation,
        source: Source,
        *,
        column_store: bool = True,
    ) -> None:
        super().__init__(location, source.table, column_store=column_store)
        self._environment, self._source = environment, source
        self._is_column_store = column_store and bool(location.segments)
        self._is_checked = False

    def fill(self) -> None:
        """Copies the source's rows into the table, unless the previous load passed its check."""
        if not self._is_checked:
            line = build_pipe_script(
                self._source.location, self._source.name, self.location, self.name, first=[f"truncate {self.name}"]
            )
            self._environment.run_untimed(self._environment.build_script_command([line]))
        self._is_checked = False

    def prepare(self) -> None:
        # Greenplum's VACUUM must copy a column store's new rows if they share a file with the old ones, as they do on
        # every other reload. So each case starts from one load into an empty table, after which they do.
        self._is_checked &= not self._is_column_store
        self.fill()
        database, first_key_clause = (
            self.location.database,
            f"from {self.name} where {self._table.key} = {self._table.bounds[0]}",
        )
        # Greenplum 6 vacuums no file of a column store that only COPY has written to.
        database.execute(f"insert into {self.name} select * {first_key_clause}; delete {first_key_clause}")
        # Removes the previous case's dead rows before the measurement.
        database.execute(f"vacuum {self.name}")
        self._prepared_bytes = self._get_stored_bytes()

    def check(self) -> None:
        super().check()
        if self._is_column_store and self._get_stored_bytes() > 1.5 * self._prepared_bytes:
            raise WrongResultError(f"{self.name} still stores its replaced rows")
        self._is_checked = True

    def _get_stored_bytes(self) -> int:
        return int(self.location.database.fetch_value("select pg_relation_size(%s::regclass)", [self.name]))


class FileSink(Sink):
    """A directory of lineitem files."""

    def __init__(
        self, environment: BenchmarkEnvironment, rows: int, file_format: Literal["parquet", "arrow"] = "parquet"
    ) -> None:
        self._root = environment.directory / "lake"
        self._root.mkdir(exist_ok=True)
        self.location, self.keys = environment.create_file_location("lake", self._root), {"format": file_format}
        self.name = create_postgres_source(environment, rows).table.name
        self._expected = generate_parquet_file(environment, rows)

    def prepare(self) -> None:
        shutil.rmtree(self._root)
        self._root.mkdir()

    def check(self) -> None:
        expect_lineitem(dataset.dataset(self._root / self.name, format=self.keys["format"]).to_table(), self._expected)


def expect_lineitem(actual: pa.Table, file: Path) -> None:
    """Tools differ in a decimal's precision, and in whether they keep the padding of `char(n)`."""
    expected = parquet.read_table(file)
    expect_equal("columns and rows", (actual.column_names, len(actual)), (expected.column_names, len(expected)))
    order = compute.sort_indices(actual, [(name, "ascending") for name in LINEITEM_KEY])
    for name, values in zip(expected.column_names, expected.columns, strict=True):
        column = actual[name].cast(values.type).take(order)
        if name in ("l_shipinstruct", "l_shipmode"):
            column = compute.ascii_rtrim_whitespace(column)
        if not column.equals(values):
            raise WrongResultError(f"{name} differs from the source's")
