"""The generated tables, and a check of all their values that is several times cheaper than an MD5 of each row."""

import json
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import psycopg

from harness import Database
from harness.queries import Row

_COLUMNS_QUERY = """
    select attname::text, format_type(atttypid, atttypmod), attnotnull
    from pg_attribute where attrelid = %s::regclass and attnum > 0 order by attnum
"""
# These return the same hashes on PostgreSQL and Greenplum 6. Other types are hashed as text.
_HASH_EXPRESSIONS = {
    "bigint": "hashint8({})",
    "integer": "hashint4({})",
    "numeric": "hash_numeric({})",
    "date": "hashint4({} - date '2000-01-01')",
    "character": "hashbpchar({})",
}
# PostgreSQL 12+ and Greenplum 6 format floats differently.
_FLOAT_HASH_EXPRESSIONS = {"real": "hashfloat4({})", "double precision": "hashfloat8({})"}


@dataclass(frozen=True)
class Table:
    """`key` is an integer column between `bounds`, by which rows are distributed, and by which peers split them.

    `warmup_range` is the highest key and the row count of the first 5% of the rows.
    """

    name: str
    key: str
    types: dict[str, str]
    definition: str
    rows: int
    digest: int
    bounds: tuple[int, int]
    warmup_range: tuple[int, int]
    row_bytes: int

    @property
    def qualified_name(self) -> str:
        return f"public.{self.name}"


def get_or_create_table(
    database: Database, name: str, key: str, create_sql: str, create: Callable[[], object]
) -> Table:
    """Calls `create` unless the table was built from the same `create_sql`.

    The table's comment stores that version and the digest.
    """
    version = zlib.crc32(f"{create_sql}{_HASH_EXPRESSIONS}".encode())
    comment = database.fetch_value("select obj_description(to_regclass(%s), 'pg_class')", [name])
    metadata = json.loads(comment or "{}")
    if metadata.get("version") != version:
        print(f"==> Generating {name}", file=sys.stderr)
        database.execute(f"drop table if exists {name}")
        create()
        database.execute(f"vacuum (freeze, analyze) {name}")
        [bounds] = database.fetch_rows(f"select min({key}), max({key}) from {name}")
        rows, total = compute_digest(database, name)
        warmup_max_key = database.fetch_value(f"select {key} from {name} order by 1 offset {rows // 20} limit 1")
        warmup_range = warmup_max_key, database.count_rows(f"{name} where {key} <= {warmup_max_key}")
        metadata = {"version": version, "bounds": bounds, "first_part": warmup_range, "digest": total}
        database.execute(f"comment on table {name} is '{json.dumps(metadata)}'")
    columns = database.fetch_rows(_COLUMNS_QUERY, [name])
    return Table(
        name,
        key,
        types=get_column_types(database, name),
        definition=", ".join(
            f"{column} {column_type}{' not null' * is_not_null}" for column, column_type, is_not_null in columns
        ),
        # Counting also warms the page cache for the first case.
        rows=database.count_rows(name),
        digest=metadata["digest"],
        bounds=tuple(metadata["bounds"]),
        warmup_range=tuple(metadata["first_part"]),
        row_bytes=_estimate_row_bytes(database, name),
    )


def get_column_types(database: Database, table: str) -> dict[str, str]:
    return {column: column_type for column, column_type, _ in database.fetch_rows(_COLUMNS_QUERY, [table])}


def compute_digest(database: Database, table: str) -> tuple[int, int]:
    """Returns the row count and the sum of the row hashes."""
    query = build_digest_query(table, get_column_types(database, table), _HASH_EXPRESSIONS | _FLOAT_HASH_EXPRESSIONS)
    with connect_for_check(database) as connection:
        [(rows, total)] = connection.execute(query)
    return rows, int(total)


def build_digest_query(table: str, types: Mapping[str, str], hash_expressions: Mapping[str, str]) -> str:
    """Hashes a type that is not in `hash_expressions` as text. Column weights differ, to detect swapped columns."""
    terms = [
        f"coalesce({hash_expressions.get(column_type.partition('(')[0], 'hashtext({}::text)').format(column)}, 1)"
        f" * {2 * index + 1}::int8"
        for index, (column, column_type) in enumerate(types.items())
    ]
    return f"select count(*), coalesce(sum(hashint8({' + '.join(terms)})), 0) from {table}"


@contextmanager
def connect_for_check(database: Database) -> Iterator[psycopg.Connection[Row]]:
    """Yields a session that formats times alike on every server, and that avoids ORCA's planning time."""
    with database.connect() as connection:
        connection.execute(
            "set timezone = 'UTC'; set datestyle = 'ISO'" + "; set optimizer = off" * database.is_greenplum
        )
        yield connection


def _estimate_row_bytes(database: Database, table: str) -> int:
    """Returns the average size of the first 20 rows in COPY text format."""
    with database.connect() as connection, connection.cursor().copy(f"copy (table {table} limit 20) to stdout") as copy:
        sizes = [len(row) for row in copy]
    return sum(sizes) // len(sizes)
