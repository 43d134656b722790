"""SQL access to one database of MariaDB or MySQL."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from urllib.parse import quote as percent_encode

import pymysql
from pymysql.constants import CLIENT

from harness.ports import HOST
from harness.queries import Queries, Row


def backquote(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


@dataclass(frozen=True, kw_only=True)
class MySqlDatabase(Queries):
    """Each call uses a new autocommit connection in UTC, so it works across restarts and from any thread."""

    port: int
    database: str
    is_mariadb: bool
    user: str = "root"
    password: str | None = None

    @property
    def url(self) -> str:
        login = ":".join(percent_encode(part, safe="") for part in (self.user, self.password) if part is not None)
        return f"mysql://{login}@{HOST}:{self.port}/{percent_encode(self.database, safe='')}"

    def connect(self, *, autocommit: bool = True) -> pymysql.Connection[pymysql.cursors.Cursor]:
        return pymysql.connect(
            host=HOST,
            port=self.port,
            user=self.user,
            password=self.password or "",
            database=self.database,
            autocommit=autocommit,
            client_flag=CLIENT.MULTI_STATEMENTS,
            local_infile=True,
            ssl_disabled=True,
            init_command="set time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES'",
        )

    def execute(self, statements: str, params: Sequence[object] | None = None) -> None:
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.execute(statements, params)
            # An error in a later statement is raised only when its result is fetched.
            while cursor.nextset():
                pass

    def insert(self, table: str, rows: Sequence[Row], *, verb: str = "insert") -> None:
        """`table` is an SQL identifier, which the caller must quote if necessary."""
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.executemany(f"{verb} into {table} values ({', '.join(['%s'] * len(rows[0]))})", rows)

    def fetch_rows(self, query: str, params: Sequence[object] | None = None) -> list[Row]:
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.execute(query, params)
            return list(cursor.fetchall())

    def qualify_table(self, name: str) -> str:
        """Returns the qualified name of the table `name`, for job files."""
        return f"{self.database}.{name}"

    def create_user(self, name: str, options: str = "", *, password: str | None = None) -> MySqlDatabase:
        """Creates a user with read-only access to this database, and returns a `MySqlDatabase` for that user."""
        self.execute(
            f"create user %s identified by %s {options}; grant select on {backquote(self.database)}.* to %s",
            [name, password or "", name],
        )
        return replace(self, user=name, password=password)
