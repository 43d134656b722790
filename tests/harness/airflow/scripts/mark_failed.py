"""Marks a task as failed."""

import sys
from pathlib import Path

from airflow.models.dagrun import DagRun

result_file, dag_id, task_id = sys.argv[1:]
(run,) = DagRun.find(dag_id=dag_id)
run.get_task_instance(task_id).set_state("failed")
Path(result_file).write_text("null")
