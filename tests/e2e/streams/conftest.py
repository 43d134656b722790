from collections.abc import Iterator
from pathlib import Path

import pytest

pytest.register_assert_rewrite("e2e.streams.pipeline")

from e2e.streams.pipeline import Pipeline  # noqa: E402
from harness import Tailrace, Topic  # noqa: E402
from harness.clickhouse import ClickHouse  # noqa: E402
from harness.file_store import LocalFileStore  # noqa: E402
from harness.stream_targets import ClickHouseTarget, FileTarget, StreamTarget  # noqa: E402


@pytest.fixture(scope="session")
def clickhouse() -> Iterator[ClickHouse]:
    with ClickHouse() as server:
        yield server


@pytest.fixture(params=["clickhouse", "files"])
def stream_target(request: pytest.FixtureRequest, schema: str, tmp_path: Path) -> StreamTarget:
    if request.param == "clickhouse":
        return ClickHouseTarget(request.getfixturevalue("clickhouse"), schema)
    return FileTarget(LocalFileStore(tmp_path / "lake"))


@pytest.fixture
def pipeline(tailrace: Tailrace, topic: Topic, stream_target: StreamTarget) -> Pipeline:
    return Pipeline(tailrace, topic, stream_target)
