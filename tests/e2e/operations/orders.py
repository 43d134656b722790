"""The `orders` table that these tests load, and queries on its target."""

from dataclasses import dataclass, replace
from typing import Any

import pytest

from harness import Schema, quote

ROWS = 3000
COLUMNS = ["id", "amount", "note"]

# Table keys.
STAGED = {"split_rows": 750}
INCREMENTAL = {"mode": "append", "cursor": "id"}

direct_and_staged = pytest.mark.parametrize("split_keys", [{}, STAGED], ids=["direct", "staged"])


@dataclass(frozen=True)
class Orders:
    source: Schema
    target: Schema
    name: str = "orders"

    @property
    def quoted_name(self) -> str:
        return quote(self.name)

    def create(self, row_count: int = ROWS) -> Orders:
        self.source.execute(f"create table {self.quoted_name} (id serial primary key, amount integer, note text)")
        self.insert_rows(row_count)
        return self

    def create_another(self, name: str, row_count: int = ROWS) -> Orders:
        return replace(self, name=name).create(row_count)

    def insert_rows(self, row_count: int) -> None:
        self.source.execute(
            f"insert into {self.quoted_name} (amount, note)"
            f" select n, md5(random()::text) from generate_series(1, {row_count}) n"
        )

    def rewrite(self) -> None:
        """Changes every row and reverses their physical order, so that each ctid range contains different rows."""
        self.source.execute(
            f"with old as (delete from {self.quoted_name} returning *)"
            f" insert into {self.quoted_name} select id, amount + 1, note from old order by id desc"
        )

    def build_entry(self, **keys: Any) -> dict[str, Any]:
        return {"from": self.source.qualify_table(self.name), **keys}

    def build_job(self, **keys: Any) -> dict[str, Any]:
        return {"tables": [self.build_entry(**keys)]}

    def compute_source_checksum(self) -> object:
        return self.source.compute_checksum(self.quoted_name, COLUMNS)

    def compute_target_checksum(self) -> object:
        return self.target.compute_checksum(self.quoted_name, COLUMNS)

    def assert_loaded(self) -> None:
        actual, expected = self.compute_target_checksum(), self.compute_source_checksum()
        assert actual == expected, f"{self.name} is {actual} in the target and {expected} in the source"

    def list_ledger_entries(self) -> list[int]:
        """Returns the sequence numbers of the target's ledger entries."""
        query = "select n from tailrace.ledger where target = %s order by n"
        return self.target.fetch_column(query, [self.target.qualify_table(self.name)])


def list_qualified_staging_tables(target: Schema) -> list[str]:
    return target.fetch_column(
        "select format('%%I.%%I', nspname, relname) from pg_class c join pg_namespace n on n.oid = relnamespace"
        " where relname ~ '^_tailrace_' and relkind = 'r' and nspname in ('tailrace', %s)",
        [target.schema],
    )


def backdate_staging(target: Schema, interval: str = "2 days") -> None:
    target.execute(f"update tailrace.stages set created_at = created_at - interval '{interval}'")
    target.execute(f"update tailrace.receipts set written_at = written_at - interval '{interval}'")
