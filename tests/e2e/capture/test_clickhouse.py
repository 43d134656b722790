"""ClickHouse as a capture's target."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pytest

from e2e.capture.scenario import (
    SNAPSHOT_NOTE,
    TOAST_TRANSACTIONS,
    build_large_transaction,
    create_toast_table,
    interrupt_run,
    list_snapshot_notes,
)
from harness import Schema, Tailrace
from harness.assertions import assert_contains
from harness.clickhouse import ClickHouse
from harness.clickhouse_database import ClickHouseDatabase
from harness.failpoints import build_failpoint_env
from harness.jobs import Json, build_job

pytestmark = pytest.mark.slow


@dataclass
class ClickHouseCapture:
    source: Schema
    target: ClickHouseDatabase
    tailrace: Tailrace
    keys: Json

    def build_job(self) -> Json:
        return build_job(self.source, **self.keys) | {"capture": "log", "commit_interval": "1m"}

    def has_same_rows(self) -> bool:
        return self._fetch_target_rows() == self._fetch_source_rows()

    def load_and_compare(self, *arguments: str) -> Any:
        report = self.tailrace.run(self.build_job(), *arguments).expect().report
        assert self._fetch_target_rows() == self._fetch_source_rows()
        return report

    def load_changes_and_compare(self, *transactions: str) -> None:
        for statements in transactions:
            self.source.execute(statements)
        assert list_snapshot_notes(self.load_and_compare()) == []

    def _fetch_source_rows(self) -> list[Any]:
        where = self.keys.get("where", "true")
        return self.source.fetch_rows(f"select id, status, md5(body) from orders where {where} order by id")

    def _fetch_target_rows(self) -> list[Any]:
        return self.target.fetch_rows("SELECT id, status, lower(hex(MD5(body))) FROM orders FINAL ORDER BY id")


@pytest.fixture(scope="module")
def clickhouse() -> Iterator[ClickHouse]:
    with ClickHouse() as server:
        yield server


@pytest.fixture
def capture(source: Schema, clickhouse: ClickHouse, tailrace: Tailrace) -> ClickHouseCapture:
    create_toast_table(source)
    target = clickhouse.create_database(source.schema)
    tailrace.connections["dwh"] = {"url": target.url, "ledger_schema": f"{target.name}_ledger"}
    return ClickHouseCapture(source, target, tailrace, {})


def test_deletes_key_changes_unchanged_values_and_truncate(capture: ClickHouseCapture) -> None:
    capture.load_and_compare()

    capture.load_changes_and_compare(*TOAST_TRANSACTIONS, "delete from orders where id = 3")
    capture.load_changes_and_compare("insert into orders values (7)", "truncate orders; insert into orders values (1)")

    assert capture.target.fetch_column("SELECT id FROM orders") == [1]


def test_rows_move_between_partitions(capture: ClickHouseCapture) -> None:
    capture.source.execute("alter table orders alter status set not null")
    capture.keys = {"partition_by": "status"}
    capture.load_and_compare()

    capture.load_changes_and_compare(*TOAST_TRANSACTIONS)
    capture.load_changes_and_compare("delete from orders where status = 'paid'")
    capture.load_changes_and_compare("update orders set status = 'sent'")

    assert capture.target.fetch_column("SELECT DISTINCT status FROM orders") == ["sent"]


def test_rows_enter_and_leave_the_filter(capture: ClickHouseCapture) -> None:
    capture.keys = {"where": "status = 'new'"}
    capture.load_and_compare()

    capture.load_changes_and_compare("update orders set status = 'paid' where id < 3")
    capture.load_changes_and_compare("update orders set status = 'new' where id = 1")

    assert capture.target.fetch_column("SELECT id FROM orders FINAL ORDER BY id") == [1, 3, 4, 5]


def test_text_keys_with_special_characters(capture: ClickHouseCapture) -> None:
    capture.source.execute(
        r"""alter table orders alter id type text using (array['', '\N', 'it''s \', E'a\tb', 'Ёж'])[id]"""
    )
    capture.load_and_compare()

    capture.load_changes_and_compare("update orders set status = 'paid'")
    capture.load_changes_and_compare("update orders set id = id || '\\'")

    assert capture.target.count_rows("orders FINAL") == 5


def test_a_new_snapshot_removes_deleted_rows(capture: ClickHouseCapture) -> None:
    capture.load_and_compare()
    capture.source.execute("delete from orders where id = 1; alter table orders add flag int default 7")

    assert len(list_snapshot_notes(capture.load_and_compare())) == 1

    capture.load_changes_and_compare("alter table orders add note text", "update orders set note = 'x' where id = 2")
    assert capture.target.fetch_rows("SELECT flag, note FROM orders FINAL WHERE id = 2") == [(7, "x")]


def test_follow(capture: ClickHouseCapture) -> None:
    capture.load_and_compare()
    run = capture.tailrace.start_run(capture.build_job() | {"commit_interval": "100ms"}, "--follow")
    for statements in TOAST_TRANSACTIONS:
        capture.source.execute(statements)
        run.wait_for(capture.has_same_rows, "the change")

    interrupt_run(run)
    assert SNAPSHOT_NOTE not in run.log


def test_a_large_transaction(capture: ClickHouseCapture) -> None:
    capture.load_and_compare()

    capture.load_changes_and_compare(build_large_transaction())


def test_a_crash_inside_a_large_transaction_causes_a_snapshot(capture: ClickHouseCapture) -> None:
    capture.load_and_compare()
    capture.source.execute(build_large_transaction())
    assert capture.tailrace.run(capture.build_job(), env=build_failpoint_env("batch.after_commit=kill")).code < 0

    (note,) = list_snapshot_notes(capture.load_and_compare())

    assert_contains(note, "interrupted")


@pytest.mark.parametrize("keys", [{"mode": "history"}, {"deletes": "mark"}], ids=["history", "mark"])
def test_history_and_mark_are_refused_before_a_slot_is_created(capture: ClickHouseCapture, keys: Json) -> None:
    capture.keys = keys

    result = capture.tailrace.run(capture.build_job())

    assert result.code != 0
    assert_contains(result.stderr, *keys.values())
    assert capture.source.count_rows("pg_replication_slots") == 0
