"""`discover`, `plan` and `verify` over JDBC."""

from e2e.jdbc.jdbc_source import JdbcSource, parametrize_databases
from harness.assertions import assert_contains, assert_table_failed


@parametrize_databases("h2", slow=["derby"])
def test_the_discovered_job_merges_by_key_and_cursor(jdbc_source: JdbcSource) -> None:
    jdbc_source.create_orders()
    jdbc_source.execute('create table "Заказы" ("n" int)')

    job = (
        jdbc_source.tailrace.call("discover", "source", "--schema", jdbc_source.target.schema, "--target", "dwh")
        .expect()
        .stdout
    )

    assert_contains(job, "mode: merge", "cursor: updated_at")
    jdbc_source.tailrace.run(job).expect()
    assert jdbc_source.target.list_tables() == ["orders", "Заказы"]
    jdbc_source.assert_copied()


@parametrize_databases("h2", slow=["postgresql"])
def test_discover_excludes_system_schemas(jdbc_source: JdbcSource) -> None:
    jdbc_source.create_orders()

    job = jdbc_source.tailrace.call("discover", "source").expect().stdout

    assert jdbc_source.target.qualify_table("orders") in job
    assert "information_schema" not in job.lower() and "pg_catalog" not in job


def test_plan_shows_the_splits_and_the_ddl_and_writes_nothing(jdbc_source: JdbcSource) -> None:
    jdbc_source.create_orders()

    detail = jdbc_source.call("plan", split_rows=10).expect().table["detail"]

    assert (detail["splits"], detail["expected_rows"], detail["consistency"]) == (3, 30, "per_split")
    assert_contains(" ".join(detail["ddl"]).replace('"', ""), "id integer", "status text")
    assert jdbc_source.target.list_tables() == []


def test_verify_names_the_rows_that_differ(jdbc_source: JdbcSource) -> None:
    jdbc_source.create_orders()
    jdbc_source.load()
    jdbc_source.execute("""update "orders" set "status" = null where "id" = 7""", 'delete from "orders" where "id" = 8')
    jdbc_source.target.execute("delete from orders where id = 9")

    detail = jdbc_source.call("verify").expect(1).table["detail"]

    differences = {key["key"]: key["difference"] for key in detail["keys"]}
    assert differences == {"id=7": "changed", "id=8": "extra", "id=9": "missing"}


def test_a_missing_table_or_column_is_named(jdbc_source: JdbcSource) -> None:
    jdbc_source.create_orders()

    assert_table_failed(jdbc_source.run("ORDERS"), "ORDERS")
    assert_table_failed(jdbc_source.run(mode="merge", cursor="changed_at"), "changed_at")
