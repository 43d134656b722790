"""Formats, modes and the manifest of a target directory."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from e2e.files.file_sink import MANIFEST, OUTPUT_DIRECTORY, FileSink
from e2e.files.file_source import build_parquet
from e2e.files.stores import all_stores, s3_only
from harness.assertions import assert_contains, assert_table_failed


@all_stores
def test_replace_and_its_manifest(file_sink: FileSink) -> None:
    file_sink.replace_rows(range(1000))
    assert file_sink.load_table(split_rows=250)["splits"] > 1
    file_sink.assert_rows(list(range(1000)))
    ids = file_sink.replace_rows(range(5, 10))

    assert file_sink.load_table("--run-id", "second")["rows"] == 5

    file_sink.assert_rows(ids)
    manifest = file_sink.read_manifest()
    assert (manifest["format_version"], manifest["run_id"], manifest["format"]) == (1, "second", "parquet")
    assert manifest["columns"] == [{"name": "id", "type": "bigint"}, {"name": "note", "type": "text"}]
    assert file_sink.file_store.list_names("export/") == [MANIFEST, *file_sink.list_manifest_files()]


@pytest.mark.parametrize(
    ("file_format", "compression", "extension"),
    [("csv", "gzip", ".csv.gz"), ("csv", "zstd", ".csv.zst"), ("jsonl", "gzip", ".jsonl.gz")],
)
def test_compressed_text(file_sink: FileSink, file_format: str, compression: str, extension: str) -> None:
    ids = file_sink.replace_rows(range(1000))
    file_sink.load_table(format=file_format, compression=compression, split_rows=400)
    file_sink.assert_rows(ids)
    assert all(name.endswith(extension) for name in file_sink.list_manifest_files())
    reader = "read_csv" if file_format == "csv" else "read_ndjson"
    assert file_sink.query_output(f"select id from {reader}(FILES) order by id")["id"].to_pylist() == ids


@pytest.mark.parametrize(("compression", "codec"), [(None, "SNAPPY"), ("zstd", "ZSTD"), ("none", "UNCOMPRESSED")])
def test_parquet_codecs(file_sink: FileSink, compression: str | None, codec: str) -> None:
    file_sink.replace_rows(range(10))
    file_sink.load_table(**{"compression": compression} if compression else {})
    column = (
        pq.read_metadata(pa.BufferReader(file_sink.file_store.get(*file_sink.list_manifest_files())))
        .row_group(0)
        .column(0)
    )
    assert (column.compression, column.statistics.min, column.statistics.max) == (codec, 0, 9)


def test_delimiter_header_and_the_format_from_the_directory_name(file_sink: FileSink) -> None:
    file_sink.replace_rows(range(1))
    file_sink.source.execute("insert into orders values (1, 'a|b'), (2, ''), (3, null), (4, 'a,b')")
    file_sink.load_table(into="orders.csv", delimiter="|", header=False)
    assert file_sink.file_store.get(*file_sink.list_glob_matches()).decode() == '0|заказ 0\n1|"a|b"\n2|""\n3|\n4|a,b\n'


def test_a_table_of_no_rows_replaces_the_files(file_sink: FileSink) -> None:
    file_sink.replace_rows(range(10))
    file_sink.load_table()
    file_sink.replace_rows(range(0))
    file_sink.load_table()
    assert (file_sink.read_manifest()["rows"], file_sink.list_glob_matches()) == (0, file_sink.list_manifest_files())
    assert file_sink.query_output("select count(id) as n from read_parquet(FILES)").to_pylist() == [{"n": 0}]


@all_stores
def test_append_adds_files_once_for_each_run_id(file_sink: FileSink) -> None:
    file_sink.keys["mode"] = "append"
    for run_id, ids in [("one", range(10)), ("two", range(10, 30))]:
        file_sink.replace_rows(ids)
        file_sink.load_table("--run-id", run_id)
    before = file_sink.file_store.read_all(OUTPUT_DIRECTORY)

    assert [file_sink.load_table("--run-id", run_id)["rows"] for run_id in ("one", "two")] == [10, 20]

    assert file_sink.file_store.read_all(OUTPUT_DIRECTORY) == before
    file_sink.assert_rows(list(range(30)))
    assert_contains(file_sink.run_job("--run-id", "one", where="id > 3").stderr, "one")
    assert file_sink.file_store.read_all(OUTPUT_DIRECTORY) == before


def test_append_may_add_a_column_and_change_nothing_else(file_sink: FileSink) -> None:
    file_sink.keys["mode"] = "append"
    file_sink.replace_rows(range(1))
    file_sink.load_table()
    file_sink.source.execute("alter table orders add extra int default 7; update orders set id = 1")
    file_sink.load_table()
    assert file_sink.read_table()["extra"].to_pylist() == [None, 7]
    assert [column["name"] for column in file_sink.read_manifest()["columns"]] == ["id", "note", "extra"]

    assert_table_failed(file_sink.run_job(columns={"extra": "text"}), "extra")
    assert_table_failed(file_sink.run_job(select=["id", "extra"]), "note")
    assert_table_failed(file_sink.run_job(format="csv"), "format")
    file_sink.assert_rows([0, 1])


@all_stores
def test_unmanaged_files_are_replaced_only_with_adopt(file_sink: FileSink) -> None:
    ids = file_sink.replace_rows(range(10))
    file_sink.file_store.put(f"{OUTPUT_DIRECTORY}/part-00000.snappy.parquet", build_parquet(range(100, 103)))
    file_sink.file_store.put(f"{OUTPUT_DIRECTORY}_old/notes.txt", "a neighbour")
    before = file_sink.file_store.read_all("export/")
    assert_table_failed(file_sink.run_job(), "--adopt")
    assert file_sink.file_store.read_all("export/") == before

    file_sink.load_table("--adopt")

    file_sink.assert_rows(ids)
    assert file_sink.file_store.get(f"{OUTPUT_DIRECTORY}_old/notes.txt") == b"a neighbour"


def test_an_unmanaged_file_added_later_is_not_deleted(file_sink: FileSink) -> None:
    file_sink.replace_rows(range(10))
    file_sink.load_table()
    file_sink.file_store.put(f"{OUTPUT_DIRECTORY}/theirs.parquet", build_parquet([100]))
    assert_table_failed(file_sink.run_job(), "--adopt")
    assert f"{OUTPUT_DIRECTORY}/theirs.parquet" in file_sink.file_store.list_names()


def test_max_shrink(file_sink: FileSink) -> None:
    ids = file_sink.replace_rows(range(100))
    file_sink.load_table()
    file_sink.replace_rows(range(10))
    assert_table_failed(file_sink.run_job(max_shrink="10%"), "max_shrink")
    file_sink.assert_rows(ids)


@pytest.mark.parametrize(
    ("keys", "fragment"),
    [
        ({"mode": "merge"}, "merge"),
        ({"mode": "delete_insert", "key": "id"}, "delete_insert"),
        ({"mode": "append", "cursor": "id"}, "cursor"),
        ({"before": "select 1"}, "before"),
        ({"after": "select 1"}, "after"),
        ({"replace_where": "id > 0"}, "replace_where"),
        ({"distributed_by": "id"}, "distributed_by"),
        ({"format": "xlsx"}, "parquet"),
        ({"into": "../outside/orders"}, ".."),
        ({"into": "_tailrace/orders"}, "_tailrace"),
    ],
    ids=str,
)
def test_unsupported_or_invalid_keys_are_refused(
    file_sink: FileSink, tmp_path: Path, keys: dict, fragment: str
) -> None:
    file_sink.replace_rows(range(3))
    result = file_sink.run_job(**keys)
    assert result.code in (1, 2), result
    assert_contains(result.stderr, fragment)
    assert file_sink.list_glob_matches() == []
    assert not (tmp_path / "outside").exists()


def test_plan_writes_nothing(file_sink: FileSink) -> None:
    file_sink.replace_rows(range(3))
    file_sink.run_command("plan").expect()
    assert file_sink.file_store.list_names() == []


@pytest.mark.parametrize("file_format", ["parquet", "csv", "jsonl"])
def test_verify(file_sink: FileSink, file_format: str) -> None:
    file_sink.keys["format"] = file_format
    file_sink.replace_rows(range(100))
    file_sink.source.execute("update orders set note = case id when 1 then '' end where id in (1, 2)")
    file_sink.load_table(split_rows=40)
    detail = file_sink.run_command("verify").expect().table["detail"]
    assert (detail["source_rows"], detail["target_rows"]) == (100, 100)

    file_sink.source.execute("update orders set note = null where id = 1")

    assert file_sink.run_command("verify").expect(1).table["detail"]["target_rows"] == 100


@pytest.mark.slow
@s3_only
def test_a_file_that_is_uploaded_in_parts(file_sink: FileSink) -> None:
    ids = file_sink.replace_rows(range(2500))
    file_sink.source.execute("update orders set note = repeat(md5(id::text), 320)")
    file_sink.load_table(format="csv")
    file_sink.assert_rows(ids)
    assert file_sink.read_manifest()["files"][0]["bytes"] > 25_000_000


@pytest.mark.slow
def test_a_large_table_is_split_automatically_in_one_snapshot(file_sink: FileSink) -> None:
    # One row per page makes the table large on disk.
    file_sink.source.execute("""
        create unlogged table orders (id bigint, note text) with (fillfactor = 10);
        insert into orders select n, repeat('x', 500) from generate_series(0, 39999) n
    """)

    table = file_sink.load_table()

    assert (table["splits"], table["consistency"]) == (2, "snapshot")
    file_sink.assert_rows(list(range(40000)))
