"""The DAGs of `job_dag`, run by a real scheduler."""

import json
from pathlib import Path

import pytest

from harness.virtual_environments import create_virtual_environment
from integrations.airflow_provider.scenario import Scenario

slow = pytest.mark.slow


def build_dependent_entry(scenario: Scenario, table: str, dependency: str) -> dict[str, object]:
    """Returns an entry that fails unless the table `dependency` was published first."""
    return scenario.build_entry(
        table, needs=dependency, before=f"select 1 / count(*) from {scenario.target.qualify_table(dependency)}"
    )


def list_tables_by_task(scenario: Scenario) -> list[list[str]]:
    reports = scenario.run.get_xcoms()
    return sorted(sorted(table["into"].partition(".")[2] for table in report["tables"]) for report in reports)


def test_a_wildcard_maps_a_task_over_its_tables_and_respects_needs(scenario: Scenario) -> None:
    scenario.add_job(build_dependent_entry(scenario, "first", "third"), scenario.build_entry("*"))
    scenario.schedule_job_dag()
    scenario.run.expect()

    assert list_tables_by_task(scenario) == [["first", "third"], ["second"]]
    assert scenario.count_target_rows() == {"first": 3, "second": 3, "third": 3}
    if not scenario.airflow.is_airflow_2:
        assert scenario.run.list_asset_events() == [
            f"tailrace://dwh/{scenario.name}/{table}" for table in scenario.count_target_rows()
        ]
        assert scenario.run.list_task_instances()[1]["rendered_map_index"] == f"{scenario.name}.second"


@slow
def test_tables_from_maps_deferred_tasks_without_templating_names(scenario: Scenario) -> None:
    scenario.source.execute('create table "{{ 6 * 7 }}.я" as select 1 as id')
    scenario.source.execute(
        "create table loads as select unnest(array['first', '\"{{ 6 * 7 }}.я\"', 'missing']) as name"
    )
    query = f"""select '{scenario.name}.' || name as "from" from {scenario.name}.loads"""
    scenario.add_job(tables_from={"connection": "source", "query": query})
    scenario.schedule_job_dag("""load_args={"deferrable": True}""")
    scenario.run.expect("failed")

    assert [task["state"] for task in scenario.run.list_task_instances()] == ["success", "success", "failed"]
    assert scenario.count_target_rows() == {"first": 3, "{{ 6 * 7 }}.я": 1}
    if not scenario.airflow.is_airflow_2:
        assert len(scenario.run.list_asset_events()) == 2


@slow
def test_listed_tables_have_a_task_each_and_wait_for_their_needs(scenario: Scenario) -> None:
    broken = scenario.build_entry("third", into=scenario.target.qualify_table("broken"), where="1 / 0 = id")
    dependent = {
        "query": "select 1 as id",
        "into": scenario.target.qualify_table("late"),
        "mode": "append",
        "needs": "broken",
    }
    scenario.add_job(
        build_dependent_entry(scenario, "first", "second"), scenario.build_entry("second"), broken, dependent
    )
    scenario.schedule_job_dag()
    scenario.run.expect("failed")

    states = [
        scenario.run.get_task_state(f"load_{scenario.name}.{table}") for table in ("first", "second", "broken", "late")
    ]
    assert states == ["success", "success", "failed", "upstream_failed"]
    assert scenario.count_target_rows() == {"first": 3, "second": 3}


@slow
def test_an_unparsable_job_fails_its_task_with_the_line_number(scenario: Scenario) -> None:
    (scenario.airflow.dags / f"{scenario.name}.yaml").write_text("source: source\ntarget: dwh\ntables:\n  - from: [a\n")
    scenario.schedule_job_dag()
    scenario.run.expect("failed")

    (email,) = scenario.airflow.wait_for(scenario.run.read_emails, "the alert")
    assert "line 4" in email


def write_dbt_project(scenario: Scenario, directory: Path, models: dict[str, tuple[str, str]]) -> str:
    """Writes a dbt project, and returns the `dbt_args=...` source text.

    `models` maps each name to a tag and a query.
    """
    target = scenario.target
    output = {"type": "postgres", "host": "127.0.0.1", "port": target.port, "user": target.user, "password": ""}
    output |= {"dbname": target.database, "schema": target.schema}
    (directory / "models").mkdir(parents=True)
    (directory / "profiles.yml").write_text(json.dumps({"dwh": {"target": "t", "outputs": {"t": output}}}))
    project = {"name": "dwh", "profile": "dwh", "flags": {"send_anonymous_usage_stats": False}}
    (directory / "dbt_project.yml").write_text(json.dumps(project))
    for name, (tag, query) in models.items():
        (directory / f"models/{name}.sql").write_text(f"{{{{ config(materialized='table', tags=[{tag!r}]) }}}} {query}")
    executable = create_virtual_environment("dbt-1.12") / "bin/dbt"
    arguments = {"project_dir": str(directory), "executable": str(executable), "arguments": ["--profiles-dir", "."]}
    return f"dbt_args={arguments!r}"


@slow
@pytest.mark.parametrize(("per", "table"), [("job", "first"), ("table", "f*")])
def test_dbt_builds_the_models_with_the_jobs_tags(scenario: Scenario, tmp_path: Path, per: str, table: str) -> None:
    tag, query = "склад;$(id)'{{x}}", f"select * from {scenario.name}.first"
    scenario.add_job(
        scenario.build_entry(table, tags=[tag]), scenario.build_entry("second", tags="other", active=False)
    )
    models = {"tagged": (tag, query), "untagged": ("other", query)}
    scenario.schedule_job_dag(f"per={per!r}, {write_dbt_project(scenario, tmp_path / 'a project; $HOME', models)}")
    scenario.run.expect()

    assert scenario.count_target_rows() == {"first": 3, "tagged": 3}


@slow
@pytest.mark.parametrize(("tag", "cause"), [("shop", "no_such_column"), ("shop +other", "cannot select the tag")])
def test_a_dbt_failure_reports_its_cause(scenario: Scenario, tmp_path: Path, tag: str, cause: str) -> None:
    scenario.add_job(scenario.build_entry("first", tags=tag))
    scenario.schedule_job_dag(write_dbt_project(scenario, tmp_path, {"broken": ("shop", "select no_such_column")}))
    scenario.run.expect("failed")

    (email,) = scenario.airflow.wait_for(scenario.run.read_emails, "the alert")
    assert cause in email


@slow
def test_without_tags_dbt_builds_nothing(scenario: Scenario, tmp_path: Path) -> None:
    scenario.add_job(scenario.build_entry("first"))
    scenario.schedule_job_dag(write_dbt_project(scenario, tmp_path, {"model": ("shop", "select 1 as id")}))
    scenario.run.expect()

    assert (scenario.run.get_task_state("dbt"), scenario.count_target_rows()) == ("skipped", {"first": 3})
