"""Expands a schedule into SQL statements, job entries and the rows that each run must see. Needs no server."""

import json
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from e2e.histories.configuration import Configuration, Row
from e2e.histories.schedule import Schedule
from e2e.histories.source import Changes, Source, Statement, TableState


@dataclass(frozen=True)
class Step:
    operation_name: str
    statements: list[Statement]


@dataclass(frozen=True)
class Run:
    """One run of the job, with the steps that precede it."""

    steps: list[Step]
    keys: dict[str, Any]
    table_name: str
    table_rows: list[Row]
    selected_rows: list[Row]
    # The selected rows after each write since the previous run.
    states: list[TableState]
    column_types: dict[str, str]
    changes: Changes
    # Whether the relation that the entry reads has one: a view or a query does not.
    has_primary_key: bool


@dataclass(frozen=True)
class History:
    seed: int
    configuration: Configuration
    runs: list[Run]

    @classmethod
    def build(cls, schedule: Schedule, source_schema: str) -> History:
        source = Source(f"h{schedule.seed}", schedule.configuration, Random(f"entry {schedule.seed}"))
        steps = [Step("create_source", source.statements)]
        runs = []
        for interval in schedule.intervals:
            for scheduled in interval:
                source.statements = []
                keys = source.entry.build_keys(source_schema, source.columns)
                did_read_table = source.entry.reads_table
                scheduled.operation(source, Random(scheduled.seed))
                if source.statements or keys != source.entry.build_keys(source_schema, source.columns):
                    steps.append(Step(scheduled.operation.__name__, source.statements))
                    if scheduled.changes_definition and not (did_read_table and source.entry.reads_table):
                        source.changes.has_opaque_change = True
            runs.append(_record_run(source, steps, source_schema))
            steps = []
        return cls(schedule.seed, schedule.configuration, runs)

    @property
    def target_name(self) -> str:
        return f"h{self.seed}"

    @property
    def has_late_transaction(self) -> bool:
        return any(statement.is_late for run in self.runs for step in run.steps for statement in step.statements)

    def format_run(self, index: int) -> list[str]:
        """The run's steps as SQL, and its entry if that has changed."""
        run = self.runs[index]
        lines = []
        for step in run.steps:
            lines.append(f"-- {step.operation_name}")
            lines += [f"{'/* session 2 */ ' if each.is_late else ''}{each.text};" for each in step.statements]
        is_edited = index == 0 or run.keys != self.runs[index - 1].keys
        return [*lines, f"== run {index + 1}{f': {json.dumps(run.keys)}' if is_edited else ''}"]


def _record_run(source: Source, steps: list[Step], source_schema: str) -> Run:
    column_types = dict(source.columns)
    column_types.pop(source.entry.omitted_column or "", None)
    run = Run(
        steps=steps,
        keys=source.entry.build_keys(source_schema, source.columns),
        table_name=source.table.name,
        table_rows=[dict(row) for row in source.table.rows],
        selected_rows=source.select_rows(),
        states=[replace(state, rows=source.entry.select_rows(state.rows)) for state in source.states],
        column_types=column_types,
        changes=source.changes,
        has_primary_key=source.configuration.has_primary_key and source.entry.reads_table,
    )
    source.changes = Changes()
    source.states = []
    source.loaded_types |= source.columns
    source.clock.record_run()
    return run
