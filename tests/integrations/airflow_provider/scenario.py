"""One test's DAG, with the cluster and the schemas that it uses."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from harness import Cluster, Schema
from harness.airflow.dag_run import DagRun

BARRIER_SQL = "select pg_advisory_xact_lock_shared(1)"


class Scenario:
    """The source has the tables `first`, `second` and `third`, of three rows each."""

    def __init__(self, run: DagRun, source: Schema, target: Schema, cluster: Cluster) -> None:
        self.run = run
        self.airflow = run.airflow
        self.name = run.dag_id
        self.source = source
        self.target = target
        self.cluster = cluster

    def build_entry(self, table: str, **keys: object) -> dict[str, object]:
        """Returns an entry in append mode, so that a repeated load is detectable."""
        return {"from": self.source.qualify_table(table), "mode": "append", **keys}

    def add_job(self, *entries: Mapping[str, object], **keys: object) -> None:
        self.airflow.add_job(self.name, tables=entries, **keys)

    def schedule_operator(self, arguments: str = "", operator: str = "TailraceOperator") -> None:
        """Schedules one run of a DAG with one task, "load", of the class `operator`."""
        self._schedule(f"""
            from tailrace_airflow.operators import {operator}

            with DAG(NAME, default_args=DEFAULTS, **ONCE) as dag:
                {operator}(task_id="load", job=f"{{NAME}}.yaml", tailrace_conn_id=NAME, {arguments})
        """)

    def schedule_job_dag(self, arguments: str = "") -> None:
        self._schedule(f"""
            dag = job_dag(
                HERE / f"{{NAME}}.yaml", tailrace_conn_id=NAME, default_args=DEFAULTS,
                schedule="@once", start_date=START, {arguments}
            )
        """)

    def _schedule(self, code: str) -> None:
        preamble = f"""
            NAME = "{self.name}"
            DEFAULTS = {{"email": f"{{NAME}}@example.com", "retry_delay": timedelta(seconds=1)}}
        """
        self.airflow.add_dags(self.name, preamble + code)
        self.airflow.start()

    @contextmanager
    def hold_barrier(self) -> Iterator[None]:
        """Blocks the load of each table whose entry has `before=BARRIER_SQL`."""
        with self.target.connect() as connection:
            connection.execute("select pg_advisory_lock(1)")
            yield

    def wait_for_barrier_arrival(self) -> None:
        waiting_query = "select count(*) from pg_locks where locktype = 'advisory' and objid = 1 and not granted"
        self.airflow.wait_for(lambda: self.target.fetch_value(waiting_query), "a table to wait at the barrier")

    def count_target_rows(self) -> dict[str, int]:
        """Returns the row count of each non-empty target table."""
        return {table: count for table in self.target.list_tables() if (count := self.target.count_rows(f'"{table}"'))}

    def get_single_run(self) -> Any:
        (run,) = self.cluster.list_runs()
        return run

    def wait_for_cancellation(self) -> None:
        self.airflow.wait_for(lambda: self.get_single_run()["state"] == "cancelled", "the run to be cancelled")

    def __enter__(self) -> Scenario:
        for table in ("first", "second", "third"):
            self.source.execute(f"create table {table} as select generate_series(1, 3) as id")
        self.airflow.add_connection(self.name, self.cluster.url)
        return self

    def __exit__(self, *_: object) -> None:
        (self.airflow.dags / f"{self.name}.py").unlink(missing_ok=True)
        self.airflow.database.execute("delete from import_error")
