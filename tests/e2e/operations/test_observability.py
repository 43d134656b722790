"""Health, reflection, metrics, logs, and the report's bottleneck."""

import json
import re
from typing import Any

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

from e2e.operations.grpc_probes import call_method, get_health, list_methods, open_channel
from e2e.operations.orders import ROWS, STAGED, Orders
from e2e.operations.synchronization import ReadBarrier
from harness import Cluster, Etcd, Node, Tailrace, endpoints, wait_until
from harness.failpoints import build_failpoint_env
from harness.jobs import configure_connection
from harness.markers import on_postgres
from harness.tailrace import REPOSITORY

TASK_METRICS = ["rows_total", "bytes_total", "source_wait_seconds_total", "target_wait_seconds_total"]
PROTO_FILES_BY_SERVICE = {
    "tailrace.v2.Coordinator": "proto/coordinator.proto",
    "tailrace.internal.WorkerService": "proto/worker.proto",
}


def get_enum_name(message: Any, field_name: str) -> str:
    enum_type = message.DESCRIPTOR.fields_by_name[field_name].enum_type
    return str(enum_type.values_by_number[getattr(message, field_name)].name)


def wait_for_metrics(node: Node, **expected: float) -> None:
    def get_actual_metrics() -> dict[str, float | None]:
        metrics = node.get_metrics()
        return {name: metrics.get(f"tailrace_{name}") for name in expected}

    try:
        wait_until(lambda: get_actual_metrics() == expected, "the metrics", 15)
    except TimeoutError:
        assert get_actual_metrics() == expected


def test_every_server_serves_health_and_reflection(tailrace: Tailrace, etcd: Etcd) -> None:
    expected_paths = {
        f"/{service}/{method}"
        for service, proto_file in PROTO_FILES_BY_SERVICE.items()
        for method in re.findall(r"\brpc (\w+)", (REPOSITORY / proto_file).read_text())
    }
    with Cluster(tailrace, etcd=etcd, coordinators=2, workers=1) as cluster:
        for node in cluster.coordinators + cluster.workers:
            with open_channel(node) as channel:
                assert get_health(channel) == "SERVING"
                served = list_methods(channel)
            assert "/grpc.health.v1.Health/Check" in served
            if node in cluster.coordinators:
                assert {path for path in served if path.startswith("/tailrace")} == expected_paths


def test_a_v1_call_fails_with_unimplemented(tailrace: Tailrace, etcd: Etcd) -> None:
    with Cluster(tailrace, etcd=etcd, workers=0) as cluster, open_channel(cluster.wait_for_leader()) as channel:
        call_method(channel, "/tailrace.v2.Coordinator/Ping")
        with pytest.raises(grpc.RpcError) as error:
            channel.unary_unary("/tailrace.v1.Coordinator/Ping")(b"", timeout=10)
    assert error.value.code() == grpc.StatusCode.UNIMPLEMENTED


@on_postgres
def test_a_reflection_only_client_submits_a_job_and_watches_typed_updates(
    tailrace: Tailrace, cluster: Cluster, orders: Orders
) -> None:
    job_text = tailrace.write_job_file(orders.build_job(load_path="copy")).read_text()
    watch_path = "/tailrace.v2.Coordinator/Watch"
    with open_channel(cluster.wait_for_leader()) as channel:
        call_method(channel, "/tailrace.v2.Coordinator/Submit", run_id="reflected", job=job_text)
        watch_method = list_methods(channel)[watch_path]
        request_class = GetMessageClass(watch_method.input_type)
        update_class = GetMessageClass(watch_method.output_type)
        watch_run = channel.unary_stream(watch_path, request_class.SerializeToString, update_class.FromString)
        updates = list(watch_run(request_class(run_id="reflected"), timeout=60))

    summary = updates[-1].summary
    assert get_enum_name(summary, "state") == "STATE_SUCCEEDED", updates[-1]
    assert (summary.run_id, summary.rows) == ("reflected", ROWS)
    assert not summary.HasField("error")
    assert updates[-1].table_count == 1

    # Updates after the first include only the tables that have changed.
    latest_reports = {table.index: table.report for update in updates for table in update.tables}
    assert list(latest_reports) == [0]
    report = latest_reports[0]
    assert (report.into, report.rows) == (orders.target.qualify_table("orders"), ROWS)
    assert get_enum_name(report, "state") == "STATE_SUCCEEDED"
    assert get_enum_name(report, "load_path") == "LOAD_PATH_COPY"
    orders.assert_loaded()


@on_postgres
def test_counters_match_the_loaded_rows_and_bytes(tailrace: Tailrace, orders: Orders, etcd: Etcd) -> None:
    with Cluster(tailrace, etcd=etcd) as cluster:
        leader = cluster.wait_for_leader()
        wait_for_metrics(leader, rows_total=0, retries_total=0, workers=2)
        writes = leader.get_metrics()["tailrace_etcd_writes_total"]
        cluster.submit(orders.build_job(**STAGED)).expect()

        wait_for_metrics(leader, rows_total=ROWS, retries_total=0)
        totals = leader.get_metrics()
        assert totals["tailrace_etcd_writes_total"] > writes
        text_bytes = orders.source.fetch_value("select sum(length(concat(id, amount, note)) + 3) from orders")
        assert totals["tailrace_bytes_total"] == text_bytes
        for name in (f"tailrace_{name}" for name in TASK_METRICS):
            assert totals[name] > 0
            assert sum(worker.get_metrics()[name] for worker in cluster.workers) == pytest.approx(
                totals[name], rel=0.01
            )

        for node in (leader, cluster.workers[0]):
            types = dict(
                re.findall(r"^# TYPE (\S+) (\S+)$", endpoints.fetch_text(node.port, "/metrics") or "", re.MULTILINE)
            )
            # OpenMetrics declares a counter without its suffix.
            for name in node.get_metrics():
                assert types[name.removesuffix("_total")] == ("counter" if name.endswith("_total") else "gauge")


@on_postgres
def test_gauges_follow_the_queue_and_retries_are_counted(tailrace: Tailrace, orders: Orders, etcd: Etcd) -> None:
    barrier, failpoint_env = ReadBarrier(orders.source), build_failpoint_env("publish.before_commit=error")
    queued_job = {
        "tables": [orders.build_entry(into=orders.target.qualify_table(f"copy_{number}")) for number in range(3)]
    }
    with Cluster(tailrace, etcd=etcd, workers=1, worker_args=["--slots", "1"], env=failpoint_env) as cluster:
        leader, (worker,) = cluster.wait_for_leader(), cluster.workers
        runs = [cluster.start_submit(barrier.job)]
        barrier.wait_for_reader()
        runs.append(cluster.start_submit(queued_job))
        wait_for_metrics(leader, active_runs=2, queued_tables=3)
        wait_for_metrics(worker, busy_slots=1)

        barrier.open()
        for run in runs:
            run.wait_for_result().expect()
        wait_for_metrics(leader, active_runs=0, queued_tables=0, retries_total=1)
        wait_for_metrics(worker, busy_slots=0)
        assert worker.terminate() == 0
        wait_for_metrics(leader, workers=0)


@on_postgres
def test_json_logs_include_run_table_and_split(tailrace: Tailrace, orders: Orders, etcd: Etcd) -> None:
    with Cluster(tailrace, etcd=etcd, workers=1, env={"TAILRACE_LOG_FORMAT": "json"}) as cluster:
        table = cluster.submit(orders.build_job(**STAGED), "--run-id", "nightly").expect().table

    def parse_log_events(node: Node) -> list[Any]:
        return [json.loads(line) for line in node.log.splitlines()]

    assert any("nightly" in str(event) for event in parse_log_events(cluster.coordinators[0]))
    spans = [event.get("span", {}) for event in parse_log_events(cluster.workers[0])]
    splits = {(span["run"], span["table"], span["split"]) for span in spans if "split" in span}
    assert splits == {("nightly", table["into"], split) for split in range(table["splits"])}


@on_postgres
def test_the_report_names_each_tables_bottleneck(tailrace: Tailrace, orders: Orders) -> None:
    name = orders.source.qualify_table
    orders.target.execute("""
        create table slow_target (id integer, amount integer, note text);
        create function dawdle() returns trigger language plpgsql as 'begin perform pg_sleep(2); return null; end';
        create trigger dawdle before insert on slow_target execute function dawdle()
    """)
    query = f"select * from {name('orders')} where id <> 1500 or pg_sleep(2) is not null"
    tables = [
        {"query": query, "into": name("slow_source"), "mode": "replace"},
        orders.build_entry(into=name("slow_target")),
    ]

    report = tailrace.run({"tables": tables}).expect().report
    assert [table["bottleneck"] for table in report["tables"]] == ["source", "target"]


@pytest.mark.parametrize(("connection", "bottleneck"), [("source", "source"), ("dwh", "target")])
@on_postgres
def test_a_rate_limit_counts_against_its_connection(
    tailrace: Tailrace, orders: Orders, connection: str, bottleneck: str
) -> None:
    configure_connection(tailrace, connection, max_rows_per_second=1200)
    assert tailrace.run(orders.build_job()).expect().table["bottleneck"] == bottleneck
