"""Runs that a cluster has stored in etcd."""

from dataclasses import replace

from compatibility.environment import Environment
from compatibility.scenarios.base import Job, Scenario, Target, get_values, index_by_target, read_rows
from compatibility.scenarios.kafka import COLUMNS, TOPIC_KEYS, create_order
from compatibility.scenarios.orders import FIRST_ROWS, PostgresOrders, define_append, define_append_by_id
from harness import Cluster, wait_until

FINISHED = Job("finished", [define_append_by_id("raw.finished")])
# Its hook fails until the table `load_log` exists.
FAILED = Job("failed", [define_append("raw.failed", after="insert into public.load_log values (1)")])
# etcd also stores what the wildcard has matched.
UNFINISHED = Job(
    "nightly/unfinished",
    [
        define_append("raw.published", **{"from": "shop.orders_view"}),
        define_append("raw.pending", needs="raw.published", **{"from": "shop.order?"}),
    ],
)


class ClusterRuns(PostgresOrders):
    """A run that succeeded, one that failed, and one whose cluster was killed between its two tables."""

    name = "cluster_runs"
    resources = ("postgres_source", "warehouse", "etcd")
    jobs = (FINISHED, FAILED, UNFINISHED)

    def run_first_loads(self, environment: Environment) -> None:
        with environment.create_cluster() as cluster:
            worker = cluster.add_worker("--slots=2")
            cluster.submit(FINISHED.definition, *FINISHED.first_run_arguments).expect()
            cluster.submit(FAILED.definition, *FAILED.first_run_arguments).expect(1)
            worker.terminate()
            worker = cluster.add_worker("--slots=2", env={"TAILRACE_FAILPOINTS": "publish.before_commit=stop@2"})
            job_file = environment.tailrace.write_job_file(UNFINISHED.definition)
            cluster.call("submit", job_file, *UNFINISHED.first_run_arguments).expect()
            worker.wait_for(lambda: "failpoint" in worker.log, "the worker to stop before raw.pending commits")

    def assert_continues(self, environment: Environment) -> None:
        published = UNFINISHED.targets[0]
        rows_before = read_rows(environment, UNFINISHED, published)
        with environment.create_cluster() as cluster:
            states = {run["run_id"]: run["state"] for run in cluster.list_runs()}
            assert states == {"finished": "succeeded", "failed": "failed", "nightly/unfinished": "running"}
            assert index_by_target(cluster.get_status("finished"))["raw.finished"]["rows"] == len(FIRST_ROWS)
            assert "load_log" in index_by_target(cluster.get_status("failed"))["raw.failed"]["error"]

            # The unfinished run resumes from its stored job, with no client.
            cluster.add_worker()
            assert _wait_for_final_state(cluster, UNFINISHED.run_id) == "succeeded"
            environment.warehouse.execute("create table public.load_log (id int)")
            cluster.call("retry", FAILED.run_id, "--wait").expect()
            for job in self.jobs:
                cluster.submit(job.definition, *job.first_run_arguments).expect()
                for target in job.targets:
                    assert get_values(read_rows(environment, job, target)) == FIRST_ROWS, target.into
        assert read_rows(environment, UNFINISHED, published) == rows_before
        self.change_source(environment)
        self.assert_next_runs(environment)


class FollowingRun(Scenario):
    """A finished run of a topic, and one with --follow whose cluster was killed after its first batch."""

    name = "following_run"
    resources = ("topic", "warehouse", "etcd")
    target = Target(
        "raw.orders",
        {"from": "Order", "columns": COLUMNS},
        position="0=1,1=0",
        first_rows=[(1, "paid")],
        next_rows=[(1, "paid"), (2, "added")],
        max_row_count=1,
        untouched_ids=[1],
    )
    job = Job("unfinished", [target], {**TOPIC_KEYS, "commit_interval": "100ms"}, first_arguments=["--follow"])
    finished_job = Job("finished", [replace(target, into="raw.finished")], TOPIC_KEYS)
    jobs = (finished_job, job)

    def fill_source(self, environment: Environment) -> None:
        environment.topic.produce([create_order(0, 10, 1, "paid")])

    def change_source(self, environment: Environment) -> None:
        environment.topic.produce([create_order(0, 20, 2, "added")])

    def run_first_loads(self, environment: Environment) -> None:
        with environment.create_cluster() as cluster:
            cluster.add_worker("--slots=2")
            cluster.submit(self.finished_job.definition, *self.finished_job.first_run_arguments).expect()
            job_file = environment.tailrace.write_job_file(self.job.definition)
            cluster.call("submit", job_file, *self.job.first_run_arguments).expect()
            self._wait_for_rows(environment, 1)

    def assert_continues(self, environment: Environment) -> None:
        self.assert_positions(environment)
        (first_row,) = read_rows(environment, self.job, self.target)
        self.change_source(environment)
        with environment.create_cluster() as cluster:
            partitions = cluster.get_status("finished")["topic"]["partitions"]
            assert [partition["offset"] for partition in partitions] == [1, 0]
            cluster.add_worker()
            self._wait_for_rows(environment, 2)
            report = cluster.call("cancel", self.job.run_id, "--json").expect().report
        assert (report["state"], report["tables"][0]["error"]) == ("cancelled", None)
        rows = read_rows(environment, self.job, self.target)
        assert get_values(rows) == self.target.next_rows
        assert first_row in rows

    def _wait_for_rows(self, environment: Environment, row_count: int) -> None:
        def has_rows() -> bool:
            return len(read_rows(environment, self.job, self.target)) >= row_count

        wait_until(has_rows, f"{self.target.into} to have {row_count} rows", timeout=120)


def _wait_for_final_state(cluster: Cluster, run_id: str) -> str:
    def get_final_state() -> str | None:
        state: str = cluster.get_status(run_id)["state"]
        return None if state in ("pending", "running") else state

    return wait_until(get_final_state, f"the run {run_id} to end", timeout=120, interval=0.2)
