"""Loads from PostgreSQL, MySQL and JDBC into the warehouse."""

from dataclasses import replace

from compatibility.environment import Environment
from compatibility.scenarios.base import Job, Scenario, Target
from compatibility.scenarios.every_key import EVERY_TABLE_KEY
from compatibility.scenarios.orders import (
    ADDED_ROW,
    CHANGE_ORDERS,
    CHANGED_ROW,
    FIRST_ROWS,
    INSERT_ORDERS,
    LAST_TIME,
    SOURCE_ROWS,
    TABLE,
    PostgresOrders,
    define_append,
    define_append_by_id,
    define_delete_insert,
    define_merge_by_time,
    define_merge_with_overlap,
    define_replace,
)

VIEW = {"from": "shop.orders_view"}
QUERY = {"query": "select id, status, updated_at from shop.orders"}


class Modes(PostgresOrders):
    """Each mode without a cursor. Its inactive entries pin the fingerprint of every table key."""

    name = "modes"
    resources = ("postgres_source", "warehouse")
    jobs = (
        Job(
            "modes",
            [
                define_replace("raw.replaced"),
                define_append("raw.appended"),
                replace(
                    define_merge_by_time("raw.merged", cursor=None), position=None, max_row_count=4, untouched_ids=[1]
                ),
                Target(
                    "raw.one_day",
                    {**TABLE, "mode": "replace", "where": "day = {{ day }}", "replace_where": "day = {{ day }}"},
                    position=None,
                    first_rows=[(2, "paid"), (3, "sent")],
                    next_rows=[CHANGED_ROW, (3, "sent")],
                    max_row_count=2,
                    untouched_ids=[],
                ),
            ],
            keys={"params": {"day": None, "unused": 7}},
            inactive_entries=EVERY_TABLE_KEY,
            arguments=["--param", "day=2024-01-02"],
        ),
    )


class PostgresCursors(PostgresOrders):
    name = "postgres_cursors"
    resources = ("postgres_source", "warehouse")
    jobs = (
        Job(
            "cursors",
            [
                define_append_by_id("raw.append_by_id"),
                Target(
                    "raw.append_by_time",
                    {**TABLE, "mode": "append", "cursor": "updated_at"},
                    position=LAST_TIME,
                    first_rows=FIRST_ROWS,
                    next_rows=[*FIRST_ROWS, CHANGED_ROW, ADDED_ROW],
                    max_row_count=2,
                    untouched_ids=[1, 2, 3, 4],
                ),
                define_merge_by_time("raw.merge_by_time"),
                replace(define_merge_by_time("raw.merge_by_id", cursor="id"), position="4"),
                replace(define_merge_by_time("raw.deletes", deletes=True), next_rows=SOURCE_ROWS, untouched_ids=[3, 4]),
                define_merge_by_time("raw.filtered", where="id < 100", find_backdated=False),
                define_delete_insert("raw.delete_insert"),
                replace(
                    define_append_by_id("raw.from_initial", initial=3),
                    first_rows=FIRST_ROWS[2:],
                    next_rows=[*FIRST_ROWS[2:], ADDED_ROW],
                    untouched_ids=[3, 4],
                ),
                define_append_by_id("raw.view_by_id", VIEW, key="id"),
                define_merge_with_overlap("raw.view_by_time", VIEW),
                define_append_by_id("raw.query_by_id", QUERY, key="id"),
                define_merge_with_overlap("raw.query_by_time", QUERY),
            ],
        ),
        Job("full-refresh", [define_merge_by_time("raw.refreshed")], first_arguments=["--full-refresh"]),
        Job(
            "state-set",
            [
                replace(
                    define_append_by_id("raw.state_set"),
                    position="3",
                    first_rows=[],
                    next_rows=SOURCE_ROWS[1:],
                    max_row_count=3,
                    untouched_ids=[],
                )
            ],
            initial_position="3",
        ),
    )


class LateCommit(PostgresOrders):
    """A transaction is open during the first run, so the next must read below the position."""

    name = "late_commit"
    resources = ("postgres_source", "warehouse")
    jobs = (
        Job("late", [replace(define_append_by_id("raw.late", VIEW, key="id"), next_rows=[(0, "late"), *FIRST_ROWS])]),
    )

    def run_first_loads(self, environment: Environment) -> None:
        with environment.postgres_source.connect(autocommit=False) as connection:
            connection.execute("select 1")
            super().run_first_loads(environment)

    def change_source(self, environment: Environment) -> None:
        environment.postgres_source.execute("insert into shop.orders values (0, '2024-01-01', 'late', '2024-01-01')")


def define_keyless_append(view: str) -> Target:
    """Without a key, the changed row is a new one."""
    target = define_append_by_id(f"raw.{view}", {"from": f"shop.{view}"})
    return replace(target, next_rows=[*FIRST_ROWS, CHANGED_ROW, ADDED_ROW], untouched_ids=[1, 2, 3, 4])


class TableNames(PostgresOrders):
    """A name's spelling is a ledger key. `csv` is quoted as a file extension; the others must stay unquoted."""

    name = "table_names"
    resources = ("postgres_source", "warehouse")
    table_names = ('"csv"', '"a.b"', "заказы", "xml", "xlsx", "avro", "orc")
    jobs = (Job("names", [define_keyless_append(name) for name in table_names]),)

    def fill_source(self, environment: Environment) -> None:
        super().fill_source(environment)
        statements = [f"create view shop.{name} as select id, status from shop.orders" for name in self.table_names]
        environment.postgres_source.execute(";".join(statements))


class Rejects(PostgresOrders):
    name = "rejects"
    resources = ("postgres_source", "warehouse")
    accepted_rows = tuple(FIRST_ROWS[1:])
    jobs = (
        Job(
            "rejects",
            [
                replace(
                    define_append_by_id("raw.narrow", columns={"status": "varchar(4)"}, max_rejects=1),
                    first_rows=accepted_rows,
                    next_rows=[*accepted_rows, (5, "fits")],
                    untouched_ids=[2, 3, 4],
                )
            ],
        ),
    )

    def change_source(self, environment: Environment) -> None:
        environment.postgres_source.execute("insert into shop.orders values (5, '2024-01-06', 'fits', '2024-01-06')")

    def assert_continues(self, environment: Environment) -> None:
        super().assert_continues(environment)
        rejects = environment.warehouse.fetch_rows(
            "select target, run_id, column_name, row->>'status' from tailrace.rejects"
        )
        assert rejects == [("raw.narrow", "rejects", "status", "новый")]


class StagedSplits(PostgresOrders):
    """The first run is killed when a split has been staged."""

    name = "staged_splits"
    resources = ("postgres_source", "warehouse")
    jobs = (
        Job(
            "staged",
            [replace(define_append_by_id("raw.staged", split_by="id", split_rows=2), position=None)],
            failpoint="write.after_commit=kill",
        ),
    )

    def assert_continues(self, environment: Environment) -> None:
        warehouse = environment.warehouse
        staging_tables = warehouse.fetch_column("select relation from tailrace.stages")
        assert [warehouse.has_table(table) for table in staging_tables] == [True]
        assert warehouse.count_rows("tailrace.receipts") == 1
        super().assert_continues(environment)
        assert not warehouse.has_table(staging_tables[0])
        assert warehouse.count_rows("tailrace.stages") == 0


class CancelledRun(PostgresOrders):
    """The first run is cancelled before its commit, so its ledger row publishes nothing."""

    name = "cancelled_run"
    resources = ("postgres_source", "warehouse")
    failpoint = "publish.before_commit=sleep(60000)"
    jobs = (
        Job(
            "cancelled",
            [replace(define_append_by_id("raw.cancelled"), position=None)],
            failpoint=failpoint,
        ),
    )

    def run_first_loads(self, environment: Environment) -> None:
        (job,) = self.jobs
        failpoints = {"TAILRACE_FAILPOINTS": self.failpoint}
        process = environment.tailrace.start_run(job.definition, *job.first_run_arguments, env=failpoints)
        process.wait_for(lambda: "failpoint" in process.log, "the run to reach its failpoint")
        process.interrupt()
        assert process.wait_for_result().expect(1).report["state"] == "cancelled"


class MySqlCursors(Scenario):
    name = "mysql_cursors"
    resources = ("mysql_source", "warehouse")
    jobs = (
        Job(
            "mysql",
            [
                define_append_by_id("raw.append_by_id"),
                define_merge_with_overlap("raw.merge_by_time", TABLE, "2024-01-04 12:00:00"),
                define_append_by_id("raw.view_by_id", VIEW, key="id"),
                define_merge_with_overlap("raw.query_by_time", QUERY, "2024-01-04 12:00:00"),
            ],
            keys={"source": "mysql"},
        ),
    )

    def fill_source(self, environment: Environment) -> None:
        environment.mysql_source.execute(
            f"""create table orders (id int primary key, day date, status varchar(20), updated_at datetime);
            create view orders_view as select * from orders;
            {INSERT_ORDERS}"""
        )

    def change_source(self, environment: Environment) -> None:
        environment.mysql_source.execute(CHANGE_ORDERS)


class JdbcCursors(PostgresOrders):
    name = "jdbc_cursors"
    resources = ("jdbc_source", "warehouse")
    jobs = (
        Job(
            "jdbc",
            [
                define_append_by_id("raw.append_by_id"),
                define_merge_with_overlap("raw.merge_by_time", TABLE),
                define_append_by_id("raw.view_by_id", VIEW, key="id"),
                define_merge_with_overlap("raw.query_by_time", QUERY),
            ],
            keys={"source": "jdbc"},
        ),
    )
