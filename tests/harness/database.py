"""SQL access to one database, and to one schema in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote as percent_encode

import psycopg
from psycopg import sql

from harness.checksum import Checksum, compute_checksum
from harness.ports import HOST
from harness.queries import Queries, Row


def quote(name: str) -> str:
    return sql.Identifier(name).as_string()


@dataclass(frozen=True, kw_only=True)
class Database(Queries):
    """Each call uses a new autocommit connection, so it works across restarts and from any thread."""

    port: int
    database: str = "postgres"
    user: str = "postgres"
    password: str | None = None
    # True for Cloudberry as well.
    is_greenplum: bool = False
    is_cloudberry: bool = False

    @property
    def is_greenplum_6(self) -> bool:
        return self.is_greenplum and not self.is_cloudberry

    @property
    def utility_mode_options(self) -> str:
        """The libpq `options` for a Greenplum utility-mode session, which runs on a single node."""
        return "-c gp_role=utility" if self.is_cloudberry else "-c gp_session_role=utility"

    @property
    def url(self) -> str:
        login = ":".join(percent_encode(part, safe="") for part in (self.user, self.password) if part is not None)
        return f"postgres://{login}@{HOST}:{self.port}/{percent_encode(self.database, safe='')}"

    def connect(self, *, autocommit: bool = True) -> psycopg.Connection[Row]:
        return psycopg.connect(
            self.url, autocommit=autocommit, connect_timeout=30, client_encoding="UTF8", application_name="stand"
        )

    def execute(self, statements: str, params: Sequence[object] | None = None) -> None:
        with self.connect() as connection:
            connection.execute(statements, params)

    def fetch_rows(self, query: str, params: Sequence[object] | None = None) -> list[Row]:
        with self.connect() as connection:
            return connection.execute(query, params).fetchall()

    def has_table(self, table: str) -> bool:
        # Greenplum 6 has only to_regclass(cstring), which takes a literal but no parameter.
        return bool(self.fetch_value(f"select to_regclass({sql.Literal(table).as_string()}) is not null"))

    def compute_checksum(self, table: str, columns: Sequence[str] | None = None, where: str = "true") -> Checksum:
        with self.connect() as connection:
            return compute_checksum(connection, table, columns, where)

    def list_tables_in(self, schema: str) -> list[str]:
        return sorted(self.fetch_column("select tablename::text from pg_tables where schemaname = %s", [schema]))

    def get_storage(self, table: str) -> str:
        """Returns the storage type of `table`, as in the job key `storage`: "heap", "row" or "column"."""
        if self.is_cloudberry:
            query = "select amname::text from pg_class c join pg_am a on a.oid = relam where c.oid = %s::regclass"
            return {"heap": "heap", "ao_row": "row", "ao_column": "column"}[self.fetch_value(query, [table])]
        query = "select relstorage::text from pg_class where oid = %s::regclass"
        return {"h": "heap", "a": "row", "c": "column"}[self.fetch_value(query, [table])]

    def terminate_other_sessions(self) -> None:
        """Terminates every other session in this database."""
        self.execute(
            "select pg_terminate_backend(pid) from pg_stat_activity"
            " where datname = current_database() and pid <> pg_backend_pid()"
        )

    def create_role(self, name: str, options: str = "", *, password: str | None = None) -> Database:
        """Creates a role with no privileges, and returns a `Database` that connects as that role."""
        self.execute(f"create role {quote(name)} login password {sql.Literal(password).as_string()} {options}")
        return replace(self, user=name, password=password)

    def create_schema(self, name: str) -> Schema:
        self.execute(f"create schema {quote(name)}")
        fields: dict[str, Any] = {**vars(self), "schema": name}
        return Schema(**fields)


@dataclass(frozen=True, kw_only=True)
class Schema(Database):
    """A `Database` whose own connections have `schema` on their search path. `url` does not set the search path."""

    schema: str

    def connect(self, *, autocommit: bool = True) -> psycopg.Connection[Row]:
        connection = super().connect()
        connection.execute(f"set search_path = {quote(self.schema)}, public")
        connection.autocommit = autocommit
        return connection

    def qualify_table(self, name: str) -> str:
        """Returns the qualified name of the table `name`, for job files."""
        return f"{self.schema}.{name}"

    def list_tables(self) -> list[str]:
        return self.list_tables_in(self.schema)
