"""Creates an Airflow DAG for each job file in this directory."""

from datetime import UTC, datetime
from pathlib import Path

from tailrace_airflow.dags import job_dag

for job_file in sorted(Path(__file__).resolve().parent.glob("*.yaml")):
    globals()[f"dag_{job_file.stem}"] = job_dag(job_file, start_date=datetime(2027, 1, 1, tzinfo=UTC))
