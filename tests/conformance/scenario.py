"""A target that was loaded once, a source that has changed since, and the expected result of the next load."""

from random import Random

from conformance.pair import ConnectorPair
from conformance.protocols import Keys, LogicalType, Row
from harness import Etcd, Tailrace
from harness.proxies.tcp import TcpProxy

COLUMNS = {"id": LogicalType.BIGINT, "edition": LogicalType.BIGINT, "note": LogicalType.TEXT}
FIRST_ROWS, MORE_ROWS, SPLIT_ROWS = 600, 1200, 400


class Scenario:
    """`random` picks the mode, whether there is a cursor, and whether the load is split."""

    def __init__(
        self, pair: ConnectorPair, tailrace: Tailrace, etcd: Etcd, proxy: TcpProxy | None, name: str, random: Random
    ) -> None:
        self.pair = pair
        self.tailrace = tailrace
        self.etcd = etcd
        self.random = random
        self.proxy = proxy
        self.run_id = self._name = self._table = name
        self._mode = random.choice(sorted(pair.sink.modes))
        # A sink that can merge also keeps positions.
        supports_cursor = pair.source.has_cursors and "merge" in pair.sink.modes and self._mode != "replace"
        self._has_cursor = supports_cursor and random.random() < 0.7
        self.is_split = random.random() < 0.7
        self._next_version = 0
        self._rows_before: list[Row] = []
        self._rows_after: list[Row] = []
        tailrace.connections |= pair.build_connections(proxy.port if proxy else None)

    def set_up(self) -> None:
        self._rows_before = self._generate_rows(range(FIRST_ROWS))
        self.pair.source.create(self._table, COLUMNS)
        self.pair.source.insert(self._table, COLUMNS, self._rows_before)
        self.tailrace.run(self.job).expect()
        self.assert_unchanged()

        if self._mode == "append" and not self._has_cursor:
            # Whether the same rows would be added again depends on the source.
            self._table = f"{self._name}_more"
            self.pair.source.create(self._table, COLUMNS)
        added = self._generate_rows(range(FIRST_ROWS, FIRST_ROWS + MORE_ROWS))
        self.pair.source.insert(self._table, COLUMNS, added)
        changed = [] if self._mode == "append" else self._generate_rows(range(0, FIRST_ROWS, 7))
        if changed:
            self.pair.source.update(self._table, COLUMNS, changed)
        self._rows_after = list({row[0]: row for row in (*self._rows_before, *added, *changed)}.values())

    @property
    def job(self) -> Keys:
        keys: Keys = {"mode": self._mode}
        keys |= {"key": "id"} if self._mode == "merge" else {}
        keys |= {"cursor": "edition"} if self._has_cursor else {}
        keys |= {"split_rows": SPLIT_ROWS} if self.is_split else {}
        return self.pair.build_job(self._table, self._name, COLUMNS, **keys)

    def assert_unchanged(self) -> None:
        self.pair.assert_rows(self._name, COLUMNS, self._rows_before)

    def assert_loaded(self) -> None:
        self.pair.assert_rows(self._name, COLUMNS, self._rows_after)

    def assert_recovered(self) -> None:
        """Asserts that each row was loaded exactly once, and that a later run succeeds with the same result."""
        self.assert_loaded()
        if self._mode != "append" or self._has_cursor:
            self.tailrace.run(self.job).expect()
            self.assert_loaded()

    def _generate_rows(self, ids: range) -> list[Row]:
        first_version, self._next_version = self._next_version, self._next_version + len(ids)
        # Incompressible notes, so that row data is most of the proxy's traffic.
        return [(row_id, first_version + n, f"n{self.random.randbytes(90).hex()}") for n, row_id in enumerate(ids)]
