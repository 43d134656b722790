"""Loads into ClickHouse and into files, which keep a journal instead of a ledger schema."""

from dataclasses import replace

from compatibility.environment import Environment
from compatibility.scenarios.base import Job
from compatibility.scenarios.orders import (
    FIRST_ROWS,
    SOURCE_ROWS,
    PostgresOrders,
    define_append,
    define_append_by_id,
    define_delete_insert,
    define_merge_by_time,
    define_replace,
)

MARTS = {"target": "marts"}
LAKE = {"target": "lake"}
SPLITS = {"split_by": "id", "split_rows": 2}
# Row 1 does not fit.
NARROW = {"select": "id, status, 32769 - id as amount", "columns": {"amount": "smallint"}, "max_rejects": 1}
AFTER_COMMIT = "publish.after_commit=kill"
AFTER_SPLIT = "write.after_commit=kill"


class ClickHouseLoads(PostgresOrders):
    name = "clickhouse"
    resources = ("postgres_source", "clickhouse")
    jobs = (
        Job(
            "marts",
            [
                define_replace("marts.replaced"),
                replace(define_replace("marts.narrow", **NARROW), first_rows=FIRST_ROWS[1:]),
                define_append_by_id("marts.append_by_id"),
                define_merge_by_time("marts.merge_by_time"),
                define_delete_insert("marts.delete_insert"),
            ],
            MARTS,
        ),
    )


class InterruptedClickHouseLoads(PostgresOrders):
    """Each first run is killed with a split staged, or between its commit and the step that moves its rows."""

    name = "interrupted_clickhouse"
    resources = ("postgres_source", "clickhouse")
    jobs = (
        Job("become", [define_append_by_id("marts.created")], MARTS, failpoint=AFTER_COMMIT),
        Job("exchange", [define_replace("marts.exchanged")], MARTS, failpoint=AFTER_COMMIT),
        Job("move", [define_append_by_id("marts.moved")], MARTS, failpoint=AFTER_COMMIT),
        Job("replace", [define_delete_insert("marts.partitioned")], MARTS, failpoint=AFTER_COMMIT),
        Job("staged", [define_replace("marts.staged", **SPLITS)], MARTS, failpoint=AFTER_SPLIT),
    )

    def run_first_loads(self, environment: Environment) -> None:
        # The steps other than "become" need an existing table.
        columns = "id Int32, day Date32, status String, updated_at DateTime64(6, 'UTC'), _run_id String"
        environment.clickhouse.create_table(f"exchanged ({columns})")
        environment.clickhouse.create_table(f"moved ({columns})")
        environment.clickhouse.create_table(f"partitioned ({columns})", "MergeTree PARTITION BY day ORDER BY id")
        super().run_first_loads(environment)

    def assert_continues(self, environment: Environment) -> None:
        ledger_database = environment.clickhouse.with_name("tailrace")
        assert len(ledger_database.list_tables()) > len(self.jobs)
        self.assert_run_ids_repeat(environment)
        assert ledger_database.list_tables() == ["records"]


class Exports(PostgresOrders):
    name = "exports"
    resources = ("postgres_source", "lake")
    jobs = (
        Job(
            "exports",
            [
                define_replace("export/replaced", format="csv"),
                define_append("export/parquet"),
                define_append("export/jsonl", format="jsonl"),
                replace(
                    define_append("export/narrow", format="csv", **NARROW),
                    first_rows=FIRST_ROWS[1:],
                    next_rows=FIRST_ROWS[1:] + SOURCE_ROWS,
                    untouched_ids=[2, 3, 4],
                ),
            ],
            LAKE,
        ),
    )


class InterruptedExports(PostgresOrders):
    """Each first run is killed with a split staged, or between its commit and the step that moves its files."""

    name = "interrupted_exports"
    resources = ("postgres_source", "lake")
    jobs = (
        Job("committed", [define_append("export/committed", format="csv", **SPLITS)], LAKE, failpoint=AFTER_COMMIT),
        Job("staged", [define_append("export/staged", format="csv", **SPLITS)], LAKE, failpoint=AFTER_SPLIT),
    )

    def assert_continues(self, environment: Environment) -> None:
        assert _list_staged_files(environment)
        super().assert_continues(environment)
        assert _list_staged_files(environment) == []


def _list_staged_files(environment: Environment) -> list[str]:
    return [str(file) for file in environment.lake.glob("_tailrace/*/stages/**/*") if file.is_file()]
