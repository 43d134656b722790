"""Runs many histories at once, as the entries of one job, which saves a process and its connections for each."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from e2e.histories.execution import Failure, HistoryExecution
from e2e.histories.history import History
from e2e.histories.remedies import Remedy
from e2e.histories.schedule import Schedule
from harness import Result, Schema, Tailrace

RUN_TIMEOUT = 300


@dataclass(frozen=True)
class HistoryRunner:
    tailrace: Tailrace
    source: Schema
    target: Schema

    def run_schedules(self, schedules: Iterable[Schedule]) -> list[Failure]:
        """A history ends at its first failure."""
        # An unqualified `from` needs the search path.
        self.tailrace.connections["source"] = f"{self.source.url}?options=-csearch_path%3D{self.source.schema}"
        histories = [History.build(schedule, self.source.schema) for schedule in schedules]
        # An open transaction makes every table of the database re-read rows, which could hide a missed row.
        failures = self._run_batch([history for history in histories if not history.has_late_transaction])
        failures += self._run_batch([history for history in histories if history.has_late_transaction])
        return sorted(failures, key=lambda failure: failure.seed)

    def _run_batch(self, histories: list[History]) -> list[Failure]:
        with ExitStack() as stack:
            source_connection = stack.enter_context(self.source.connect())
            target_connection = stack.enter_context(self.target.connect())
            executions = [
                stack.enter_context(
                    closing(HistoryExecution(history, self.source, source_connection, target_connection))
                )
                for history in histories
            ]
            for index in range(max((len(history.runs) for history in histories), default=0)):
                for execution in executions:
                    if execution.failure is None and index < len(execution.history.runs):
                        execution.prepare_next_run()
                while pending := [execution for execution in executions if execution.is_pending]:
                    # The flag applies to a whole job, so the tables that need it wait for the others.
                    if without_backfill := [each for each in pending if Remedy.BACKFILL not in each.remedies]:
                        self._run_job(without_backfill)
                    else:
                        self._run_job(pending, Remedy.BACKFILL.value)
            return [execution.failure for execution in executions if execution.failure]

    def _run_job(self, executions: list[HistoryExecution], *arguments: str) -> None:
        entries = [execution.build_entry(self.target.schema) for execution in executions]
        check_result(self.tailrace.run({"tables": entries}, *arguments, timeout=RUN_TIMEOUT), executions, entries)


def check_result(result: Result, executions: Sequence[HistoryExecution], entries: list[dict[str, Any]]) -> None:
    """The job had one entry for each of `executions`. Those that are no longer pending must have loaded nothing."""
    reports = {report["into"]: report for report in result.report["tables"]}
    assert reports.keys() == {entry["into"] for entry in entries}, result
    result.expect(0 if all(report["state"] == "succeeded" for report in reports.values()) else 1)
    for execution, entry in zip(executions, entries, strict=True):
        report = reports[entry["into"]]
        if execution.is_pending:
            execution.check_report(report)
        else:
            assert (report["state"], report["rows"], report["deleted"]) == ("succeeded", 0, 0), report


def list_seed_batches(default_count: int, batch_size: int) -> list[tuple[int, ...]]:
    first_seed = int(os.environ.get("HISTORY_FIRST_SEED", "0"))
    seeds = range(first_seed, first_seed + int(os.environ.get("HISTORY_COUNT", default_count)))
    return list(itertools.batched(seeds, batch_size, strict=False))


def format_seed_range(seeds: Sequence[int]) -> str:
    return f"{seeds[0]}-{seeds[-1]}"


def format_failures(failures: list[Failure]) -> str:
    counts = ", ".join(f"{kind}: {count}" for kind, count in Counter(each.kind for each in failures).most_common())
    sections = [f"seed {failure.seed} failed with {failure.kind}\n{failure.description}" for failure in failures]
    return "\n\n".join([f"seeds {[failure.seed for failure in failures]} failed ({counts})", *sections])
