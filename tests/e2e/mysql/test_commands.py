"""`discover`, `plan` and `verify`, standalone and through a cluster."""

import pytest

from e2e.mysql.orders_job import MySqlOrdersJob, build_order, on_both_targets, on_greenplum
from harness import Cluster, Etcd
from harness.assertions import assert_contains
from harness.catalog import get_column_types


def verify_and_get_differences(orders_job: MySqlOrdersJob, **keys: object) -> dict[str, str]:
    table = orders_job.call("verify", **keys).expect(1).table
    assert "detail" in table, table["error"]
    return {difference["key"]: difference["difference"] for difference in table["detail"]["keys"]}


def test_the_discovered_job_loads_the_database_incrementally(orders_job: MySqlOrdersJob) -> None:
    orders_job.create()
    orders_job.source.execute("""
        create table `Order Items` (line int, shop int, primary key (shop, line));
        create table notes (body text); create view seen as select 1; analyze table orders
    """)

    job = orders_job.tailrace.call("discover", "source", "--target", "dwh").expect().stdout

    assert_contains(job, "cursor: updated_at", "mode: merge", "shop, line")
    assert not any(name in job for name in ("information_schema", "performance_schema", "mysql.", "sys."))
    job = (
        orders_job.tailrace.call("discover", "source", "--schema", orders_job.source.database, "--target", "dwh")
        .expect()
        .stdout
    )
    orders_job.tailrace.run(job).expect()
    orders_job.upsert(build_order(11), build_order(3, on_day=12, status="paid"))
    orders_job.tailrace.run(job).expect()
    orders_job.assert_equal()
    assert orders_job.target.list_tables() == ["Order Items", "notes", "orders"]


@on_greenplum
def test_plan_shows_what_run_does_and_writes_nothing(orders_job: MySqlOrdersJob) -> None:
    orders_job.create("id int primary key, big bigint unsigned", [(n, n) for n in range(900)], split_rows=300)
    orders_job.source.execute("analyze table orders")

    planned = orders_job.call("plan").expect().table["detail"]

    assert orders_job.target.list_tables() == []
    assert (planned["distributed_by"], planned["missing_grants"], planned["staged"]) == (["id"], [], True)
    assert 450 < planned["expected_rows"] < 1800
    assert planned["skew"] < 1.3
    assert_contains(planned["source"], f":{orders_job.source.port}")
    assert_contains(" ".join(planned["ddl"]), "numeric(20,0)")
    assert orders_job.call("plan", select="id, 1 as one", distributed_by="one").table["detail"]["skew"] == 2
    report = orders_job.load_and_compare()
    assert (planned["splits"], planned["consistency"]) == (report["splits"], report["consistency"])
    assert get_column_types(orders_job.target, "orders") == {"id": "integer", "big": "numeric(20,0)"}


def test_plan_reports_the_missing_grant(orders_job: MySqlOrdersJob, schema: str) -> None:
    orders_job.create()
    orders_job.source.execute(f"create user {schema}; grant insert on {schema}.* to {schema}")
    orders_job.tailrace.connections["source"] = orders_job.source.url.replace("root@", f"{schema}@")

    grants = orders_job.call("plan").expect(1).table["detail"]["missing_grants"]

    orders_job.source.execute("\n".join(grants))
    orders_job.load_and_compare()


@on_both_targets
def test_verify_names_the_keys_that_differ(orders_job: MySqlOrdersJob) -> None:
    orders_job.create("id int primary key, status text", [(n, "new") for n in range(5000)])
    orders_job.load()
    assert orders_job.call("verify").expect().table["detail"]["source_rows"] == 5000

    orders_job.target.execute("""
        update orders set status = 'neW' where id = 7; update orders set status = 'new ' where id = 8;
        delete from orders where id = 2345; insert into orders values (5001, 'new')
    """)

    assert verify_and_get_differences(orders_job) == {
        "id=7": "changed",
        "id=8": "changed",
        "id=2345": "missing",
        "id=5001": "extra",
    }


def test_verify_with_a_key_that_the_two_sides_sort_differently(orders_job: MySqlOrdersJob) -> None:
    rows = [(f"{start}{n}", n) for start in ("a", "B", "_", "é", "Я") for n in range(400)]
    orders_job.create("code varchar(9) collate utf8mb4_general_ci primary key, n int", rows)
    orders_job.load()
    orders_job.call("verify").expect()

    orders_job.source.execute("update orders set n = null where code = 'B7'")

    assert list(verify_and_get_differences(orders_job).values()) == ["changed"]


def test_verify_without_a_key_counts_identical_rows(orders_job: MySqlOrdersJob) -> None:
    orders_job.create("a text, b text", [("x", None), ("x", None), (None, "x"), ("", "x")])
    orders_job.load()
    orders_job.call("verify").expect()

    orders_job.source.execute("update orders set a = null, b = 'x' where b is null")

    detail = orders_job.call("verify").expect(1).table["detail"]
    assert (detail["source_rows"], detail["target_rows"]) == (4, 4)


def test_verify_accounts_for_configured_value_conversions(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(
        "id int primary key, note text, n int", [(1, "a\0b", 5)], replace_nul="?", columns={"n": "numeric(9,2)"}
    )
    orders_job.load()

    orders_job.call("verify").expect()


@on_greenplum
@pytest.mark.slow
def test_through_a_cluster(orders_job: MySqlOrdersJob, etcd: Etcd) -> None:
    orders_job.create(mode="merge", cursor="updated_at", split_rows=3)
    job = orders_job.tailrace.write_job_file(orders_job.build_job())
    with Cluster(orders_job.tailrace, etcd=etcd) as cluster:
        assert_contains(
            cluster.call("discover", "source", "--schema", orders_job.source.database).expect().stdout, orders_job.name
        )
        cluster.call("plan", job).expect()
        cluster.submit(job).expect()
        cluster.call("verify", job).expect()
    orders_job.assert_equal()
