from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from faults.kafka.stream import OpenStream, StreamWorkload
from faults.kafka.targets import WarehouseTarget
from harness import Kafka, Tailrace
from harness.clickhouse import ClickHouse
from harness.file_store import LocalFileStore
from harness.stream_targets import ClickHouseTarget, FileTarget, StreamTarget


@pytest.fixture(scope="session")
def clickhouse() -> Iterator[ClickHouse]:
    """Shared: a test that stops it must start it again."""
    with ClickHouse() as server:
        yield server


@pytest.fixture
def stream_target(request: pytest.FixtureRequest, tailrace: Tailrace, schema: str, tmp_path: Path) -> StreamTarget:
    """Takes the target's name as an indirect parameter, and adds its connection to `tailrace`."""
    get_fixture = request.getfixturevalue
    factories: dict[str, Callable[[], StreamTarget]] = {
        "greenplum": lambda: WarehouseTarget(get_fixture("greenplum_target")),
        "postgres": lambda: WarehouseTarget(get_fixture("postgres_target")),
        "clickhouse": lambda: ClickHouseTarget(get_fixture("clickhouse"), schema),
        "parquet": lambda: FileTarget(LocalFileStore(tmp_path / "lake")),
        "parquet_s3": lambda: FileTarget(get_fixture("s3").get_file_store(schema), server=get_fixture("s3")),
    }
    target = factories[request.param]()
    tailrace.connections[target.connection_name] = target.connection
    return target


@pytest.fixture
def open_stream(tailrace: Tailrace, kafka: Kafka, stream_target: StreamTarget) -> Iterator[OpenStream]:
    tailrace.connections["bus"] = kafka.url
    with ExitStack() as cleanup:
        yield lambda configuration: cleanup.enter_context(StreamWorkload(kafka, stream_target, configuration))
