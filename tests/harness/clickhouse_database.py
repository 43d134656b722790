"""SQL access to one ClickHouse database, over HTTP."""

import base64
import http.client
import json
from contextlib import closing
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any
from urllib.parse import quote, urlencode

from harness.chdb_server.engines import quote_literal
from harness.ports import HOST
from harness.queries import Row

USER = "loader"
PASSWORD = "s3cret/p@ss"
_UNQUOTED_INTEGERS = {"output_format_json_quote_64bit_integers": "0"}


class ClickHouseError(Exception):
    pass


@dataclass(frozen=True)
class ClickHouseDatabase:
    """Unqualified table names in its queries resolve to the database `name`."""

    port: int
    name: str

    @property
    def url(self) -> str:
        return f"clickhouse://{USER}:{quote(PASSWORD, safe='')}@{HOST}:{self.port}/{quote(self.name, safe='')}"

    def with_name(self, name: str) -> ClickHouseDatabase:
        return replace(self, name=name)

    def qualify_table(self, name: str) -> str:
        """Returns the qualified name of the table `name`, for job files."""
        return f"{self.name}.{name}"

    def post(self, body: str | bytes, **parameters: str) -> bytes:
        credentials = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=120)) as connection:
            content = body.encode() if isinstance(body, str) else body
            connection.request("POST", f"/?{urlencode(parameters)}", content, {"Authorization": f"Basic {credentials}"})
            response = connection.getresponse()
            response_body = response.read()
        if response.status != 200:
            raise ClickHouseError(response_body.decode(errors="replace"))
        return response_body

    def execute(self, *statements: str) -> None:
        for statement in statements:
            self.post(statement, database=self.name)

    def create_table(self, definition: str, engine: str = "MergeTree ORDER BY id") -> None:
        self.execute(f"CREATE TABLE {definition} ENGINE = {engine}")

    def fetch_rows(self, query: str) -> list[Row]:
        """Returns rows of JSON values, with fractional numbers as Decimal."""
        response_body = self.post(f"{query} FORMAT JSONCompactEachRow", database=self.name, **_UNQUOTED_INTEGERS)
        return [tuple(json.loads(line, parse_float=Decimal)) for line in response_body.splitlines()]

    def fetch_column(self, query: str) -> list[Any]:
        return [value for (value,) in self.fetch_rows(query)]

    def fetch_value(self, query: str) -> Any:
        (value,) = self.fetch_column(query)
        return value

    def count_rows(self, table: str) -> int:
        return int(self.fetch_value(f"SELECT count() FROM {table}"))

    def list_tables(self) -> list[str]:
        """Returns an empty list if the database does not exist."""
        return self.with_name("system").fetch_column(
            f"SELECT name FROM tables WHERE {self._database_filter} ORDER BY name"
        )

    def get_table_property(self, table: str, expression: str) -> Any:
        """Evaluates `expression` on the row for `table` in system.tables."""
        return self.fetch_value(
            f"SELECT {expression} FROM system.tables WHERE {self._database_filter} AND name = {quote_literal(table)}"
        )

    def get_final_relation(self, table: str) -> str:
        """Returns `table`, with FINAL if its engine replaces rows, so that a query excludes superseded rows."""
        return f"{table} FINAL" if "Replacing" in self.get_table_property(table, "engine") else table

    def get_column_types(self, table: str) -> dict[str, str]:
        where = f"{self._database_filter} AND table = {quote_literal(table)}"
        return dict(self.fetch_rows(f"SELECT name, type FROM system.columns WHERE {where} ORDER BY position"))

    @property
    def _database_filter(self) -> str:
        return f"database = {quote_literal(self.name)}"
