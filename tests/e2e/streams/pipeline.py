"""A topic of people and orders, and the job that loads it into ClickHouse or into files."""

from collections.abc import Iterable
from typing import Any

import pytest

from harness import Message, Result, Tailrace, Topic
from harness.jobs import Json
from harness.stream_targets import StreamTarget

COLUMNS = {"id": "bigint", "name": "text"}
REPLAY_ERROR = "cannot replace the rows of messages"
# 2024-01-01T00:00:00Z.
BASE_TIMESTAMP_MS = 1_704_067_200_000

on_clickhouse = pytest.mark.parametrize("stream_target", ["clickhouse"], indirect=True)
on_files = pytest.mark.parametrize("stream_target", ["files"], indirect=True)
# ClickHouse takes several times as long, so the default run omits it where the targets share the code under test.
slow_on_clickhouse = pytest.mark.parametrize(
    "stream_target", [pytest.param("clickhouse", marks=pytest.mark.slow), "files"], indirect=True
)


def build_events(aggregate: str, ids: Iterable[int | str], **fields: Any) -> list[Message]:
    """The event with the integer id n goes to partition n % 2. An event with a string id goes to partition 0."""
    return [
        Message(
            {"type": aggregate, "data": {"id": id, "name": f"имя {id}", **fields}},
            key=str(id),
            partition=id % 2 if isinstance(id, int) else 0,
            timestamp=BASE_TIMESTAMP_MS,
        )
        for id in ids
    ]


class Pipeline:
    """The job loads the table `people`, unless a test changes `tables` or `job_keys`."""

    def __init__(self, tailrace: Tailrace, topic: Topic, target: StreamTarget) -> None:
        self.tailrace = tailrace
        self.topic = topic
        self.target = target
        self.tables: dict[str, Json] = {"people": {"from": "Person", "columns": COLUMNS}}
        self.job_keys: Json = {"route_by": "type", "payload": "data"}
        tailrace.connections[target.connection_name] = target.connection

    def add_orders_table(self) -> None:
        self.tables["orders"] = {"from": "Order", "columns": COLUMNS}

    def add_raw_table(self) -> None:
        self.job_keys["raw"] = self.target.build_table_keys("all_events")

    def build_job(self) -> Json:
        return {
            "source": "bus",
            "target": self.target.connection_name,
            "topic": self.topic.name,
            "tables": [self.target.build_table_keys(table) | keys for table, keys in self.tables.items()],
            **self.job_keys,
        }

    def produce_people(self, ids: Iterable[int | str], **fields: Any) -> None:
        self.topic.produce(build_events("Person", ids, **fields))

    def call_command(self, command: str, *arguments: str) -> Result:
        """Runs a command such as "plan" or "state show" on the job, without checking its exit status."""
        job_file = self.tailrace.write_job_file(self.build_job())
        return self.tailrace.call(*command.split(), job_file, *arguments, timeout=60)

    def load_topic(self, *arguments: str) -> Any:
        """Returns the report of a run that must succeed."""
        return self.call_command("run", "--json", *arguments).expect().report

    def get_error_output(self, command: str, *arguments: str) -> str:
        """Returns the output of a command that must fail."""
        result = self.call_command(command, *arguments)
        assert result.code in (1, 2), result
        return result.stdout + result.stderr

    def get_state(self) -> str:
        return self.call_command("state show").expect().stdout

    def read_ids(self, table: str = "people") -> list[int]:
        return sorted(id for (id,) in self.target.read_rows(table, ["id"]))

    def assert_raw_table_complete(self) -> None:
        end_offsets = sorted(self.topic.get_end_offsets().items())
        expected = [(partition, offset) for partition, end_offset in end_offsets for offset in range(end_offset)]
        assert sorted(self.target.read_rows("all_events", ["_partition", "_offset"])) == expected
