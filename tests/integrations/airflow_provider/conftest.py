"""Airflow starts once for each version. Each test gets a cluster, a connection and a DAG, all named as its schema."""

from collections.abc import Iterator

import pytest

from harness import Cluster, Postgres, Schema
from harness.airflow.dag_run import DagRun
from harness.airflow.deployment import Airflow
from integrations.airflow_provider.scenario import Scenario


@pytest.fixture(scope="package", params=["newest", pytest.param("2.3.3", marks=pytest.mark.slow)])
def airflow(
    request: pytest.FixtureRequest, postgres: Postgres, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Airflow]:
    home = tmp_path_factory.mktemp("airflow")
    with Airflow(request.param, home, postgres.create_database(home.name)) as deployment:
        yield deployment


@pytest.fixture
def scenario(airflow: Airflow, source: Schema, postgres_target: Schema, cluster: Cluster) -> Iterator[Scenario]:
    with Scenario(DagRun(airflow, source.schema), source, postgres_target, cluster) as started_scenario:
        yield started_scenario
