"""Query helpers that are common to all SQL databases, built on `fetch_rows`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

Row = tuple[Any, ...]


class Queries(ABC):
    """A `table` argument is an SQL identifier, which the caller must quote if necessary."""

    @abstractmethod
    def fetch_rows(self, query: str, params: Sequence[object] | None = None) -> list[Row]: ...

    def fetch_column(self, query: str, params: Sequence[object] | None = None) -> list[Any]:
        return [value for (value,) in self.fetch_rows(query, params)]

    def fetch_value(self, query: str, params: Sequence[object] | None = None) -> Any:
        (value,) = self.fetch_column(query, params)
        return value

    def count_rows(self, table: str) -> int:
        return int(self.fetch_value(f"select count(*) from {table}"))
