"""The inputs and outputs of TailraceOperator under a real scheduler."""

from dataclasses import replace

import pytest

from harness import Message, Schema, Topic
from integrations.airflow_provider.scenario import Scenario

slow = pytest.mark.slow


def test_a_task_loads_with_templated_parameters_and_reports(scenario: Scenario) -> None:
    query = "select {{ day }}::date as day, {{ note }}::text as note, {{ kept }}::text as kept"
    daily = {"query": query, "into": scenario.target.qualify_table("день"), "mode": "replace"}
    scenario.add_job(daily, scenario.build_entry("first"), params={"day": None, "note": None, "kept": "default"})
    params = {"day": "{{ ds }}", "note": "it's $(так)", "kept": None}
    scenario.schedule_operator(f"job_params={params!r}, tables='день', full_refresh='{{{{ 1 > 2 }}}}'")
    scenario.run.expect()

    assert scenario.target.list_tables() == ["день"]
    assert scenario.target.fetch_rows("select day::text, note, kept from день") == [
        ("2024-02-29", "it's $(так)", "default")
    ]
    (report,) = scenario.run.get_xcoms()
    assert report == scenario.cluster.get_status(report["run_id"])
    assert report["run_id"].startswith(f"{scenario.name}/load/scheduled__")
    assert f"-> {scenario.name}.день: succeeded, 1 rows" in scenario.run.read_log()
    if not scenario.airflow.is_airflow_2:
        assert scenario.run.list_asset_events() == [f"tailrace://dwh/{scenario.name}/%D0%B4%D0%B5%D0%BD%D1%8C"]


@slow
@pytest.mark.parametrize("deferrable", [False, True])
def test_a_failed_table_fails_the_task_and_the_alert_has_the_cause(scenario: Scenario, deferrable: bool) -> None:
    scenario.add_job(scenario.build_entry("first"), scenario.build_entry("second", where="no_such_column > 0"))
    scenario.schedule_operator(f"deferrable={deferrable}")
    scenario.run.expect("failed")

    (email,) = scenario.airflow.wait_for(scenario.run.read_emails, "the alert")
    assert f"{scenario.name}.second" in email and "no_such_column" in email and "does not exist" in email
    (report,) = scenario.run.get_xcoms()
    assert [table["state"] for table in report["tables"]] == ["succeeded", "failed"]


@slow
def test_an_invalid_job_fails_without_a_retry(scenario: Scenario) -> None:
    scenario.add_job(scenario.build_entry("first", cursr="id"))
    scenario.schedule_operator("retries=3")
    scenario.run.expect("failed")

    (email,) = scenario.airflow.wait_for(scenario.run.read_emails, "the alert")
    assert "unknown key" in email
    assert scenario.run.list_task_instances()[0]["try_number"] == 1


@slow
def test_a_job_with_a_password_is_never_sent(scenario: Scenario) -> None:
    scenario.add_job(scenario.build_entry("first", source=replace(scenario.source, password="hunter2").url))
    # With no coordinator running, only the provider can reject the job.
    scenario.cluster.coordinators[0].kill()
    scenario.schedule_operator()
    scenario.run.expect("failed")

    assert "connection names only" in scenario.run.read_log() and "hunter2" not in scenario.run.read_log()


@slow
def test_adopt_takes_over_a_table_under_a_given_run_id(scenario: Scenario) -> None:
    scenario.target.execute("create table first as select 7 as id")
    scenario.add_job(scenario.build_entry("first", mode="replace"))
    scenario.schedule_operator("""adopt="{{ 1 < 2 }}", run_id="{{ dag.dag_id }}-{{ ds }}" """)
    scenario.run.expect()

    assert scenario.count_target_rows() == {"first": 3}
    assert scenario.get_single_run()["run_id"] == f"{scenario.name}-2024-02-29"


@slow
def test_backfill_applies_a_changed_entry_and_keeps_the_history(scenario: Scenario) -> None:
    scenario.source.execute("create table person (id int primary key, name text)")
    scenario.source.execute("insert into person values (1, 'anna'), (2, 'boris'), (3, 'vera')")
    entry = scenario.build_entry("person", mode="merge", cursor="id", select="id, name")
    scenario.cluster.submit({"name": scenario.name, "tables": [entry]}).expect()
    scenario.source.execute("delete from person where id = 1")
    scenario.add_job(entry | {"select": "id, upper(name) as name"})
    scenario.schedule_operator('backfill="{{ 1 < 2 }}"')
    scenario.run.expect()

    assert scenario.target.fetch_rows("select id, name from person order by id") == [
        (1, "anna"),
        (2, "BORIS"),
        (3, "VERA"),
    ]


@slow
def test_a_kafka_job_is_one_task_and_takes_offsets(topic: Topic, scenario: Scenario) -> None:
    topic.produce(Message({"kind": kind, "id": 1}, partition=0) for kind in ("A", "A", "A", "B"))
    entries = [
        {"from": kind, "into": scenario.target.qualify_table(kind.lower()), "columns": {"id": "int"}} for kind in "AB"
    ]
    scenario.add_job(
        *entries, source="bus", topic=topic.name, route_by="kind", raw=scenario.target.qualify_table("raw")
    )
    scenario.schedule_job_dag("""load_args={"offsets": "0={{ 1 + 1 }}"}""")
    scenario.run.expect()

    assert scenario.count_target_rows() == {"a": 1, "b": 1, "raw": 2}
    assert scenario.run.get_xcoms() == [scenario.cluster.get_status(scenario.get_single_run()["run_id"])]
    if not scenario.airflow.is_airflow_2:
        assert scenario.run.list_asset_events() == [
            f"tailrace://dwh/{scenario.name}/{table}" for table in ("a", "b", "raw")
        ]


def test_a_capture_is_one_task_and_reports_its_position(capture_source: Schema, scenario: Scenario) -> None:
    capture_source.execute("create table a (id int primary key); create table b (id int primary key)")
    capture_source.execute("insert into a values (1), (2)")
    entry = {"from": capture_source.qualify_table("*")}
    scenario.add_job(entry, source="captured", capture="log", slot=scenario.name)
    scenario.cluster.submit(scenario.airflow.dags / f"{scenario.name}.yaml").expect()
    capture_source.execute("delete from a where id = 1; insert into b values (1), (2), (3)")
    scenario.schedule_job_dag()
    scenario.run.expect()

    assert scenario.count_target_rows() == {"a": 1, "b": 3}
    (report,) = scenario.run.get_xcoms()
    assert report == scenario.cluster.get_status(report["run_id"])
    assert (report["capture"]["name"], report["capture"]["follow"]) == (scenario.name, False)
    assert report["capture"]["position"]
    if not scenario.airflow.is_airflow_2:
        assert scenario.run.list_asset_events() == [f"tailrace://dwh/{scenario.name}/{table}" for table in "ab"]


@slow
def test_the_resolve_operator_keeps_a_captures_tables_together(scenario: Scenario) -> None:
    scenario.add_job({"from": scenario.source.qualify_table("*")}, capture="log")
    scenario.schedule_operator(operator="TailraceResolveOperator")
    scenario.run.expect()

    (groups,) = scenario.run.get_xcoms()
    assert groups == [[scenario.target.qualify_table(table) for table in ("first", "second", "third")]]
