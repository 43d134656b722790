"""`discover`, `plan`, `resolve` and `check`, and invalid jobs and command lines."""

import re
from pathlib import Path

import pytest

from e2e.kafka.events import Events, build_event, build_order_events, build_person_events, get_table_report
from harness import Message, Tailrace
from harness.assertions import assert_contains
from harness.catalog import get_column_types
from harness.tailrace import REPOSITORY

PERSON = {"from": "Person", "columns": {"id": "bigint"}}
JOB = {"source": "bus", "topic": "events", "route_by": "type", "tables": [PERSON]}


def build_table_override(**keys: object) -> dict:
    return {"tables": [PERSON | keys]}


def run_discover(events: Events, *arguments: str | Path) -> str:
    """Runs `discover` and returns the job. Also sets the target's search_path to the test's schema."""
    events.tailrace.connections["dwh"] = f"{events.target.url}?options=-csearch_path%3D{events.target.schema}"
    return events.tailrace.call("discover", "bus", "--topic", events.topic.name, *arguments).expect().stdout


def test_discover_prints_a_job_that_loads_the_sample(events: Events) -> None:
    person = {"id": 1, "lastName": "Ли", "born": "1990-05-01", "seen": "2024-01-01T10:00:00Z", "vip": True, "paid": 1}
    unusual_fields = {
        "a.b": 1,
        "a: #b": "x",
        "true": None,
        "Имя": "y",
        "_offset": 5,
        "я" * 40: 1,
        "tags": ["a"],
        "mixed": 1,
    }
    payloads = [
        ("org.example.Person", person | {"address": {"city": "Омск"}, "address_city": "twin"}),
        ("org.example.Person", person | {"id": 2, "paid": 1.25, "born": None, "huge": 12345678901234567890123}),
        ("org.example.OrderLine", unusual_fields),
        ("org.example.OrderLine", unusual_fields | {"mixed": {"deep": 1}, "tags": [1, {}]}),
        ("org.other.Person", {"id": 3}),
    ]
    events.send({"aggregateName": name, "value": value} for name, value in payloads)
    events.send([Message(None, key="gone"), "not JSON"])

    job = run_discover(events, "--target", "dwh")

    assert_contains(job, "route_by: aggregateName", "payload: value", *(name for name, _ in payloads))
    report = events.tailrace.run(job).expect().report
    assert [table["rejected"] for table in report["tables"]] == [0] * len(report["tables"]), job
    tables = {table["from"]: table for table in report["tables"]}
    assert [tables[name]["rows"] for name in dict(payloads)] == [2, 2, 1]
    assert len({table["into"] for table in report["tables"]}) == len(report["tables"]), job
    types = set(get_column_types(events.target, tables["org.example.Person"]["into"]).items())
    assert {("id", "bigint"), ("born", "date"), ("seen", "timestamp with time zone"), ("vip", "boolean")} <= types
    assert {("paid", "numeric"), ("huge", "numeric")} <= types


def test_discover_omits_route_by_for_a_topic_with_one_message_type(events: Events) -> None:
    events.send({"id": id, "name": f"name {id}"} for id in range(20))
    job = run_discover(events, "--target", "dwh")
    assert "\nroute_by" not in job
    assert {table["rows"] for table in events.tailrace.run(job).expect().report["tables"]} == {20}


def test_discover_uses_the_route_by_and_payload_options(events: Events) -> None:
    events.send(build_person_events([1]), build_order_events([2]))
    events.tailrace.run(run_discover(events, "--route-by", "type", "--payload", "data")).expect()
    assert (events.fetch_ids("person"), events.fetch_ids('"order"')) == ([1], [2])


def test_discover_appends_new_aggregates_and_preserves_the_existing_job_text(events: Events) -> None:
    events.send(build_person_events([1]), build_order_events([2]))
    file = events.tailrace.directory / "events.yaml"
    text = (
        f"# Ours.\nname: events\nsource: bus\ntarget: dwh\ntopic: {events.topic.name}\nroute_by: type\npayload: data\n"
        "tables:\n  - from: Person  # Keep this.\n    into: people\n    columns: {id: integer}\n"
    )
    file.write_text(text)
    run_discover(events, "--job", file)
    updated_text = file.read_text()
    assert updated_text.startswith(text) and updated_text.count("Person") == 1
    assert_contains(updated_text.removeprefix(text), "Order", "active: false")
    run_discover(events, "--job", file)
    assert file.read_text() == updated_text
    assert events.tailrace.run(updated_text.replace("active: false", "active: true")).expect().report["rows"] == 2


def test_discover_explains_an_empty_topic_and_a_missing_one(events: Events) -> None:
    for arguments, fragment in [(("--topic", events.topic.name), "empty"), ((), "--topic")]:
        result = events.tailrace.call("discover", "bus", *arguments)
        assert result.code != 0 and fragment in result.stderr, result


def test_plan_and_resolve_write_nothing(events: Events) -> None:
    events.send(build_person_events(range(4)))
    planned = get_table_report(events.call("plan", "--json").expect().report, "people")["detail"]
    assert_contains(str(planned["ddl"]), "CREATE TABLE", "people", "_offset")
    assert_contains(events.call("plan").expect().stdout, "everything", "CREATE TABLE")
    resolved = events.call("resolve").expect().stdout
    assert (events.target.list_tables(), events.target.list_tables_in("tailrace")) == ([], [])

    events.tailrace.run(resolved).expect()
    assert events.fetch_ids() == [0, 1, 2, 3]
    events.assert_raw_table_complete()
    before = events.target.compute_checksum("tailrace.ledger")
    events.call("plan", "--offsets", "earliest", group=events.topic.name).expect()
    assert (events.target.compute_checksum("tailrace.ledger"), events.topic.get_group_offsets(events.topic.name)) == (
        before,
        {},
    )


def test_the_manuals_job_is_valid(tailrace: Tailrace) -> None:
    job = re.search(r"```yaml\n(.*?)```", (REPOSITORY / "docs/kafka.md").read_text(), re.DOTALL)[1]
    tailrace.call("check", tailrace.write_job_file(job)).expect()


@pytest.mark.parametrize(
    ("overrides", "fragment"),
    [
        ({"route_bi": "type"}, "route_by"),
        ({"route_by": "a..b"}, "a..b"),
        ({"route_by": "header:"}, "header"),
        ({"route_by": None, "tables": [PERSON, {"from": "Order"}]}, "route_by"),
        ({"topic": None}, "topic"),
        ({"topic": "two words"}, "Latin letters"),
        ({"payload": "items[x]"}, "items[x]"),
        ({"commit_interval": "soon"}, "5s"),
        ({"commit_interval": "0s"}, "commit_interval"),
        ({"raw": "person"}, "raw"),
        ({"raw": {"into": "everything", "cursor": "id"}}, "cursor"),
        ({"tables": []}, "tables"),
        ({"tables": [{"into": "people"}]}, "from"),
        ({"tables": [PERSON, PERSON]}, "Person"),
        ({"tables": [PERSON, {"from": "Order", "target": "other"}]}, "target"),
        ({"tables": [{"from": f"A{index}"} for index in range(2001)]}, "000"),
        (build_table_override(cursor="id"), "cursor"),
        (build_table_override(where="id > 0"), "where"),
        (build_table_override(after="select 1"), "after"),
        (build_table_override(mode="replace"), "mode: append"),
        (build_table_override(schema_changes="recreate"), "recreate"),
        (build_table_override(mode="merge", key="missing"), "missing"),
        (build_table_override(epoch="weeks"), "milliseconds"),
        (build_table_override(rename={"_ofset": "o"}), "_ofset"),
        (build_table_override(rename={"_offset": "id"}), "id"),
        (build_table_override(paths={"missing": "a.b"}), "missing"),
        (build_table_override(columns={"a.b": "text", "a_b": "text"}), "a_b"),
        (build_table_override(columns={"_offset": "text"}), "_offset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_check_refuses_a_bad_job(tailrace: Tailrace, overrides: dict, fragment: str) -> None:
    job = {key: value for key, value in (JOB | overrides).items() if value is not None}
    assert_contains(tailrace.call("check", tailrace.write_job_file(job)).expect(2).stderr, fragment)


@pytest.mark.parametrize(
    ("offsets", "fragment"),
    [("yesterday", "earliest"), ("0=-1", "0=-1"), ("7=0", "7"), ("0=999", "999"), ("group:nobody", "nobody")],
)
def test_invalid_offsets_are_refused(events: Events, offsets: str, fragment: str) -> None:
    events.send(build_person_events([0]))
    result = events.call("run", "--offsets", offsets)
    assert result.code in (1, 2) and fragment in result.stdout + result.stderr, result
    assert events.fetch_ids() == []


def test_commands_and_options_that_do_not_apply_to_the_job_are_refused(events: Events) -> None:
    sql_job = events.tailrace.write_job_file({"source": "dwh", "tables": [{"from": "a", "into": "b"}]})
    for result, fragment in [
        (events.call("verify"), "does not apply"),
        (events.call("run", "--backfill"), "--offsets earliest"),
        (events.call("run", "--table", "Nobody"), "Nobody"),
        (events.call("run", "--offsets", "raw", raw=None), "raw"),
        (events.call("run", source="dwh"), "kafka://"),
        (events.call("run", target="bus"), "target"),
        (events.tailrace.call("run", sql_job, "--follow"), "--follow"),
        (events.tailrace.call("run", sql_job, "--offsets", "earliest"), "--offsets"),
        (events.tailrace.run({"source": "bus", "tables": [{"from": "a"}]}), "topic"),
    ]:
        assert result.code in (1, 2) and fragment in result.stdout + result.stderr, result
    assert events.target.list_tables() == []


def test_a_failure_to_create_one_table_does_not_affect_the_others(events: Events) -> None:
    events.tables["typo"] = {"from": "Person", "columns": {"id": "bigitn"}}
    events.tables["unlike"] = {"from": "Person", "like": "no_such_table"}
    events.tables["long"] = {"from": "Person", "columns": {"я" * 32: "text"}}
    events.send([build_event("Person", 1)])
    report = events.call("run", "--json").expect(1).report
    assert "bigitn" in get_table_report(report, "typo")["error"]
    assert "no_such_table" in get_table_report(report, "unlike")["error"]
    assert "63" in get_table_report(report, "long")["error"]
    assert events.fetch_ids() == [1]
