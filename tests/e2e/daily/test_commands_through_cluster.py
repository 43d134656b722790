"""With --coordinator, the commands that need a database work from a machine that has no connections."""

from e2e.daily.orders import Orders
from harness import Cluster
from harness.assertions import assert_contains
from harness.markers import on_greenplum


@on_greenplum
def test_database_commands_run_through_the_coordinator(orders: Orders, cluster: Cluster) -> None:
    orders.create(mode="merge", cursor="id", split_rows=2, split_by="id")
    discovered = cluster.call("discover", "source", "--schema", orders.source.schema, "--target", "dwh").expect()
    assert_contains(discovered.stdout, orders.name)
    job = orders.tailrace.write_job_file(orders.build_job(**{"from": orders.source.qualify_table("*"), "into": None}))
    assert_contains(cluster.call("resolve", job).expect().stdout, f"from: {orders.name}")

    cluster.call("state", "set", job, "--table", "orders", "2").expect()
    assert cluster.call("plan", job, "--json").expect().table["detail"] == orders.plan()
    assert cluster.submit(job).expect().table["rows"] == 9
    assert cluster.call("state", "show", job, "--json").expect().table["detail"]["position"] == "10"
    differing_keys = cluster.call("verify", job, "--json").expect(1).table["detail"]["keys"]
    assert differing_keys == [{"key": "id=1", "difference": "missing", "columns": []}]

    cluster.submit(job, "--full-refresh").expect()
    cluster.call("verify", job).expect()
    # The position is in the target, so a local run resumes from the cluster's position.
    assert orders.load_and_compare(split_rows=None)["rows"] == 0
