"""A cursor load over JDBC stays correct when rows, columns or the entry change between runs."""

import pytest

from e2e.jdbc.jdbc_source import JdbcSource, format_timestamp, parametrize_databases
from harness.assertions import assert_table_failed

MERGE = {"mode": "merge", "cursor": "updated_at"}


@parametrize_databases("h2", slow=["derby", "postgresql"])
def test_late_commits_null_cursors_and_moved_rows_are_loaded_once(jdbc_source: JdbcSource) -> None:
    jdbc_source.create_orders()
    modes = {
        "merged": MERGE,
        "appended": {"mode": "append", "cursor": "id"},
        "batches": {"mode": "delete_insert", "key": "batch", "cursor": "updated_at"},
    }
    entries = [
        jdbc_source.build_entry(into=jdbc_source.target.qualify_table(name), **keys) for name, keys in modes.items()
    ]
    jdbc_source.load_all(*entries)
    # Without the list of open transactions, a late commit is a row below the saved position.
    jdbc_source.execute(
        """insert into "orders" values (0, 1, 'late', cast('2024-01-10 11:01:00' as timestamp))""",
        """insert into "orders" values (31, 1, 'no time', null)""",
        f"""update "orders" set "batch" = 1, "updated_at" = {format_timestamp(11)} where "id" = 3""",
    )

    jdbc_source.load_all(*entries)

    for name in modes:
        jdbc_source.assert_copied(into=name)
    jdbc_source.assert_copied(into="batches", columns='"id", "batch"')


@pytest.mark.slow
def test_a_new_column_is_filled_after_the_newest_rows_are_deleted(jdbc_source: JdbcSource) -> None:
    jdbc_source.create_orders()
    jdbc_source.load(**MERGE)
    jdbc_source.execute(
        f'delete from "orders" where "updated_at" = {format_timestamp(10)}',
        """alter table "orders" add "region" varchar(9) default 'south'""",
    )

    jdbc_source.load(**MERGE)

    assert jdbc_source.target.fetch_column("select id from orders where region is null order by id") == [9, 19, 29]
    assert jdbc_source.target.count_rows("orders where region = 'south'") == 27


@pytest.mark.slow
def test_a_renamed_table_creates_no_duplicates(jdbc_source: JdbcSource) -> None:
    jdbc_source.create_orders()
    keys = {"mode": "append", "cursor": "updated_at", "into": jdbc_source.target.qualify_table("orders")}
    jdbc_source.load(**keys)
    jdbc_source.execute(
        f"""insert into "orders" values (31, 1, 'new', {format_timestamp(11)})""",
        'alter table "orders" rename to "moved"',
    )

    assert jdbc_source.load("moved", **keys)["rows"] == 1

    jdbc_source.assert_copied("moved", into="orders")


@pytest.mark.slow
def test_a_changed_select_expression_needs_a_backfill(jdbc_source: JdbcSource) -> None:
    jdbc_source.create_orders()
    jdbc_source.load(select='"id", "batch", upper("status") as "status", "updated_at"', key="id", **MERGE)

    assert_table_failed(jdbc_source.run(key="id", **MERGE), "--backfill")
    assert jdbc_source.load("orders", "--backfill", key="id", **MERGE)["rows"] == 30

    jdbc_source.assert_copied()


@pytest.mark.slow
def test_the_discovered_job_follows_deletes(jdbc_source: JdbcSource) -> None:
    jdbc_source.create_orders()
    job = (
        jdbc_source.tailrace.call("discover", "source", "--schema", jdbc_source.target.schema, "--target", "dwh")
        .expect()
        .stdout
    )
    jdbc_source.tailrace.run(job).expect()
    jdbc_source.execute('delete from "orders" where "id" <= 10')

    assert jdbc_source.tailrace.run(job).expect().table["deleted"] == 10

    jdbc_source.assert_copied()


@pytest.mark.slow
def test_repair_writes_only_the_rows_that_differ(jdbc_source: JdbcSource) -> None:
    jdbc_source.create_orders()
    jdbc_source.load(**MERGE)
    jdbc_source.target.execute("update orders set status = 'damaged' where id = 2; delete from orders where id = 3")
    job = jdbc_source.tailrace.write_job_file(jdbc_source.build_job(**MERGE))

    assert jdbc_source.tailrace.call("verify", job, "--repair", "--json").expect().table["rows"] == 2

    jdbc_source.assert_copied()
