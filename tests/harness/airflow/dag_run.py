"""Inspects and controls the single run of a DAG."""

import json
from dataclasses import dataclass
from typing import Any

from harness.airflow.deployment import Airflow


@dataclass(frozen=True)
class DagRun:
    airflow: Airflow
    dag_id: str

    def list_task_instances(self, task_id: str = "load") -> list[dict[str, Any]]:
        """Returns the `task_instance` rows of `task_id`, ordered by map index."""
        query = "select to_jsonb(t) from task_instance t where dag_id = %s and task_id = %s"
        rows = self.airflow.database.fetch_column(query, [self.dag_id, task_id])
        # The newest Airflow keeps earlier tries in the same table.
        current = [row for row in rows if row.get("working_set", True)]
        return sorted(current, key=lambda row: row["map_index" if self.airflow.is_airflow_2 else "region_index"])

    def get_task_state(self, task_id: str = "load") -> str | None:
        return next((task["state"] for task in self.list_task_instances(task_id)), None)

    def wait_for_state(self, *states: str, task_id: str = "load") -> None:
        self.airflow.wait_for(lambda: self.get_task_state(task_id) in states, f"{task_id} to be {' or '.join(states)}")

    def wait_for_log(self, text: str, times: int = 1) -> None:
        self.airflow.wait_for(lambda: self.read_log().count(text) >= times, f"{text!r} in the log")

    def expect(self, state: str = "success") -> None:
        """Waits until the DAG run finishes, and asserts that its state is `state`."""
        query = "select state from dag_run where dag_id = %s and state in ('success', 'failed')"
        final_states = self.airflow.wait_for(
            lambda: self.airflow.database.fetch_column(query, [self.dag_id]), "the DAG run to end"
        )
        assert final_states == [state], self.read_log()[-6000:]

    def read_log(self) -> str:
        files = sorted((self.airflow.home / "logs" / f"dag_id={self.dag_id}").rglob("*.log"))
        return "".join(file.read_text(errors="replace") for file in files)

    def get_xcoms(self, task_id: str = "load") -> list[Any]:
        """Returns the return value of each instance of `task_id`, ordered by map index."""
        if self.airflow.is_airflow_2:
            query = "select value from xcom where dag_id = %s and task_id = %s and key = 'return_value'"
            values = self.airflow.database.fetch_column(f"{query} order by map_index", [self.dag_id, task_id])
            return [json.loads(value) for value in values]
        query = "select value from xcom_v2 where task_instance_id = %s and key = 'return_value'"
        return [
            value
            for task in self.list_task_instances(task_id)
            for value in self.airflow.database.fetch_column(query, [task["id"]])
        ]

    def list_asset_events(self) -> list[str]:
        query = "select uri from asset_event e join asset a on a.id = e.asset_id where source_dag_id = %s"
        return sorted(self.airflow.database.fetch_column(query, [self.dag_id]))

    def read_emails(self) -> list[str]:
        return [file.read_text() for file in sorted(self.airflow.home.glob(f"outbox/{self.dag_id}@*"))]

    def clear(self) -> None:
        self.airflow.call("airflow", "tasks", "clear", self.dag_id, "--yes")

    def mark_failed(self) -> None:
        self.airflow.run_script("mark_failed", self.dag_id, "load")
