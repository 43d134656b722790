"""Executes a TailraceOperator as Airflow's task process does, which excludes scheduler latency."""

import json
import os
import uuid
from pathlib import Path

from bench.peers.task import Task, measure_rate
from tailrace_airflow.operators import TailraceOperator


def main() -> None:
    task, job = Task.read(), Path("operator-job.yaml").absolute()
    os.environ["AIRFLOW_CONN_TAILRACE_DEFAULT"] = json.dumps({"conn_type": "tailrace", "host": task.cluster})
    entry = {"from": task.source.name, "into": task.target.name}
    job.write_text(json.dumps({"source": task.source.connection, "target": task.target.connection, "tables": [entry]}))
    operator = TailraceOperator(task_id="load", job=job, run_id=uuid.uuid4().hex)
    # Reading a connection imports more Airflow modules, which counts as startup time.
    operator.hook.settings  # noqa: B018
    with measure_rate(task.rows):
        operator.execute({})


if __name__ == "__main__":
    main()
