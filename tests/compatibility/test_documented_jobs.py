"""The job files and connections files that a release's docs show are still accepted."""

from pathlib import Path

import pytest

from compatibility.records import FIXTURE_DIRECTORY
from harness import Tailrace


def format_fixture_id(file: Path) -> str:
    return f"{file.parents[1].name}-{file.stem}"


@pytest.mark.parametrize("job_file", sorted(FIXTURE_DIRECTORY.glob("*/jobs/*.yaml")), ids=format_fixture_id)
def test_job_passes_check(tailrace: Tailrace, job_file: Path) -> None:
    result = tailrace.call("check", job_file)
    assert result.code == 0, result.stderr


@pytest.mark.parametrize("file", sorted(FIXTURE_DIRECTORY.glob("*/connections/*.yaml")), ids=format_fixture_id)
def test_connections_file_is_accepted(tailrace: Tailrace, file: Path, tmp_path: Path) -> None:
    """The whole file is parsed, but the job uses only a local directory, so nothing connects to the file's hosts."""
    (tmp_path / "orders.csv").write_text("id\n1\n")
    job = {"source": "local", "target": "local", "tables": [{"from": "orders.csv", "into": "export/orders"}]}
    passwords = dict.fromkeys(["SHOP_PASSWORD", "DWH_PASSWORD", "ERP_PASSWORD"], "unused")
    result = tailrace.run(job, "--connections", str(file), env={"TAILRACE_CONN_LOCAL": tmp_path.as_uri(), **passwords})
    assert result.expect().report["rows"] == 1
