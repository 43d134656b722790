"""`--backfill` and `verify --repair` reach the workers through the coordinator."""

from e2e.daily.orders import Orders
from harness import Cluster
from harness.assertions import assert_contains
from harness.markers import on_greenplum


@on_greenplum
def test_backfill_and_repair(orders: Orders, cluster: Cluster) -> None:
    orders.create(mode="merge", key="id", cursor="id", split_rows=4, split_by="id")
    cluster.submit(orders.build_job(select="id, upper(status) as status, updated_at")).expect()
    job = orders.tailrace.write_job_file(orders.build_job())

    assert_contains(cluster.submit(job).expect(1).table["error"], "--backfill")
    cluster.call("plan", job, "--backfill").expect()
    assert cluster.call("plan", job, "--full-refresh", "--json").expect().table["detail"]["expected_deleted_rows"] == 10
    assert cluster.submit(job, "--backfill").expect().table["rows"] == 10
    orders.assert_equal()

    orders.target.execute("update orders set status = 'damaged' where id = 7")
    keys = cluster.call("verify", job, "--json").expect(1).table["detail"]["keys"]
    assert keys == [{"key": "id=7", "difference": "changed", "columns": ["status"]}]
    assert cluster.call("verify", job, "--repair", "--json").expect().table["rows"] == 1
    orders.assert_equal()
