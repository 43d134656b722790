"""TPC-H's `lineitem` is loaded completely through Greenplum's segments, from one process and from a cluster."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pytest

from e2e.loads.support import limit_source_rate
from harness import Checksum, Cluster, Etcd, Postgres, Schema, Tailrace, load_lineitem
from harness.catalog import get_column_types, list_staging_tables
from harness.jobs import Json, build_job

SPLIT_COUNT = 12
TIMEOUT = 540


@dataclass(frozen=True)
class Lineitem:
    source: Schema
    checksum: Checksum

    def build_job(self, target: Schema, split_count: int | None = None) -> Json:
        splitting = {"split_rows": self.checksum.row_count // split_count} if split_count else {}
        return build_job(self.source, "lineitem", into=target.qualify_table("lineitem"), **splitting)

    def assert_loaded(self, target: Schema, report: Any, load_path: str = "native") -> None:
        assert (report["state"], report["rows"], report["rejected"]) == ("succeeded", self.checksum.row_count, 0)
        assert (report["load_path"], report["consistency"]) == (load_path, "snapshot")
        assert target.compute_checksum("lineitem") == self.checksum
        assert get_column_types(target, "lineitem") == get_column_types(self.source, "lineitem")
        assert list_staging_tables(target) == []


@pytest.fixture(scope="module", params=[0.02, pytest.param(0.5, marks=pytest.mark.slow)], ids=["120k", "3M"])
def generated_lineitem(request: pytest.FixtureRequest, postgres: Postgres) -> Iterator[Lineitem]:
    source = postgres.get_database("source").create_schema("loads_tpch")
    load_lineitem(source, request.param)
    yield Lineitem(source, source.compute_checksum("lineitem"))
    source.execute("drop schema loads_tpch cascade")


@pytest.fixture
def lineitem(generated_lineitem: Lineitem, tailrace: Tailrace) -> Lineitem:
    tailrace.connections["source"] = generated_lineitem.source.url
    return generated_lineitem


@pytest.fixture
def two_worker_cluster(
    lineitem: Lineitem, greenplum_target: Schema, tailrace: Tailrace, etcd: Etcd
) -> Iterator[Cluster]:
    """Rate-limited so that a test can kill a worker mid-load. Each worker has one slot, so that both get tasks."""
    limit_source_rate(tailrace, lineitem.source, lineitem.checksum.row_count // 4)
    with Cluster(tailrace, etcd=etcd, worker_args=["--slots", "1"]) as cluster:
        yield cluster


def test_run(tailrace: Tailrace, lineitem: Lineitem, target: Schema) -> None:
    report = tailrace.run(lineitem.build_job(target), timeout=TIMEOUT).expect().table

    lineitem.assert_loaded(target, report, "native" if target.is_greenplum else "copy")


def test_submit_in_splits_over_two_workers(
    two_worker_cluster: Cluster, lineitem: Lineitem, greenplum_target: Schema
) -> None:
    report = (
        two_worker_cluster.submit(lineitem.build_job(greenplum_target, SPLIT_COUNT), timeout=TIMEOUT).expect().table
    )

    lineitem.assert_loaded(greenplum_target, report)
    assert report["splits"] == pytest.approx(SPLIT_COUNT, abs=2)
    assert sorted(report["workers"]) == ["worker-1", "worker-2"]
    assert report["retries"] == 0


@pytest.mark.parametrize("killed_index", [0, 1], ids=["worker-1", "worker-2"])
def test_submit_with_a_worker_killed_half_way(
    two_worker_cluster: Cluster, lineitem: Lineitem, greenplum_target: Schema, killed_index: int
) -> None:
    """Runs once for each worker, since only one of them holds the snapshot."""
    worker = two_worker_cluster.workers[killed_index]
    submit = two_worker_cluster.start_submit(lineitem.build_job(greenplum_target, SPLIT_COUNT), "--run-id", "killed")
    row_threshold = lineitem.checksum.row_count / 5
    submit.wait_for(
        lambda: worker.get_metrics().get("tailrace_rows_total", 0) > row_threshold, "the worker to move rows", TIMEOUT
    )

    worker.kill()

    assert not greenplum_target.has_table("lineitem"), "the load ended before the kill"
    lineitem.assert_loaded(greenplum_target, submit.wait_for_result(TIMEOUT).expect().table)
    assert [listed["name"] for listed in two_worker_cluster.list_workers()] == [
        two_worker_cluster.workers[1 - killed_index].name
    ]
