"""Rows that are deleted in the source."""

from e2e.mysql.orders_job import COLUMNS, MySqlOrdersJob, build_order


def discover_job(orders_job: MySqlOrdersJob) -> str:
    return (
        orders_job.tailrace.call("discover", "source", "--schema", orders_job.source.database, "--target", "dwh")
        .expect()
        .stdout
    )


def test_the_discovered_job_follows_deletes(orders_job: MySqlOrdersJob) -> None:
    orders_job.create()
    job = discover_job(orders_job)
    orders_job.tailrace.run(job).expect()
    orders_job.source.execute("delete from orders where id in (2, 10)")

    assert orders_job.tailrace.run(job).expect().table["deleted"] == 2

    orders_job.assert_equal()


def test_the_discovered_job_follows_updates_of_a_table_with_only_a_creation_time(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(COLUMNS.replace("updated_at", "created_at"))
    job = discover_job(orders_job)
    orders_job.tailrace.run(job).expect()
    orders_job.upsert(build_order(2, status="paid"))

    orders_job.tailrace.run(job).expect()

    orders_job.assert_equal()


def test_a_table_loads_after_its_newest_rows_are_deleted(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(mode="append", cursor="updated_at")
    orders_job.load()
    orders_job.source.execute("delete from orders where id > 5")
    orders_job.load()
    orders_job.upsert(build_order(11, on_day=6))

    assert orders_job.load()["rows"] == 1

    assert orders_job.fetch_ids() == list(range(1, 12))
