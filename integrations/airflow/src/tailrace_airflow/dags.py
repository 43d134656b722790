"""Builds one DAG for a job file. The only I/O is reading that file."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import Any, Literal

from tailrace_airflow.compat import DAG, BaseOperator, XComArg
from tailrace_airflow.dbt import DbtBuildOperator
from tailrace_airflow.errors import InvalidRequestError
from tailrace_airflow.groups import build_ordered_groups
from tailrace_airflow.hooks import DEFAULT_CONNECTION
from tailrace_airflow.job import Job, Table
from tailrace_airflow.operators import TailraceOperator, TailraceResolveOperator
from tailrace_airflow.outlets import create_aliases


def job_dag(
    job: str | os.PathLike[str],
    *,
    per: Literal["table", "job"] = "table",
    job_params: Mapping[str, Any] | None = None,
    tailrace_conn_id: str = DEFAULT_CONNECTION,
    load_args: Mapping[str, Any] | None = None,
    dbt_args: Mapping[str, Any] | None = None,
    dag_id: str | None = None,
    schedule: Any = None,
    **dag_args: Any,
) -> DAG:
    """Returns a DAG that loads the job's tables, then builds the dbt models that have the job's tags.

    An invalid job fails its tasks, not the import of the DAG file, which may define other DAGs.

    :param job: the job file's absolute path.
    :param per: "table" for one task per table, or "job" for a single task. A Kafka job or a job with `capture`
        always has a single task.
    :param load_args: additional arguments for each `TailraceOperator`.
    :param dbt_args: arguments for `DbtBuildOperator`; without them there is no dbt task.
    :param dag_id: by default the file's name without its extension.
    :param schedule: the DAG's `schedule`, which Airflow 2.3 calls `schedule_interval`.
    :param dag_args: additional arguments for the DAG. By default, `catchup` is False and `max_active_runs` is 1.
    """
    path = Path(job)
    load_args = dict(load_args or {})
    if not path.is_absolute():
        raise ValueError(f'`job` must be an absolute path, such as Path(__file__).parent / "{path}"')
    if per not in ("table", "job"):
        raise ValueError(f'`per` must be "table" or "job", not {per!r}')
    if per == "table" and (conflicting_keys := {"tables", "run_id"} & load_args.keys()):
        raise ValueError(f'`{min(conflicting_keys)}` in `load_args` requires per="job"')
    try:
        parsed_job = Job.read(path)
    except InvalidRequestError:
        parsed_job = Job("")
    common_args: dict[str, Any] = {"job": str(path), "job_params": job_params, "tailrace_conn_id": tailrace_conn_id}
    is_per_table = per == "table" and not (parsed_job.is_kafka or parsed_job.is_capture)
    is_mapped = is_per_table and parsed_job.tables is None
    must_resolve_tags = dbt_args is not None and "tags" not in dbt_args and parsed_job.tags is None

    schedule_key = "schedule" if "schedule" in signature(DAG.__init__).parameters else "schedule_interval"
    dag_args = {schedule_key: schedule, "catchup": False, "max_active_runs": 1, **dag_args}
    with DAG(dag_id or _sanitize_id(path.stem), **dag_args) as dag:
        resolve_task = (
            TailraceResolveOperator(task_id="resolve", **common_args) if is_mapped or must_resolve_tags else None
        )
        if resolve_task and is_mapped:
            load_tasks = [_create_mapped_task(resolve_task, dag.dag_id, common_args | load_args)]
        elif parsed_job.tables and is_per_table:
            load_tasks = _create_table_tasks(parsed_job.tables, common_args | load_args)
        else:
            load_tasks = [TailraceOperator(task_id="load", **common_args | load_args)]
            if resolve_task:
                resolve_task.set_downstream(load_tasks)
        if dbt_args is not None:
            # A wildcard entry may match no table, so prefer the resolved tags to those in the job file.
            tag_args: dict[str, Any] = (
                {"tags_from": resolve_task.task_id} if resolve_task else {"tags": parsed_job.tags}
            )
            dbt_task = DbtBuildOperator(task_id="dbt", **({} if "tags" in dbt_args else tag_args), **dbt_args)
            dbt_task.set_upstream(load_tasks)
    return dag


def _create_table_tasks(tables: Sequence[Table], arguments: Mapping[str, Any]) -> list[Any]:
    groups = build_ordered_groups(tables)
    tasks = [
        TailraceOperator(task_id=f"load_{_sanitize_id(group.table_names[0])}", tables=group.table_names, **arguments)
        for group in groups
    ]
    for task, group in zip(tasks, groups, strict=True):
        task.set_upstream([tasks[index] for index in group.dependencies])
    return tasks


def _create_mapped_task(resolve_task: TailraceResolveOperator, dag_id: str, arguments: Mapping[str, Any]) -> Any:
    default_arguments: dict[str, Any] = {"outlets": aliases} if (aliases := create_aliases(dag_id)) else {}
    if "map_index_template" in signature(BaseOperator.__init__).parameters:
        default_arguments["map_index_template"] = "{{ task.tables | join(', ') | truncate(200) }}"
    return TailraceOperator.partial(task_id="load", **{**default_arguments, **arguments}).expand(
        tables=XComArg(resolve_task)
    )


def _sanitize_id(name: str) -> str:
    """Replaces the characters that an Airflow id cannot contain, and then appends a hash to keep ids distinct."""
    sanitized = re.sub(r"[^\w.-]|\.(?=\.)", "_", name)[:200]
    return name if sanitized == name else f"{sanitized}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
