"""`verify` names the columns that differ, and `--repair` writes only the rows that do."""

from e2e.mysql.orders_job import MySqlOrdersJob, on_both_targets


@on_both_targets
def test_the_rows_that_verify_names_are_repaired(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(mode="merge", cursor="updated_at", deletes=True)
    orders_job.load()
    orders_job.target.execute("""
        update orders set status = 'damaged', updated_at = null where id = 2; delete from orders where id = 3;
        insert into orders values (99)
    """)

    differences = orders_job.call("verify").expect(1).table["detail"]["keys"]
    report = orders_job.call("verify", "--repair").expect().table

    assert {key["key"]: key.get("columns", []) for key in differences} == {
        "id=2": ["status", "updated_at"],
        "id=3": [],
        "id=99": [],
    }
    assert (report["rows"], report["deleted"]) == (2, 1)
    orders_job.assert_equal()
