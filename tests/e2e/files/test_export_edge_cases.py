"""Exports with all-NULL rows, with values that are invalid for their type, and with a failure during upload."""

import pytest

from e2e.files.file_sink import OUTPUT_DIRECTORY, FileSink
from e2e.files.stores import s3_only
from harness import Schema
from harness.assertions import assert_table_failed
from harness.s3 import S3FileStore

UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("names", [["a"], ["a", "b"]], ids=len)
def test_rows_of_nulls_are_verified_and_loaded_back(
    file_sink: FileSink, postgres_target: Schema, names: list[str], header: bool
) -> None:
    nulls = ", ".join(f"null::text as {name}" for name in names)
    file_sink.source.execute(f"create table orders as select {nulls} from generate_series(1, 3)")
    file_sink.tailrace.connections |= {"lake": file_sink.file_store.url, "dwh": postgres_target.url}
    file_sink.keys |= {"target": "lake", "format": "csv", "header": header}
    file_sink.load_table()

    detail = file_sink.run_command("verify").expect().table["detail"]
    assert (detail["source_rows"], detail["target_rows"]) == (3, 3)

    keys = {} if header else {"header": False, "columns": dict.fromkeys(names, "text")}
    reload_entry = {
        "source": "lake",
        "from": f"{OUTPUT_DIRECTORY}/",
        "into": postgres_target.qualify_table("orders"),
        **keys,
    }
    file_sink.tailrace.run({"tables": [reload_entry]}).expect()
    assert postgres_target.fetch_rows("select * from orders") == [(None,) * len(names)] * 3


def test_exported_null_rows_are_loaded_while_blank_rows_of_other_files_are_skipped(
    file_sink: FileSink, postgres_target: Schema
) -> None:
    file_sink.source.execute(
        "create table orders as select null::text as a, null::text as b from generate_series(1, 3)"
    )
    file_sink.tailrace.connections |= {"lake": file_sink.file_store.url, "dwh": postgres_target.url}
    file_sink.keys |= {"target": "lake", "format": "csv"}
    file_sink.load_table()
    file_sink.file_store.put(f"{OUTPUT_DIRECTORY}/typed.csv", b"a,b\nx,y\n,\n")

    reload_entry = {
        "source": "lake",
        "from": f"{OUTPUT_DIRECTORY}/*.csv",
        "into": postgres_target.qualify_table("orders"),
    }
    file_sink.tailrace.run({"tables": [reload_entry]}).expect()
    assert postgres_target.fetch_rows("select * from orders order by a") == [("x", "y"), *[(None, None)] * 3]


@pytest.mark.parametrize(
    ("configured_type", "valid_value"), [("uuid", UUID), ("jsonb", "[1]"), ("uuid[]", f"{{{UUID}}}")]
)
def test_parquet_validates_types_stored_as_strings(file_sink: FileSink, configured_type: str, valid_value: str) -> None:
    file_sink.source.execute(
        f"create table orders as select 1 as id, '{valid_value}'::text as v union all select 2, '{{odd}}'"
    )
    file_sink.keys["columns"] = {"v": configured_type}
    assert_table_failed(file_sink.run_job(), "{odd}", configured_type)
    assert file_sink.load_table(max_rejects=1)["rejected"] == 1
    file_sink.assert_rows([1])


@pytest.mark.parametrize("file_format", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("valid_value", "invalid_value"), [("true", "maybe"), ('"2024-01-31"', "2023-02-29"), (f'"{UUID}"', "a0ee")]
)
def test_appended_json_must_match_the_existing_column_types(
    file_sink: FileSink, file_format: str, valid_value: str, invalid_value: str
) -> None:
    file_sink.tailrace.connections["source"] = file_sink.file_store.url
    job = {"tables": [{"from": "in/*.jsonl", "into": OUTPUT_DIRECTORY, "mode": "append", "format": file_format}]}
    file_sink.file_store.put("in/1.jsonl", f'{{"id": 1, "v": {valid_value}}}\n')
    file_sink.tailrace.run(job).expect()
    file_sink.file_store.put("in/2.jsonl", f'{{"id": 2, "v": "{invalid_value}"}}\n')

    assert_table_failed(file_sink.tailrace.run(job), invalid_value)

    assert file_sink.read_ids() == [1]


@pytest.mark.slow
@s3_only
def test_a_failed_upload_leaves_no_parts(file_sink: FileSink, file_store: S3FileStore) -> None:
    file_sink.source.execute("""
        create table orders as
        select n as id, repeat(md5(n::text), 320) as note, case n when 2500 then 'maybe' else 't' end as paid
        from generate_series(1, 2500) n
    """)

    assert_table_failed(file_sink.run_job(format="csv", columns={"paid": "boolean"}), "maybe")

    uploads = file_store.server.client.list_multipart_uploads(Bucket=file_store.bucket).get("Uploads", [])
    assert [upload["Key"] for upload in uploads if f"{file_store.prefix}/" in upload["Key"]] == []
