"""The models of captured tables, and of tables that keep the rows that their source has changed or deleted."""

from pathlib import Path

import pytest

from harness import Schema, Tailrace
from harness.dbt import SCHEMA, DbtProject

KEYS_BY_TABLE = {"merged": {}, "versioned": {"mode": "history"}, "marked": {"deletes": "mark"}}


@pytest.mark.parametrize("target", ["postgres", pytest.param("greenplum", marks=pytest.mark.slow)], indirect=True)
def test_views_and_core_models_have_the_current_rows_and_pass_their_tests(
    request: pytest.FixtureRequest, tailrace: Tailrace, capture_source: Schema, target: Schema, tmp_path: Path
) -> None:
    request.addfinalizer(lambda: target.execute(f"drop schema if exists {SCHEMA} cascade"))
    capture_source.execute("create table people (id int primary key, name text)")
    capture_source.execute("insert into people values (1, 'kept'), (2, 'old'), (3, 'deleted'), (4, 'deleted')")

    def write_job_file(prefix: str, **job_keys: str) -> Path:
        defaults = {"from": capture_source.qualify_table("people"), "mode": "merge", "deletes": True}
        entries = [
            defaults | keys | {"into": target.qualify_table(f"{prefix}_{table}"), "entity": f"{prefix}_{table}"}
            for table, keys in KEYS_BY_TABLE.items()
        ]
        return tailrace.write_job_file({"name": prefix, "source": "captured", "tables": entries, **job_keys})

    job_files = {"log": write_job_file("log", capture="log"), "scan": write_job_file("scan")}
    project = DbtProject(tmp_path, target)

    def load_and_check_models() -> None:
        for job_file in job_files.values():
            tailrace.run(job_file).expect()
        tailrace.call("dbt", *job_files.values(), "--project", project.directory).expect()
        result = project.run_dbt("build")
        assert set(result.statuses.values()) == {"success", "pass"}, result.log
        expected_rows = capture_source.fetch_rows("select id, name from people order by id")
        for prefix in job_files:
            assert result.statuses[f"stg_{target.schema}__{prefix}_versioned_key"] == "pass"
            for table in KEYS_BY_TABLE:
                for model in (f"stg_{target.schema}__{prefix}_{table}", f"{prefix}_{table}"):
                    assert target.fetch_rows(f"select id, name from {SCHEMA}.{model} order by id") == expected_rows

    load_and_check_models()
    capture_source.execute("update people set name = 'new' where id = 2; delete from people where id > 2")
    capture_source.execute("insert into people values (4, 'inserted again'), (5, 'inserted')")
    load_and_check_models()

    for prefix in job_files:
        assert [target.count_rows(f"{prefix}_{table}") for table in KEYS_BY_TABLE] == [4, 7, 5]
