"""Imports a DAG file, and reports its DAGs and the network calls made during the import."""

import json
import runpy
import sys
from pathlib import Path
from typing import Any

from airflow.providers_manager import ProvidersManager

import tailrace_airflow
from tailrace_airflow.compat import DAG

result_file, file = sys.argv[1:]
network_calls: list[str] = []
AUDITED_EVENTS = ("socket.connect", "socket.getaddrinfo")
sys.addaudithook(
    lambda event, arguments: network_calls.append(f"{event} {arguments}") if event in AUDITED_EVENTS else None
)
dags = [value for value in runpy.run_path(file).values() if isinstance(value, DAG)]
during_import = list(network_calls)


def describe_task(task: Any) -> dict[str, Any]:
    return {
        "after": sorted(task.upstream_task_ids),
        "is_mapped": type(task).__name__ == "MappedOperator",
        "outlets": [getattr(outlet, "uri", None) or outlet.name for outlet in task.outlets or []],
        **{name: getattr(task, name, None) for name in ("tables", "tags", "tags_from")},
    }


description = {
    "dags": {dag.dag_id: {task.task_id: describe_task(task) for task in dag.tasks} for dag in dags},
    "outside": during_import,
    "package": tailrace_airflow.__file__,
    "hook": ProvidersManager().hooks["tailrace"].hook_class_name,
}
Path(result_file).write_text(json.dumps(description))
