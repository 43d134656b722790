"""A topic that was created again reuses offsets, so its events are ordered by their timestamps."""

from pathlib import Path

import pytest

from harness import Message, Postgres, Tailrace, Topic
from harness.dbt import DbtProject


@pytest.mark.slow
def test_an_event_of_the_new_topic_replaces_one_with_a_higher_offset(
    postgres: Postgres, topic: Topic, tailrace: Tailrace, schema: str, tmp_path: Path
) -> None:
    def send_name(name: str, timestamp: int) -> None:
        topic.produce([Message({"id": 1, "name": name}, partition=0, timestamp=timestamp)])

    target = postgres.create_database(schema)
    tailrace.connections["dwh"] = target.url
    entry = {"into": "bus.person", "columns": {"id": "int", "name": "text"}, "key": "id", "entity": "person"}
    job = tailrace.write_job_file({"source": "bus", "topic": topic.name, "tables": [entry]})
    send_name("oldest", 1000)
    send_name("old", 2000)
    tailrace.run(job).expect()
    topic.delete()
    topic.create(2)
    send_name("new", 3000)
    tailrace.run(job, "--offsets", "earliest").expect()

    project = DbtProject(tmp_path, target)
    tailrace.call("dbt", job, "--project", tmp_path).expect()
    result = project.run_dbt("run")

    assert result.code == 0, result.log
    assert target.fetch_rows("select id, name from core.person") == [(1, "new")]
