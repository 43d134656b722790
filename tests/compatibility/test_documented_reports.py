"""Each field of `--json` that a release's docs name is still there, with its type."""

import tomllib
from itertools import chain
from typing import Any

from compatibility.records import FIXTURE_DIRECTORY
from harness import Cluster, Schema, Tailrace, Topic

DOCUMENTED_FIELDS = [tomllib.loads(file.read_text()) for file in sorted(FIXTURE_DIRECTORY.glob("*/reports.toml"))]
PYTHON_TYPES: dict[str, list[type]] = {
    "string": [str],
    "integer": [int],
    "number": [int, float],
    "boolean": [bool],
    "array": [list],
    "object": [dict],
    "null": [type(None)],
}


def assert_fields(value: Any, section: str) -> None:
    """`section` is a table of reports.toml."""
    fields = [field for release in DOCUMENTED_FIELDS for field in release[section].items()]
    assert fields
    for path, type_names in fields:
        values = [value]
        for step in path.split("."):
            values = list(chain.from_iterable(values)) if step == "[]" else [parent[step] for parent in values]
        expected_types = [python_type for name in type_names.split(" or ") for python_type in PYTHON_TYPES[name]]
        assert values, f"{section}: the report has no {path}"
        assert all(type(item) in expected_types for item in values), f"{section}: {path} is {values}, not {type_names}"


def assert_report_fields(report: Any) -> None:
    assert_fields(report, "summary")
    (table,) = report["tables"]
    assert_fields(table, "table")


def create_orders_job(source: Schema) -> dict[str, Any]:
    source.execute("create table orders as select id, 'open'::text as status from generate_series(1, 100) id")
    source.execute("alter table orders add primary key (id); analyze orders")
    return {"tables": [{"from": source.qualify_table("orders"), "mode": "merge", "cursor": "id"}]}


def test_run_reports(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    # The NULL cursor gives the report a note, and a load with splits always reports `expected_rows`.
    source.execute("create table orders as select nullif(id, 1) as id from generate_series(1, 100) id; analyze orders")
    entry = {
        "from": source.qualify_table("orders"),
        "mode": "append",
        "cursor": "id",
        "split_by": "id",
        "split_rows": 50,
    }
    job = {"tables": [entry]}
    succeeded = tailrace.run(job, "--run-id", "nightly").expect()
    assert_report_fields(succeeded.report)
    assert_fields(succeeded.table, "loaded_table")
    assert (succeeded.report["state"], succeeded.table["state"]) == ("succeeded", "succeeded")
    assert (succeeded.table["load_path"], succeeded.table["consistency"]) == ("copy", "snapshot")

    failed = tailrace.run({"tables": [{"from": source.qualify_table("missing")}]}).expect(1)
    assert_report_fields(failed.report)
    assert_fields(failed.table, "failed_table")
    assert (failed.report["state"], failed.table["state"]) == ("failed", "failed")

    refused = tailrace.run({**job, "name": "another"}, "--run-id", "nightly").expect(2)
    assert_fields(refused.report, "refused")


def test_plan_state_and_verify_reports(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    job_file = tailrace.write_job_file(create_orders_job(source))
    plan = tailrace.call("plan", job_file, "--json").expect()
    tailrace.run(job_file).expect()
    state = tailrace.call("state", "show", job_file, "--json").expect()
    postgres_target.execute(
        "delete from orders where id = 1; update orders set status = 'edited' where id = 50;"
        "insert into orders values (101, 'open')"
    )
    verify = tailrace.call("verify", job_file, "--json").expect(1)

    for section, result in {"plan": plan, "state": state, "verify": verify}.items():
        assert_report_fields(result.report)
        assert_fields(result.table["detail"], section)
    assert {key["difference"] for key in verify.table["detail"]["keys"]} == {"missing", "changed", "extra"}


def test_topic_report(tailrace: Tailrace, topic: Topic, postgres_target: Schema) -> None:
    topic.produce([{"id": 1}])
    job = {"source": "bus", "topic": topic.name, "tables": [{"into": postgres_target.qualify_table("events")}]}
    report = tailrace.run(job).expect().report
    assert_report_fields(report)
    assert_fields(report["topic"], "topic")


def test_cluster_reports(source: Schema, postgres_target: Schema, cluster: Cluster) -> None:
    assert_report_fields(cluster.submit(create_orders_job(source), "--run-id", "nightly").expect().report)
    assert_report_fields(cluster.get_status("nightly"))
    assert_report_fields(cluster.call("retry", "nightly", "--wait", "--json").expect().report)
    (run,) = cluster.list_runs()
    assert_fields(run, "summary")
    assert_fields(cluster.list_workers()[0], "worker")
