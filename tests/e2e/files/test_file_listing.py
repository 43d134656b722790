"""Globs, compression, confinement to the connection's root directory, and bucket access."""

from pathlib import Path

import pytest

from e2e.files.file_source import FileSource, build_csv, build_jsonl, build_rows
from e2e.files.stores import all_stores, s3_only
from harness.assertions import assert_contains
from harness.file_formats import compress
from harness.s3 import PUBLIC_BUCKET, S3, SECRET_KEY

NAMES = [
    "in/a1.csv",
    "in/a22.csv",
    "in/b 1+%20[й].csv",
    "in/2024/a3.csv",
    "in/2024/05/a4.csv",
    "in/.a5.csv",
    "in/_a6.csv",
    "in/_temporary/a7.csv",
    "in-old/a8.csv",
]
# Glob pattern to the indexes in NAMES that it matches.
PATTERNS = {
    "in/*.csv": [0, 1, 2],
    "in/a?.csv": [0],
    "in/*/*.csv": [3],
    "in/**/a?.csv": [0, 3, 4],
    "in/": [0, 1, 2, 3, 4],
    "in*/a?.csv": [0, 8],
    "in/b 1+%20[й].csv": [2],
    "in/_a6.csv": [6],
}


@all_stores
def test_globs(file_source: FileSource) -> None:
    for index, name in enumerate(NAMES):
        file_source.put(name, build_csv([index]))
    file_source.put("in/_SUCCESS", "")
    reports = file_source.run_each({f"t{n}": (pattern, {}) for n, pattern in enumerate(PATTERNS)})
    assert [report["error"] for report in reports.values() if report["error"]] == []
    assert {pattern: file_source.fetch_ids(f"t{n}") for n, pattern in enumerate(PATTERNS)} == PATTERNS


def test_the_target_is_named_after_the_file_or_the_directory(file_source: FileSource) -> None:
    file_source.put("in/orders.csv.gz", compress(build_csv([1]), "gzip"))
    file_source.put("in/items/a.csv", build_csv([2]))
    tables = [{"from": "in/orders.csv.gz"}, {"from": "in/items/*.csv"}]
    job = {"defaults": {"into": file_source.target.qualify_table("{table}")}, "tables": tables}
    file_source.tailrace.run(job).expect()
    assert (file_source.fetch_ids("orders"), file_source.fetch_ids("items")) == ([1], [2])


@all_stores
def test_compressed_files(file_source: FileSource) -> None:
    """Each file is two concatenated streams, as produced by parallel compressors and `cat`."""
    entries = {}
    for codec, extension in [("gzip", "gz"), ("zstd", "zst")]:
        for file_format, text in [("csv", build_csv(range(3000))), ("jsonl", build_jsonl(range(3000)))]:
            file_source.put(f"a.{file_format}.{extension}", compress(text[:5000], codec) + compress(text[5000:], codec))
            entries[f"{file_format}_{codec}"] = (f"a.{file_format}.{extension}", {"split_rows": 500})
    for table, report in file_source.run_each(entries).items():
        assert (report["error"], report["splits"]) == (None, 1)
        assert file_source.fetch_rows(table) == build_rows(range(3000))


@pytest.mark.parametrize(("codec", "name"), [("gzip", "a.csv.gz"), ("zstd", "a.csv.zst")])
def test_a_truncated_compressed_file_fails(file_source: FileSource, codec: str, name: str) -> None:
    file_source.put(name, compress(build_csv(range(3000)), codec)[:-4])
    file_source.load_expecting_error(name, name, max_rejects=10)


def test_no_matching_file_fails_except_in_a_later_append(file_source: FileSource) -> None:
    file_source.load_expecting_error("in/*.csv", "in/*.csv", mode="append")
    file_source.put("in/a.csv", build_csv([1]))
    file_source.load("in/*.csv", mode="append")
    file_source.file_store.delete("in/a.csv")
    assert file_source.load("in/*.csv", mode="append")["rows"] == 0
    file_source.load_expecting_error("in/*.csv", "in/*.csv", mode="replace")


@pytest.mark.parametrize("keys", [{}, {"columns": {"id": "bigint", "note": "text"}}], ids=["inferred", "stated"])
def test_an_empty_file_does_not_empty_the_table(file_source: FileSource, keys: dict) -> None:
    """A failed export can leave an empty file with no header."""
    file_source.keys = keys
    file_source.put("a.csv", build_csv([1]))
    file_source.load("a.csv")
    file_source.put("a.csv", "")
    file_source.load_expecting_error("a.csv", "a.csv", "empty")


@pytest.mark.parametrize(
    "path",
    ["../outside/a.csv", "in/../../outside/*.csv", "%2e%2e/outside/a.csv", "OUTSIDE/a.csv", "{{ folder }}/a.csv"],
)
def test_a_path_cannot_leave_the_connections_directory(file_source: FileSource, tmp_path: Path, path: str) -> None:
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/a.csv").write_text(build_csv([1]))
    file_source.put("in/a.csv", build_csv([2]))
    job = file_source.build_job(path.replace("OUTSIDE", str(tmp_path / "outside"))) | {
        "params": {"folder": "../outside"}
    }
    assert file_source.tailrace.run(job).code in (1, 2)
    assert file_source.target.list_tables() == []


def test_an_archive_cannot_be_outside_the_connections_directory(file_source: FileSource, tmp_path: Path) -> None:
    file_source.put("in/a.csv", build_csv([1]))
    result = file_source.run("in/*.csv", archive="../outside")
    assert result.code in (1, 2)
    assert_contains(result.stderr, "..")
    assert (file_source.target.list_tables(), file_source.file_store.list_names()) == ([], ["in/a.csv"])
    assert not (tmp_path / "outside").exists()


def test_a_public_bucket_needs_no_credentials(file_source: FileSource, s3: S3, schema: str) -> None:
    public_store = s3.get_file_store(schema, PUBLIC_BUCKET)
    public_store.put("in/a.csv", build_csv(range(3)))
    file_source.tailrace.connections["source"] = public_store.anonymous_url
    file_source.load("in/*.csv")
    assert file_source.fetch_rows() == build_rows(range(3))


@s3_only
@pytest.mark.parametrize("credentials", ["none", "wrong"])
def test_denied_bucket_access_is_not_retried_and_the_secret_is_not_printed(
    file_source: FileSource, credentials: str
) -> None:
    file_source.put("in/a.csv", build_csv([1]))
    wrong_secret_url = file_source.file_store.build_url(secret=f"{SECRET_KEY}x")
    file_source.tailrace.connections["source"] = (
        wrong_secret_url if credentials == "wrong" else file_source.file_store.anonymous_url
    )
    result = file_source.run("in/*.csv").expect(1)
    assert_contains(result.stderr, "403")
    assert result.table["retries"] == 0
    assert "s3cret" not in result.stdout + result.stderr


def test_one_empty_file_among_others_fails_a_replace_unless_it_is_a_spark_part(file_source: FileSource) -> None:
    file_source.put("in/a.csv", build_csv([1]))
    file_source.put("in/part-00001.csv", "")
    file_source.load("in/")
    assert file_source.fetch_ids() == [1]
    file_source.put("in/b.csv", "")
    file_source.load_expecting_error("in/", "in/b.csv", "empty")
