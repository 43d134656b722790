from collections.abc import Iterator
from pathlib import Path

import pytest

pytest.register_assert_rewrite("e2e.files.file_source", "e2e.files.file_sink")

from e2e.files.batch import Batch, load_batch  # noqa: E402
from e2e.files.file_sink import FileSink  # noqa: E402
from e2e.files.file_source import FileSource  # noqa: E402
from harness import Postgres, Schema, Tailrace  # noqa: E402
from harness.file_store import FileStore, LocalFileStore  # noqa: E402


@pytest.fixture
def file_store(request: pytest.FixtureRequest, tmp_path: Path, schema: str) -> FileStore:
    """A local store, unless the test is parametrized with a mark from `e2e.files.stores`."""
    store_name = getattr(request, "param", "local")
    return (
        LocalFileStore(tmp_path / "root")
        if store_name == "local"
        else request.getfixturevalue(store_name).get_file_store(schema)
    )


@pytest.fixture
def root_directory(file_store: LocalFileStore) -> Path:
    """The path of a local `file_store`."""
    return file_store.path


@pytest.fixture
def file_source(tailrace: Tailrace, file_store: FileStore, postgres_target: Schema) -> FileSource:
    return FileSource(tailrace, file_store, postgres_target)


@pytest.fixture
def file_sink(tailrace: Tailrace, file_store: FileStore, source: Schema) -> FileSink:
    return FileSink(tailrace, file_store, source)


@pytest.fixture(scope="module")
def batch(
    request: pytest.FixtureRequest, postgres: Postgres, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Batch]:
    """The test module's `FILES`, loaded by one run."""
    with load_batch(postgres, tmp_path_factory, request.module.FILES) as loaded_batch:
        yield loaded_batch
