"""A topic of people and orders, and the job that loads it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import pytest

from harness import BackgroundCommand, Message, Result, Schema, Tailrace, Topic, wait_until

Json = dict[str, Any]

on_both_targets = pytest.mark.parametrize("target", ["greenplum", "postgres"], indirect=True)
# Greenplum is several times slower, so the quick suite uses it only where its SQL differs.
on_both_targets_if_slow = pytest.mark.parametrize(
    "target", ["postgres", pytest.param("greenplum", marks=pytest.mark.slow)], indirect=True
)

COLUMNS = {"id": "bigint", "name": "text"}
ADDED_COLUMNS = ["_topic", "_partition", "_offset", "_timestamp", "_key"]
# 2024-01-01T00:00:00Z, in milliseconds.
NEW_YEAR = 1_704_067_200_000


def build_event(aggregate: str, id: Any, name: Any = "x", *, op: str = "SAVE", **message: Any) -> Message:
    """By default, event n has the key "n", partition n % 2, and the timestamp NEW_YEAR plus n seconds."""
    number = id if isinstance(id, int) else 0
    defaults = {"key": str(id), "partition": number % 2, "timestamp": NEW_YEAR + 1000 * number}
    return Message({"type": aggregate, "op": op, "data": {"id": id, "name": name}}, **defaults | message)


def build_person_events(ids: Iterable[int]) -> list[Message]:
    return [build_event("Person", id) for id in ids]


def build_order_events(ids: Iterable[int]) -> list[Message]:
    return [build_event("Order", id) for id in ids]


def get_table_report(report: Json, table: str) -> Json:
    (entry,) = (entry for entry in report["tables"] if entry["into"].endswith(f".{table}"))
    return entry


def get_lags(report: Json) -> dict[int, tuple[int, int, int]]:
    """Returns (offset, end offset, lag) by partition."""
    return {
        partition["partition"]: (partition["offset"], partition["end"], partition["lag"])
        for partition in report["topic"]["partitions"]
    }


def _drop_none_values(keys: Json) -> Json:
    return {key: value for key, value in keys.items() if value is not None}


@dataclass
class Events:
    """A job that loads `people`, `orders` and the raw table `everything`.

    Changes to `keys` and `tables` persist; keyword arguments are job keys for one call. None unsets a key.
    """

    topic: Topic
    target: Schema
    tailrace: Tailrace
    keys: Json = field(init=False)
    tables: dict[str, Json] = field(init=False)

    def __post_init__(self) -> None:
        self.keys = {"route_by": "type", "payload": "data", "raw": self.target.qualify_table("everything")}
        self.tables = {
            "people": {"from": "Person", "columns": COLUMNS},
            "orders": {"from": "Order", "columns": COLUMNS},
        }

    def keep_only_people_table(self, **keys: Any) -> None:
        """Removes every table except `people` from the job, and adds `keys` to its entry."""
        self.keys["raw"] = None
        self.tables = {"people": self.tables["people"] | keys}

    def disable_routing(self, **keys: Any) -> None:
        """Configures the job to load unrouted messages into `people`, with `keys` as its entry."""
        self.keys = {}
        self.tables = {"people": keys}

    def build_job(self, **keys: Any) -> Json:
        tables = [
            _drop_none_values({"into": self.target.qualify_table(name)} | entry) for name, entry in self.tables.items()
        ]
        base = {"source": "bus", "topic": self.topic.name, "commit_interval": "200ms", "tables": tables}
        return _drop_none_values(base | self.keys | keys)

    def send(self, *batches: Iterable[Any]) -> None:
        self.topic.produce(message for batch in batches for message in batch)

    def call(self, command: str, *arguments: str, **keys: Any) -> Result:
        """Runs a command such as "plan" or "state show" on the job, without checking its exit status."""
        return self.tailrace.call(
            *command.split(), self.tailrace.write_job_file(self.build_job(**keys)), *arguments, timeout=60
        )

    def load(self, *arguments: str, **keys: Any) -> Json:
        """Runs the job, asserts that it succeeds, and returns the report."""
        return self.call("run", "--json", *arguments, **keys).expect().report

    def load_expecting_error(self, table: str, *arguments: str, **keys: Any) -> str:
        """Runs the job, asserts that `table` fails with its rows unchanged, and returns the error."""
        before = self._fetch_sorted_rows(table)
        report = self.call("run", "--json", *arguments, **keys).expect(1).report
        entry = get_table_report(report, table)
        assert (entry["state"], self._fetch_sorted_rows(table)) == ("failed", before), report
        return entry["error"] or report["error"]

    def follow(self, *arguments: str, **keys: Any) -> BackgroundCommand:
        return self.tailrace.start_run(self.build_job(**keys), "--follow", *arguments)

    def wait_until(self, run: BackgroundCommand, condition: Callable[[], object], description: str) -> None:
        """Waits until `condition` is true. Fails immediately if `run` exits."""
        wait_until(lambda: not run.is_running or condition(), description, timeout=60)
        assert run.is_running, f"the run ended during the wait for {description}: {run.wait_for_result()}"

    def wait_for_ids(self, run: BackgroundCommand, table: str, ids: Iterable[int]) -> None:
        expected = list(ids)
        self.wait_until(run, lambda: len(self.fetch_ids(table)) >= len(expected), f"{len(expected)} rows in {table}")
        assert self.fetch_ids(table) == expected

    def fetch_ids(self, table: str = "people") -> list[int]:
        """Returns the sorted ids, or an empty list if `table` does not exist."""
        return self.target.fetch_column(f"select id from {table} order by id") if self.target.has_table(table) else []

    def fetch_names(self, table: str = "people") -> list[tuple[int, str]]:
        return self.target.fetch_rows(f"select id, name from {table} order by id, name")

    def fetch_offsets(self, table: str = "everything") -> list[tuple[int, int]]:
        return self.target.fetch_rows(f"select _partition, _offset from {table} order by 1, 2")

    def assert_raw_table_complete(self) -> None:
        end_offsets = self.topic.get_end_offsets()
        assert self.fetch_offsets() == [
            (partition, offset) for partition in sorted(end_offsets) for offset in range(end_offsets[partition])
        ]

    def fetch_rejects(self, table: str = "people") -> list[Json]:
        query = (
            'select "partition", "offset", reason, "row"::json from tailrace.rejects where target = %s order by 1, 2'
        )
        name = table if table == self.topic.name else self.target.qualify_table(table)
        rows = self.target.fetch_rows(query, [name])
        return [dict(zip(("partition", "offset", "reason", "row"), row, strict=True)) for row in rows]

    def fetch_rejected_offsets(self, table: str = "people") -> list[tuple[int, int]]:
        return [(reject["partition"], reject["offset"]) for reject in self.fetch_rejects(table)]

    def _fetch_sorted_rows(self, table: str) -> list[str]:
        return (
            sorted(self.target.fetch_column(f"select t::text from {table} t")) if self.target.has_table(table) else []
        )


def interrupt_run(run: BackgroundCommand) -> Json:
    """Sends SIGINT to a `--follow` run, asserts that it exits successfully, and returns the report."""
    run.interrupt()
    return run.wait_for_result(60).expect().report
