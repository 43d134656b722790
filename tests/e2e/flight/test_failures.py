"""Process failures during a read or write: a read is complete or raises an error, and a write is atomic."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.flight.client import FLIGHT_ERRORS, assert_rows, build_numbered_table, find_worker, get_run_id, get_sorted_ids
from harness import Cluster, Etcd, Schema, Tailrace, wait_until
from harness.barrier import hold_barrier
from harness.flight import FlightClient
from harness.jobs import build_entry
from harness.orders import create_orders

SHORT_LEASE = ["--lease", "2s"]
# The result exceeds the socket buffers and gRPC windows, so the worker is still sending when the client stops.
LARGE_QUERY = "select n as id, repeat('.', 1000) as note from (select generate_series(1, 10000000) as n) s"


@pytest.mark.parametrize("fault_target", ["worker", "session", "run"])
def test_an_interrupted_stream_ends_in_an_error(cluster: Cluster, source: Schema, fault_target: str) -> None:
    client = FlightClient(cluster.wait_for_leader())
    (endpoint,) = client.get_flight_info({"source": "source", "query": LARGE_QUERY}).endpoints
    stream = client.open_stream(endpoint)
    assert stream.read_chunk().data.num_rows

    if fault_target == "worker":
        find_worker(cluster, endpoint).kill()
    elif fault_target == "session":
        source.terminate_other_sessions()
    else:
        cluster.call("cancel", get_run_id(endpoint)).expect()

    with pytest.raises(FLIGHT_ERRORS):
        stream.read_all()


def test_a_cancelled_stream_releases_its_connection(tailrace: Tailrace, source: Schema, etcd: Etcd) -> None:
    tailrace.connections["source"] = {"url": source.url, "max_connections": 1}
    with Cluster(tailrace, etcd=etcd, workers=1) as cluster:
        client = FlightClient(cluster.wait_for_leader())
        stream = client.open_stream(client.get_flight_info({"source": "source", "query": LARGE_QUERY}).endpoints[0])
        stream.read_chunk()

        stream.cancel()

        assert get_sorted_ids(client.read({"source": "source", "query": "select 1 as id"})) == [1]


def test_streams_never_resume_from_another_snapshot(cluster: Cluster, source: Schema) -> None:
    create_orders(source)
    client, orders = (
        FlightClient(cluster.wait_for_leader()),
        {"source": "source", **build_entry(source, split_rows=200)},
    )
    endpoints = client.get_flight_info(orders).endpoints
    client.fetch(endpoints[:1])

    source.terminate_other_sessions()
    source.execute("update orders set id = -id")

    for endpoint in endpoints[1:]:
        with pytest.raises(FLIGHT_ERRORS):
            client.fetch([endpoint])
    assert get_sorted_ids(client.read(orders)) == list(range(-1000, 0))


@pytest.mark.slow
@pytest.mark.parametrize("failpoint", ["transfer.chunk", "publish.before_commit", "publish.after_commit"])
@pytest.mark.parametrize("action", ["kill", "stop", "error"])
def test_a_write_survives_a_worker_fault(
    tailrace: Tailrace, greenplum_target: Schema, etcd: Etcd, failpoint: str, action: str
) -> None:
    rows = build_numbered_table(5000)
    orders = {
        "target": "dwh",
        "into": greenplum_target.qualify_table("orders"),
        "mode": "append",
        "load_path": "segments",
    }
    with ThreadPoolExecutor() as pool, Cluster(tailrace, etcd=etcd, workers=0, coordinator_args=SHORT_LEASE) as cluster:
        faulty_worker = cluster.add_worker(env={"TAILRACE_FAILPOINTS": f"{failpoint}={action}"})
        cluster.wait_ready()

        write_future = pool.submit(FlightClient(cluster.wait_for_leader()).write, orders, rows, 500)
        wait_until(lambda: f"failpoint {failpoint}: {action}" in faulty_worker.log, "the fault")
        cluster.add_worker()

        assert write_future.result()["state"] == "succeeded"
        if action == "stop":
            faulty_worker.resume()
            cluster.wait_ready()
    assert_rows(greenplum_target, "orders", rows)


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["loading", "receiving"])
def test_after_the_leader_is_killed_the_same_run_id_loads_the_rows_once(
    tailrace: Tailrace, greenplum_target: Schema, etcd: Etcd, phase: str
) -> None:
    target, rows = greenplum_target, build_numbered_table(5000)
    with (
        ThreadPoolExecutor() as pool,
        Cluster(tailrace, etcd=etcd, coordinators=2, workers=1, coordinator_args=SHORT_LEASE) as cluster,
    ):
        leader = cluster.wait_for_leader()
        with hold_barrier(target) as barrier:
            orders = {
                "target": "dwh",
                "into": target.qualify_table("orders"),
                "mode": "append",
                "run_id": target.schema,
            }
            orders |= {"load_path": "segments", "after": f"select {barrier.sql_expression}"}
            if phase == "loading":
                finish = pool.submit(FlightClient(leader).write, orders, rows, 500).result
                barrier.wait_for_arrival()
            else:
                writer, _ = FlightClient(leader).begin_write(orders, rows.schema)
                writer.write_table(rows.slice(0, 2500))
                finish = writer.close
            leader.kill()
            with pytest.raises(FLIGHT_ERRORS):
                finish()
            assert not target.has_table("orders")

        report = FlightClient(cluster.wait_for_leader()).write(orders, rows)

    assert (report["state"], report["rows"]) == ("succeeded", 5000)
    assert_rows(target, "orders", rows)
