"""A source table whose name produces an invalid `into` path fails without affecting the other tables."""

from pathlib import Path

import pytest

from e2e.files.file_sink import FileSink
from harness import quote
from harness.assertions import assert_contains


@pytest.mark.parametrize("name", ["../../up", "..", "a//b"])
def test_one_invalid_table_name_fails_only_that_table(file_sink: FileSink, tmp_path: Path, name: str) -> None:
    for table in ("a1", "b1", "c1", name):
        file_sink.source.execute(f"create table {quote(table)} as select 1 as id")

    result = file_sink.tailrace.run({"tables": [{"from": file_sink.source.qualify_table("*"), "into": "exp/{table}"}]})

    tables = result.expect(1).report["tables"]
    assert sorted(table["state"] for table in tables) == ["failed", "succeeded", "succeeded", "succeeded"]
    (failed_table,) = (table for table in tables if table["state"] == "failed")
    assert_contains(failed_table["error"], name)
    manifests = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("_manifest.json"))
    assert manifests == [f"root/exp/{table}/_manifest.json" for table in ("a1", "b1", "c1")]
    assert [path.name for path in tmp_path.iterdir()] == ["root"]
