from collections.abc import Iterator

import pytest

from harness import Kafka, Postgres, Tailrace
from integrations.dbt_models.warehouse import Warehouse


@pytest.fixture(scope="package", params=["postgres", pytest.param("greenplum", marks=pytest.mark.slow)])
def warehouse(
    request: pytest.FixtureRequest, postgres: Postgres, kafka: Kafka, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Warehouse]:
    """A warehouse whose builds have all run. It has separate databases, because other tests drop the shared ledger."""
    directory = tmp_path_factory.mktemp(f"dbt_{request.param}")
    source = postgres.create_database(f"{directory.name}_source")
    target = request.getfixturevalue(request.param).create_database(directory.name)
    with Tailrace(tmp_path_factory.mktemp("tailrace")) as tailrace:
        tailrace.connections |= {"source": source.url, "dwh": target.url, "bus": kafka.url}
        built_warehouse = Warehouse(
            tailrace, source, target, kafka.create_topic(directory.name, partitions=2), directory
        )
        built_warehouse.run_builds()
        yield built_warehouse
