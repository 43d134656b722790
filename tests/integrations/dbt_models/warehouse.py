"""Runs all cases in one project, because dbt takes seconds to start, and records the result of each build."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness import Database, Message, Tailrace, Topic, quote
from harness.dbt import SCHEMA, DbtProject, DbtResult
from harness.queries import Row
from integrations.dbt_models import special_names
from integrations.dbt_models.case import Case, Event, Round
from integrations.dbt_models.cases import CASES
from integrations.dbt_models.invalid_cases import INVALID_CASES

ALL_CASES = [*CASES, *INVALID_CASES]


@dataclass(frozen=True)
class BuildResult:
    """The dictionaries are by model, and lack those that were not built."""

    result: DbtResult
    rows: dict[str, list[Row]] = field(default_factory=dict)
    # Each row's first selected column and its physical location, which changes when the row is rewritten.
    row_locations: dict[str, set[Row]] = field(default_factory=dict)
    types: dict[str, list[Row]] = field(default_factory=dict)
    indexes: dict[str, list[str]] = field(default_factory=dict)


class Warehouse:
    """dbt has a role with only the grants that the manual lists."""

    def __init__(self, tailrace: Tailrace, source: Database, target: Database, topic: Topic, directory: Path) -> None:
        self.tailrace = tailrace
        self.source = source
        self.target = target
        self.topic = topic
        self.role = target.create_role(f"{target.database}_builder")
        self.project = DbtProject(directory, self.role)
        self.builds: dict[str, BuildResult] = {}
        tables = [entry for case in ALL_CASES for entry in case.build_table_entries()] + special_names.TABLE_ENTRIES
        aggregates = [entry for case in ALL_CASES for entry in case.build_aggregate_entries()] + [
            special_names.AGGREGATE_ENTRY
        ]
        events = {"source": "bus", "topic": topic.name, "route_by": "header:type", "raw": "bus.everything"}
        self._tables_job = tailrace.write_job_file({"name": "tables", "tables": tables})
        self._events_job = tailrace.write_job_file({"name": "events", **events, "tables": aggregates})

    def run_builds(self) -> None:
        first, second = [(case, case.first) for case in ALL_CASES], [(case, case.second) for case in ALL_CASES]
        tables = "".join(f"create table {case.name} ({case.table});" for case in ALL_CASES if case.table)
        self.source.execute(tables + special_names.SOURCE_SQL)
        self._load(first)
        self.target.execute(f"""
            create schema {SCHEMA} authorization {self.role.user};
            grant usage on schema raw, bus, tailrace, {quote(special_names.SCHEMA)} to {self.role.user};
            grant select on tailrace.loads, tailrace.rejects, tailrace.deleted_keys to {self.role.user};
        """)
        for schema in ("raw", "bus", special_names.SCHEMA):
            self.target.execute(f"grant select on all tables in schema {quote(schema)} to {self.role.user}")
        self._build("first", first, "build")
        self._load(second)
        self._build("second", second, "build")
        valid_model_selection = [
            "--select",
            "path:models/tailrace/core",
            "--exclude",
            *(case.name for case in INVALID_CASES),
        ]
        self._build("unchanged", second, "build", *valid_model_selection)
        self._build("refreshed", second, "build", "--full-refresh", *valid_model_selection)

    def _load(self, rounds: Sequence[tuple[Case, Round]]) -> None:
        self.source.execute(";".join(step.sql.replace("THIS", case.name) for case, step in rounds))
        self.topic.produce([_build_message(case, event) for case, step in rounds for event in step.before])
        self.tailrace.run(self._tables_job).expect()
        special_message = Message({"key": "2", "select": "sent"}, headers={"type": "odd"})
        self.topic.produce(
            [special_message, *(_build_message(case, event) for case, step in rounds for event in step.after)]
        )
        self.tailrace.run(self._events_job).expect()
        self.target.execute(";".join(step.target_sql.replace("THIS", f"raw.{case.name}") for case, step in rounds))
        self.tailrace.call("dbt", self._tables_job, self._events_job, "--project", self.project.directory).expect()

    def _build(self, name: str, rounds: Sequence[tuple[Case, Round]], *arguments: str) -> None:
        self.builds[name] = build = BuildResult(self.project.run_dbt(*arguments))
        location_columns = "gp_segment_id, ctid::text" if self.target.is_greenplum else "xmin::text, ctid::text"
        with self.target.connect() as connection:
            for case, step in rounds:
                if build.result.statuses.get(case.name) != "success":
                    continue
                table, id = f"{SCHEMA}.{case.name}", step.selected_columns.split(",")[0]
                build.rows[case.name] = connection.execute(f"select {step.selected_columns} from {table}").fetchall()
                build.row_locations[case.name] = set(
                    connection.execute(f"select {id}, {location_columns} from {table}")
                )
                build.types[case.name] = connection.execute(_TYPES_QUERY, [table]).fetchall()
                build.indexes[case.name] = sorted(text for (text,) in connection.execute(_INDEXES_QUERY, [table]))


_TYPES_QUERY = """
    select attname::text, format_type(atttypid, atttypmod) from pg_attribute
    where attrelid = %s::regclass and attnum > 0 and not attisdropped order by attnum
"""
_INDEXES_QUERY = (
    "select split_part(pg_get_indexdef(indexrelid), ' USING ', 2) from pg_index where indrelid = %s::regclass"
)


def _build_message(case: Case, event: Event) -> Message:
    timestamp = int((time.time() - event.seconds_ago) * 1000)
    return Message(event.fields, event.key, event.partition, timestamp, {"type": f"{case.name}_{event.aggregate}"})
