"""Runs many histories as the tables of one capture."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from e2e.histories.capture.execution import CaptureExecution
from e2e.histories.execution import Failure, SourceDatabase
from e2e.histories.history import History
from e2e.histories.runner import RUN_TIMEOUT, check_result
from e2e.histories.schedule import RUN_COUNT, Schedule
from harness import Schema, Tailrace, wait_until

_WAITING_MESSAGE = "waiting for the source's open transactions"


@dataclass(frozen=True)
class CaptureRunner:
    tailrace: Tailrace
    source: SourceDatabase
    target: Schema

    def run_schedules(self, schedules: Iterable[Schedule]) -> list[Failure]:
        """A history ends at its first failure."""
        source = self.source
        schema = source.schema if isinstance(source, Schema) else source.database
        # An unqualified `from` needs the search path.
        options = f"?options=-csearch_path%3D{schema}" if isinstance(source, Schema) else ""
        self.tailrace.connections["source"] = source.url + options
        with ExitStack() as stack:
            source_connection = stack.enter_context(closing(source.connect()))
            target_connection = stack.enter_context(self.target.connect())
            histories = [History.build(schedule, schema) for schedule in schedules]
            executions = [
                stack.enter_context(closing(CaptureExecution(history, source, source_connection, target_connection)))
                for history in histories
            ]
            for _ in range(RUN_COUNT):
                for execution in executions:
                    if execution.failure is None:
                        execution.prepare_next_run()
                while any(execution.is_pending for execution in executions):
                    # A table that a job leaves out would be removed from the capture.
                    self._run_job([execution for execution in executions if execution.failure is None])
            return [execution.failure for execution in executions if execution.failure]

    def _run_job(self, executions: list[CaptureExecution]) -> None:
        entries = [execution.build_entry(self.target.schema) for execution in executions]
        run = self.tailrace.start_run({"name": self.target.schema, "capture": "log", "tables": entries})
        wait_until(lambda: not run.is_running or _WAITING_MESSAGE in run.log, "the run to end or to wait", RUN_TIMEOUT)
        if run.is_running:
            # A table needs a snapshot, which cannot start while any history has a late transaction.
            for execution in executions:
                execution.close()
        check_result(run.wait_for_result(RUN_TIMEOUT), executions, entries)
