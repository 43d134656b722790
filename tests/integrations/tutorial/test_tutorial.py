import os
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness import Cluster, Etcd, Kafka, Postgres, Tailrace
from harness.airflow.deployment import Airflow
from harness.clickhouse import ClickHouse
from harness.dbt import install_dbt, write_profile
from harness.tailrace import REPOSITORY
from integrations.tutorial.shell import Shell, parse_steps


@pytest.fixture
def clickhouse() -> Iterator[ClickHouse]:
    with ClickHouse() as server:
        yield server


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("version", "server"), [("newest", "postgres"), ("2.3.3", "greenplum")])
def test_tutorial_commands_print_the_documented_output(
    request: pytest.FixtureRequest,
    version: str,
    server: str,
    postgres: Postgres,
    etcd: Etcd,
    kafka: Kafka,
    clickhouse: ClickHouse,
    tailrace: Tailrace,
    schema: str,
    tmp_path: Path,
) -> None:
    shop = postgres.create_database(f"{schema}_shop")
    dwh = request.getfixturevalue(server).create_database(f"{schema}_dwh")
    tailrace.connections |= {"shop": shop.url, "bus": kafka.url, "dwh": dwh.url, "marts": clickhouse.url}
    request.addfinalizer(kafka.create_topic("shop_events", partitions=2).delete)
    (bin_directory := tmp_path / "bin").mkdir()
    (bin_directory / "tailrace").symlink_to(tailrace.binary)
    (bin_directory / "dbt").symlink_to(install_dbt(dwh))

    metadata = postgres.create_database(f"{schema}_airflow")
    with Cluster(tailrace, etcd=etcd) as cluster, Airflow(version, tmp_path, metadata) as airflow:
        path = f"{bin_directory}{os.pathsep}{airflow.env['PATH']}"
        airflow.env |= {"PATH": path, "TAILRACE_COORDINATOR": cluster.url, **write_profile(tmp_path, dwh)}
        # The tests' own Python has confluent-kafka.
        shell_env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{path}", "PGCLIENTENCODING": "UTF8"}
        shell_env["MARTS"] = clickhouse.url.replace("clickhouse://", "http://")
        shell = Shell(airflow, airflow.env | shell_env | {"SHOP": shop.url, "DWH": dwh.url, "BROKERS": kafka.address})
        outputs = [
            (shell.run_commands(commands), expected)
            for commands, expected in parse_steps(REPOSITORY / "docs/tutorial.md")
        ]

    assert [actual for actual, expected in outputs if expected] == [expected for _, expected in outputs if expected]
    assert metadata.fetch_column("select dag_id from dag_run order by id") == ["shop", "shop", "events", "marts"]
    assert metadata.fetch_column("select distinct state from task_instance") == ["success"]
    assert dwh.fetch_column("select город from core.customers order by код") == ["Казань", "Томск", "Сочи", "Уфа"]
    assert dwh.count_rows("raw.клиент_events") == 6


def test_the_tutorial_includes_the_marts_job_verbatim() -> None:
    assert (REPOSITORY / "examples/tutorial/marts.yaml").read_text() in (REPOSITORY / "docs/tutorial.md").read_text()
