"""Operators that run a job on a cluster."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from tailrace_airflow.compat import AirflowException, AirflowFailException, Asset, BaseOperator, conf
from tailrace_airflow.errors import InvalidRequestError, RunIdTaken, TailraceError, UnknownRun
from tailrace_airflow.groups import build_independent_groups
from tailrace_airflow.hooks import DEFAULT_CONNECTION, Submission, TailraceHook
from tailrace_airflow.job import Job, Table, build_name_index, collect_tags
from tailrace_airflow.names import NameIndex, Pattern
from tailrace_airflow.outlets import create_aliases, create_assets, filter_aliases
from tailrace_airflow.progress import format_failure
from tailrace_airflow.reports import Report
from tailrace_airflow.run_ids import correct_max_tries, derive_run_id, get_task_instance_key
from tailrace_airflow.settings import parse_bool
from tailrace_airflow.triggers import CANCEL_TIMEOUT_SECONDS, TailraceTrigger


class _JobOperator(BaseOperator):
    template_fields: Sequence[str] = ("job", "job_params", "tailrace_conn_id")
    ui_color = "#cfe8f3"

    def __init__(
        self,
        *,
        job: str | os.PathLike[str],
        job_params: Mapping[str, Any] | None = None,
        tailrace_conn_id: str = DEFAULT_CONNECTION,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.job = os.fspath(job) if isinstance(job, os.PathLike) else job
        self.job_params = job_params
        self.tailrace_conn_id = tailrace_conn_id

    @cached_property
    def hook(self) -> TailraceHook:
        return TailraceHook(self.tailrace_conn_id)

    def _read_job(self) -> Job:
        directory = self.dag.folder if self.has_dag() else ""  # type: ignore[no-untyped-call, unused-ignore]
        return Job.read(Path(directory, self.job))

    def _format_job_params(self) -> dict[str, str]:
        """Returns `job_params` as strings. Omits None values, so that those parameters keep their defaults."""
        return {name: _format_param(value) for name, value in (self.job_params or {}).items() if value is not None}


class TailraceOperator(_JobOperator):
    """Runs a job file on a cluster, and returns the report.

    A retry attaches to or resumes the same run. Clearing the task starts a new run, and killing it cancels the run.

    :param job: the job file's path, relative to the DAG file's directory. Its content is not an Airflow template.
    :param job_params: values for the job's `params`.
    :param tailrace_conn_id: a connection of the type `tailrace`.
    :param tables: names or patterns, as for `--table`; by default all.
    :param full_refresh: as `--full-refresh`.
    :param backfill: as `--backfill`.
    :param adopt: as `--adopt`.
    :param offsets: as `--offsets`, for a Kafka job.
    :param run_id: overrides the run id that is derived from the task instance.
    :param deferrable: wait in the triggerer; by default Airflow's `default_deferrable`.
    """

    template_fields: Sequence[str] = (
        *_JobOperator.template_fields,
        *("tables", "full_refresh", "backfill", "adopt", "offsets", "run_id"),
    )
    outlets: list[Any]

    def __init__(
        self,
        *,
        tables: str | Sequence[str] | None = None,
        full_refresh: bool | str = False,
        backfill: bool | str = False,
        adopt: bool | str = False,
        offsets: str | None = None,
        run_id: str | None = None,
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.tables = tables
        self.full_refresh = full_refresh
        self.backfill = backfill
        self.adopt = adopt
        self.offsets = offsets
        self.run_id = run_id
        default_deferrable = conf.getboolean("operators", "default_deferrable", fallback=False)
        self.deferrable = default_deferrable if deferrable is None else deferrable
        self._active_run_id: str | None = None
        if Asset and kwargs.get("outlets") is None and not self.outlets:
            self.outlets = self._infer_outlets()

    def execute(self, context: Any) -> Report:
        with _convert_to_airflow_errors():
            submission = Submission(
                run_id=self.run_id or derive_run_id(context),
                job=self._read_job().text,
                params=self._format_job_params(),
                tables=self._get_selected_tables(),
                adopt=parse_bool("adopt", self.adopt),
                full_refresh=parse_bool("full_refresh", self.full_refresh),
                backfill=parse_bool("backfill", self.backfill),
                offsets=self.offsets or "",
            )
            self.log.info("Tailrace run %s", submission.run_id)
            # Cache the settings now: `on_kill` runs in a signal handler, which cannot look up a connection.
            self.hook.settings  # noqa: B018
            self._active_run_id = submission.run_id
            try:
                if self.deferrable:
                    self.hook.submit(submission)
                    self._defer_to_trigger(context, submission.run_id)
                return self._handle_report(context, self.hook.run(submission))
            except RunIdTaken:
                if self.run_id:
                    raise
                raise InvalidRequestError(
                    "the job or its parameters have changed since this task's first try, which may have published "
                    "tables; clear the task to load afresh"
                ) from None

    def execute_complete(self, context: Any, run_id: str, event: Mapping[str, str] | None = None) -> Report:
        if event is None:
            # Airflow 2.3 calls this method without an event when a deferred task has been cleared.
            correct_max_tries(context)
        else:
            with _convert_to_airflow_errors(), suppress(UnknownRun):
                if "error" in event:
                    raise TailraceError(event["error"])
                if event["state"] != "unknown":
                    return self._handle_report(context, self.hook.wait(run_id))
        return self.execute(context)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Any) -> Any:
        if next_method == "__fail__":
            # The deferral has timed out or its trigger has crashed, and Airflow does not call `on_kill` in either case.
            self._active_run_id = self.run_id or derive_run_id(context)
            self.on_kill()
        return super().resume_execution(next_method, next_kwargs, context)

    def on_kill(self) -> None:
        if self._active_run_id is None:
            return
        try:
            report = self.hook.cancel(self._active_run_id, CANCEL_TIMEOUT_SECONDS)
            self.log.info("the Tailrace run %s has stopped: %s", self._active_run_id, report["state"])
        except TailraceError as error:
            self.log.warning("could not confirm that the Tailrace run %s has stopped: %s", self._active_run_id, error)

    def _get_selected_tables(self) -> list[str]:
        names = [self.tables] if isinstance(self.tables, str) else self.tables or []
        return [name for name in map(str, names) if name]

    def _defer_to_trigger(self, context: Any, run_id: str) -> None:
        self.defer(
            trigger=TailraceTrigger(self.tailrace_conn_id, run_id, get_task_instance_key(context["ti"])),
            method_name="execute_complete",
            kwargs={"run_id": run_id},
            timeout=self.execution_timeout,
        )

    def _handle_report(self, context: Any, report: Report) -> Report:
        if error_message := format_failure(report):
            if self.do_xcom_push:
                context["ti"].xcom_push(key="return_value", value=report)
            raise AirflowException(error_message)
        if aliases := filter_aliases(self.outlets):
            for asset in create_assets(self._get_loaded_tables(report)):
                for alias in aliases:
                    context["outlet_events"][alias].add(asset)
        return report

    def _get_loaded_tables(self, report: Report) -> list[Table]:
        job = self._read_job()
        loaded_names = {table["into"] for table in report["tables"]}
        if job.has_one_target:
            return [Table(None, Pattern(into).name, job.target) for into in sorted(loaded_names)]
        # The report does not include each table's target connection.
        entries = self.hook.resolve(job.text, self._format_job_params(), self._get_selected_tables())
        return [Table.from_resolved_entry(entry) for entry in entries if entry["into"] in loaded_names]

    def _infer_outlets(self) -> list[Any]:
        """Returns the tables' assets if they are known at parse time, or else an alias. `execute` reports errors."""
        is_literal = isinstance(self.job, str) and isinstance(self.tables, str | list | tuple | None)
        if is_literal and "{" not in f"{self.job}{self.tables}":
            with suppress(InvalidRequestError, ValueError):
                job = self._read_job()
                names = self._get_selected_tables()
                if job.tables and not names:
                    return create_assets(job.tables)
                if job.tables and not job.is_kafka:
                    indexes = {index for name in names for index in _get_name_index(job).find_matches(name)}
                    return create_assets(job.tables[index] for index in sorted(indexes))
        return create_aliases(self.dag_id)


class TailraceResolveOperator(_JobOperator):
    """Resolves a job's tables on the cluster, for `TailraceOperator.partial(...).expand(tables=...)`.

    Returns lists of table names. Tables related by `needs` share a list, and so do all tables of a job with `capture`.
    Pushes the job's tags to the XCom `tags`.
    """

    def execute(self, context: Any) -> list[list[str]]:
        with _convert_to_airflow_errors():
            job = self._read_job()
            entries = self.hook.resolve(job.text, self._format_job_params())
        self.log.info("active tables: %d", len(entries))
        context["ti"].xcom_push(key="tags", value=collect_tags(entries))
        # A replication slot has one reader at a time, and its tables must commit together.
        max_groups = 1 if job.is_capture else conf.getint("core", "max_map_length", fallback=1024)
        return build_independent_groups([Table.from_resolved_entry(entry) for entry in entries], max_groups)


@lru_cache(maxsize=16)
def _get_name_index(job: Job) -> NameIndex:
    return build_name_index(job.tables or [])


def _format_param(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


@contextmanager
def _convert_to_airflow_errors() -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise AirflowFailException(str(error)) from None
    except TailraceError as error:
        raise AirflowException(str(error)) from None
