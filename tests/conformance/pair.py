"""The connector under test, with PostgreSQL at the other end."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from conformance.protocols import Columns, Endpoint, Keys, Row, Sink, Source


@dataclass(frozen=True)
class ConnectorPair:
    source: Source
    sink: Sink
    tests_source: bool

    @property
    def tested(self) -> Endpoint:
        return self.source if self.tests_source else self.sink

    def build_connections(self, proxy_port: int | None = None) -> dict[str, Keys]:
        endpoints: dict[str, Endpoint] = {"source": self.source, "dwh": self.sink}
        return {
            name: endpoint.build_connection(proxy_port if proxy_port and endpoint is self.tested else endpoint.port)
            for name, endpoint in endpoints.items()
        }

    def build_job(self, table: str, into: str, columns: Columns, **keys: object) -> Keys:
        return {"tables": [self.source.build_read_options(table, columns) | self.sink.build_write_options(into) | keys]}

    def assert_rows(self, table: str, columns: Columns, expected: Sequence[Row]) -> None:
        assert_same_rows(self.sink.fetch_rows(table, columns), expected, columns)


def assert_same_rows(actual: Sequence[Row], expected: Sequence[Row], columns: Columns) -> None:
    """Asserts that `actual` has exactly the `expected` rows.

    Also compares types, because `True == 1 == 1.0` in Python.
    """
    expected_ids, actual_ids = Counter(row[0] for row in expected), Counter(row[0] for row in actual)
    if expected_ids != actual_ids:
        raise AssertionError(
            f"{len(actual)} rows instead of {len(expected)}; missing ids: {sorted(expected_ids - actual_ids)[:5]};"
            f" extra: {sorted(actual_ids - expected_ids)[:5]}"
        )
    by_id = {row[0]: row for row in actual}
    changes = [
        f"{name} of {row[0]}: {value!r} became {loaded!r}"
        for row in expected
        for name, value, loaded in zip(columns, row, by_id[row[0]], strict=True)
        if (type(value), value) != (type(loaded), loaded)
    ]
    if changes:
        raise AssertionError("\n".join([f"{len(changes)} values differ", *changes[:10]]))
