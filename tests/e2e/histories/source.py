"""A model of one history's source. Each method changes the model and records the SQL that does the same."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from random import Random
from typing import Any

from psycopg import sql

from e2e.histories.clock import Clock, CursorValue
from e2e.histories.configuration import Configuration, Row
from e2e.histories.entry import EXPRESSIONS, OMITTED_COLUMNS, Entry, apply_expression, format_select_list, list_filters

# Operations change the other columns only.
FIXED_COLUMNS = ("id", "shard", "day", "status", "email", "updated_at", "revision", "document")
# Makes a `document` larger than the 2 kB from which PostgreSQL stores it out of line.
_DOCUMENT_REPEAT_COUNT = 700


def format_literal(value: object) -> str:
    return sql.Literal(value).as_string().strip()


@dataclass(frozen=True)
class Statement:
    text: str
    # Whether it runs in the session of the transaction that stays open across a run.
    is_late: bool = False


@dataclass
class Table:
    name: str
    rows: list[Row] = field(default_factory=list)
    # Partition names by `shard` value.
    partitions: dict[int, str] = field(default_factory=dict)


@dataclass
class LateTransaction:
    locked_ids: set[int] = field(default_factory=set)
    # Applied to the model at the commit.
    writes: list[Callable[[], None]] = field(default_factory=list)


@dataclass(frozen=True)
class TableState:
    """The table's rows after one write."""

    rows: list[Row]
    written_ids: frozenset[int]
    # False if the transaction continues, so that no other session has seen these rows.
    is_committed: bool


@dataclass
class Changes:
    """What has happened since the last run, other than writes to rows."""

    # Columns that are new, or whose values were redefined in every row.
    columns: set[str] = field(default_factory=set)
    # The table was swapped, or truncated and refilled.
    is_table_replaced: bool = False
    # The table was swapped, or anything was redefined in or under a view or a query.
    has_opaque_change: bool = False
    is_relation_recreated: bool = False
    is_relation_renamed: bool = False


class Source:
    def __init__(self, prefix: str, configuration: Configuration, random: Random) -> None:
        self.configuration = configuration
        self.clock = Clock(is_time=configuration.has_time_cursor)
        self.columns = {"id": "bigint", "shard": "integer", "day": "integer", "status": "integer", "email": "text"}
        self.columns[configuration.cursor] = "timestamptz" if configuration.has_time_cursor else "bigint"
        self.columns |= {"amount": "integer", "quantity": "integer", "note": "text"}
        if configuration.capture_mode:
            self.columns["document"] = "text"
        # The type that each column had at its last run, also if it has been dropped since.
        self.loaded_types: dict[str, str] = {}
        self.statements: list[Statement] = []
        self.changes = Changes()
        # Since the last run.
        self.states: list[TableState] = []
        self.deleted_ids: list[int] = []
        self.transaction: LateTransaction | None = None
        self.is_writing_late = False
        # Filled tables that can be swapped in, or attached. The second has one `shard` value.
        self.replacement: Table | None = None
        self.standalone_partition: Table | None = None
        self._is_grouping_writes = False
        self._prefix = prefix
        self._numbers = itertools.count(1)

        shards = [self.allocate_unique_integer() for _ in range(2 if configuration.is_partitioned else 0)]
        self.table = self.create_table(shards)
        self.view_expression = "email"
        self.entry = Entry(
            configuration,
            relation=self.allocate_name("view") if configuration.is_view else self.table.name,
            is_qualified=random.random() < 0.5,
            expression=random.choice(list(EXPRESSIONS)) if random.random() < 0.3 else "email",
            where=random.choice(list_filters(configuration)) if random.random() < 0.3 else None,
        )
        if configuration.capture_mode:
            self.entry.expression = "email"
            self.entry.omitted_column = random.choice(OMITTED_COLUMNS) if random.random() < 0.3 else None
        self.define_view()

    @property
    def changeable_columns(self) -> list[str]:
        return [column for column in self.columns if column not in FIXED_COLUMNS]

    def select_rows(self) -> list[Row]:
        """The committed rows that the entry selects."""
        return self.entry.select_rows(apply_expression(self.table.rows, self.view_expression))

    def execute(self, text: str) -> None:
        self.statements.append(Statement(text, self.is_writing_late))

    def record_state(self, written_ids: Iterable[int] = ()) -> None:
        rows = [dict(row) for row in self.table.rows]
        self.states.append(TableState(rows, frozenset(written_ids), is_committed=not self._is_grouping_writes))

    @contextmanager
    def group_writes(self) -> Iterator[None]:
        """Records the writes inside `with` as one transaction."""
        self._is_grouping_writes = True
        yield
        self._is_grouping_writes = False
        self.record_state()

    def allocate_unique_integer(self) -> int:
        return next(self._numbers)

    def allocate_name(self, kind: str) -> str:
        return f"{self._prefix}_{kind}_{self.allocate_unique_integer()}"

    def create_table(self, shards: Iterable[int] = ()) -> Table:
        """The table is partitioned if `shards` is not empty."""
        table = Table(self.allocate_name("table"), partitions={shard: self.allocate_name("part") for shard in shards})
        definitions = [f"{column} {column_type}" for column, column_type in self.columns.items()]
        if self.configuration.has_primary_key:
            definitions.append(f"primary key ({', '.join(self.configuration.row_key)})")
        partitioning = " partition by list (shard)" if table.partitions else ""
        self.execute(f"create table {table.name} ({', '.join(definitions)}){partitioning}")
        if "document" in self.columns and not self.configuration.is_mariadb:
            # Compressed, the value would fit in its row.
            self.execute(f"alter table {table.name} alter document set storage external")
        for shard, name in table.partitions.items():
            self.execute(f"create table {name} partition of {table.name} for values in ({shard})")
        return table

    def define_view(self) -> None:
        if self.configuration.is_view:
            select_list = format_select_list(self.columns, self.view_expression)
            self.execute(f"create or replace view {self.entry.relation} as select {select_list} from {self.table.name}")

    def generate_value(self, random: Random, column: str) -> Any:
        match column:
            case "shard":
                return random.choice(list(self.table.partitions) or [0])
            case "day":
                return random.choice([1, 1, 2, 2, 3, 3, 4, 5, None])
            case "status":
                return random.randrange(4)
            case "email":
                return f"u{random.randrange(1000)}@x"
        if random.random() < 0.15:
            return None
        if column == "document":
            return f"d{random.randrange(1000)}-" * (_DOCUMENT_REPEAT_COUNT if random.random() < 0.7 else 1)
        return f"n{random.randrange(1000)}" if self.columns[column] == "text" else random.randrange(1000)

    def generate_row(self, random: Random, cursor_value: CursorValue | None) -> Row:
        cursor = self.configuration.cursor
        values = {
            column: self.generate_value(random, column) for column in self.columns if column not in ("id", cursor)
        }
        return {"id": self.allocate_unique_integer(), **values, cursor: cursor_value}

    def insert_rows(self, rows: list[Row], table: Table | None = None) -> None:
        table = table or self.table
        if rows:
            tuples = (", ".join(format_literal(row[column]) for column in self.columns) for row in rows)
            self.execute(f"insert into {table.name} values ({'), ('.join(tuples)})")
            row_ids = [row["id"] for row in rows] if table is self.table else []
            self._write(row_ids, lambda: table.rows.extend(dict(row) for row in rows))

    def update_rows(self, row_id: int, values: Row) -> None:
        def update() -> None:
            self.table.rows = [row | values if row["id"] == row_id else row for row in self.table.rows]

        assignments = ", ".join(f"{column} = {format_literal(value)}" for column, value in values.items())
        self.execute(f"update {self.table.name} set {assignments} where id = {row_id}")
        self._write([row_id], update)

    def delete_rows(self, row_id: int) -> None:
        def delete() -> None:
            self.table.rows = [row for row in self.table.rows if row["id"] != row_id]
            self.deleted_ids.append(row_id)

        self.execute(f"delete from {self.table.name} where id = {row_id}")
        self._write([row_id], delete)

    def list_unlocked_rows(self) -> list[Row]:
        locked_ids = self.transaction.locked_ids if self.transaction else set()
        return [row for row in self.table.rows if row["id"] not in locked_ids]

    def _write(self, row_ids: list[int], write: Callable[[], None]) -> None:
        def write_and_record() -> None:
            write()
            self.record_state(row_ids)

        if self.transaction and self.is_writing_late:
            self.transaction.locked_ids.update(row_ids)
            self.transaction.writes.append(write_and_record)
        else:
            write_and_record()
