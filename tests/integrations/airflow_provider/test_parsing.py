"""The result of importing a DAG file, with no cluster and no scheduler."""

import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from harness import Postgres, Tailrace
from harness.airflow.deployment import Airflow
from harness.ports import HOST
from harness.tailrace import REPOSITORY

JOB_HEADER = "source: my-shop\ntarget: DWH\n"
JOBS = {
    "listed": """
        defaults: {into: "raw.{source}__{schema}__{table}", tags: daily}
        tables:
          - &shared {from: a.orders, needs: [a.on, b.*, gone], tags: [sales]}
          - {from: a.on}
          - {from: 'b."x.y"', target: marts}
          - {<<: *shared, from: a.010, needs: [], into: "{table}"}
          - {from: a.gone, active: no, tags: never}
          - {query: select 1, into: raw.Заказы за день, mode: append}
    """,
    "entangled": """
        tables:
          - {from: a.one, into: raw.both, mode: append, needs: between}
          - {from: a.between, needs: a.two}
          - {from: a.two, into: raw.both, mode: append}
          - {from: a.plain}
          - {from: a.plain, into: raw.copy}
          - {from: a.last, needs: raw.copy}
    """,
    "wild": "tables: [{from: a.*}, {from: a.b, mode: append}]",
    "dated": "params: {day: null}\ntables: [{from: a.b, into: 'raw.b_{{ day }}'}]",
    "configured": "tables_from: {connection: config, query: select 1}",
    "events": "topic: t\nroute_by: kind\nraw: src.all\ntables: [{from: A, into: src.a, tags: bus}]",
    "captured": "capture: log\ntables: [{from: a.b}, {from: a.c}]",
    "broken": "tables: [",
}
DAGS = """
    DBT = {"project_dir": "dbt"}
    for file in HERE.glob("*.yaml"):
        globals()[file.stem] = job_dag(file, start_date=START, dbt_args=DBT, tailrace_conn_id="idle")
    for name in ("listed", "configured"):
        whole = job_dag(HERE / f"{name}.yaml", per="job", dag_id=f"{name}_whole", start_date=START, dbt_args=DBT)
        globals()[whole.dag_id] = whole
"""


@pytest.fixture(scope="module")
def jobs_directory(tmp_path_factory: pytest.TempPathFactory) -> Path:
    jobs_directory = tmp_path_factory.mktemp("jobs")
    for name, text in JOBS.items():
        (jobs_directory / f"{name}.yaml").write_text(JOB_HEADER + text.replace("\n        ", "\n"))
    return jobs_directory


@pytest.fixture(scope="module")
def listener() -> Iterator[socket.socket]:
    with socket.create_server((HOST, 0)) as server:
        server.setblocking(False)
        yield server


@pytest.fixture(scope="module")
def parsed(airflow: Airflow, jobs_directory: Path, listener: socket.socket) -> Any:
    airflow.add_connection("idle", f"{HOST}:{listener.getsockname()[1]}")
    (jobs_directory / "dags.py").write_text(airflow.render_dag_file(DAGS))
    return airflow.run_script("describe_dags", jobs_directory / "dags.py")


def get_dependencies(dag: dict[str, Any]) -> dict[str, list[str]]:
    return {task_id: task["after"] for task_id, task in dag.items()}


def test_the_wheel_is_installed_as_a_provider(parsed: Any) -> None:
    assert not Path(parsed["package"]).is_relative_to(REPOSITORY)
    assert parsed["hook"] == "tailrace_airflow.hooks.TailraceHook"


def test_parsing_opens_no_network_connection(parsed: Any, listener: socket.socket) -> None:
    assert parsed["outside"] == []
    # gRPC does not use Python's socket module, so only the listener can detect a connection.
    with pytest.raises(BlockingIOError):
        listener.accept()


@pytest.mark.parametrize("name", ["listed", "entangled"])
def test_tailrace_selects_each_table_for_exactly_one_task(
    parsed: Any, jobs_directory: Path, tailrace: Tailrace, postgres: Postgres, name: str
) -> None:
    tailrace.connections = dict.fromkeys(("my-shop", "dwh", "marts"), postgres.admin.url)

    def resolve_entries(names: list[str]) -> list[str]:
        result = tailrace.call("resolve", jobs_directory / f"{name}.yaml", *(f"--table={table}" for table in names))
        return [entry.strip() for entry in result.expect().stdout.split("\n- ")[1:]]

    selections = [task["tables"] for task in parsed["dags"][name].values() if task["tables"]]
    assert len(resolve_entries([])) >= 5
    assert sorted(entry for names in selections for entry in resolve_entries(names)) == sorted(resolve_entries([]))


def test_tasks_follow_needs(parsed: Any) -> None:
    dag = parsed["dags"]["listed"]
    dependencies = [dag[task_id]["tables"] for task_id in dag["load_raw.my-shop__a__orders"]["after"]]
    assert sorted(dependencies) == [['raw."my-shop__b__x.y"'], ["raw.my-shop__a__on"]]
    assert len(dag["dbt"]["after"]) == 5
    assert dag["dbt"]["tags"] == ["daily", "sales"]


def test_tables_that_cannot_be_selected_separately_share_a_task(parsed: Any) -> None:
    dag = parsed["dags"]["entangled"]
    assert {task_id: (task["tables"], task["after"]) for task_id, task in dag.items() if task_id != "dbt"} == {
        "load_a.between": (["a.between", "raw.both"], []),
        "load_a.plain": (["a.plain", "raw.copy"], []),
        "load_a.last": (["a.last"], ["load_a.plain"]),
    }


@pytest.mark.parametrize("name", ["wild", "dated", "configured", "broken"])
def test_a_job_that_needs_runtime_resolution_uses_mapped_tasks(parsed: Any, name: str) -> None:
    dag = parsed["dags"][name]
    assert get_dependencies(dag) == {"resolve": [], "load": ["resolve"], "dbt": ["load"]}
    assert dag["load"]["is_mapped"] and dag["dbt"]["tags_from"] == "resolve"


def test_a_kafka_job_a_capture_or_a_whole_job_is_one_task(parsed: Any) -> None:
    dags = parsed["dags"]
    assert get_dependencies(dags["events"]) == get_dependencies(dags["listed_whole"]) == {"load": [], "dbt": ["load"]}
    assert get_dependencies(dags["captured"]) == {"load": [], "dbt": ["load"]}
    assert dags["events"]["dbt"]["tags"] == ["bus"]
    assert get_dependencies(dags["configured_whole"]) == {"resolve": [], "load": ["resolve"], "dbt": ["load"]}
    assert not dags["configured_whole"]["load"]["is_mapped"]


def test_target_tables_are_outlets_where_airflow_has_them(airflow: Airflow, parsed: Any) -> None:
    expected = {
        ("events", "load"): ["tailrace://dwh/src/a", "tailrace://dwh/src/all"],
        ("captured", "load"): ["tailrace://dwh/a/b", "tailrace://dwh/a/c"],
        ("entangled", "load_a.plain"): ["tailrace://dwh/a/plain", "tailrace://dwh/raw/copy"],
        ("wild", "load"): ["tailrace:wild"],
        ("configured_whole", "load"): ["tailrace:configured_whole"],
    }
    for (dag, task), outlets in expected.items():
        assert parsed["dags"][dag][task]["outlets"] == ([] if airflow.is_airflow_2 else outlets)
    whole_job_outlets = parsed["dags"]["listed_whole"]["load"]["outlets"]
    assert airflow.is_airflow_2 or (
        len(whole_job_outlets) == 5 and "tailrace://marts/raw/my-shop__b__x.y" in whole_job_outlets
    )
