"""Each row is loaded exactly once, wherever the split boundaries are."""

import pytest

from e2e.files.file_source import WRITERS, FileSource, build_csv, build_jsonl, build_parquet, build_rows
from e2e.files.stores import all_stores
from harness import Cluster, Etcd, Schema, Tailrace
from harness.failpoints import ONE_SLOT, resume_and_wait, start_paused_run
from harness.file_store import FileStore

IDS = range(4000)
CONTENTS = {
    "lf.csv": build_csv(IDS),
    "crlf.csv": "\ufeffA title\r\n\r\n" + build_csv(IDS).replace("\n", "\r\n").rstrip(),
    "lines.jsonl": build_jsonl(IDS),
    "groups.parquet": build_parquet(IDS, row_group_size=100),
}
# In these files, line breaks do not delimit rows, or cannot be found from an arbitrary byte offset.
UNSPLITTABLE_CONTENTS = {
    "cr.csv": build_csv(IDS).replace("\n", "\r"),
    "utf16.csv": build_csv(IDS).encode("utf-16"),
    "array.json": "[\n" + build_jsonl(IDS).rstrip().replace("\n", ",\n") + "\n]",
    "indented.json": build_jsonl(IDS).replace(", ", ",\n  "),
}


@all_stores
def test_each_row_is_loaded_once(file_source: FileSource) -> None:
    for name, content in (CONTENTS | UNSPLITTABLE_CONTENTS).items():
        file_source.put(name, content)
    reports = file_source.run_each(
        {name.replace(".", "_"): (name, {"split_rows": 700}) for name in CONTENTS | UNSPLITTABLE_CONTENTS}
    )
    for table, report in reports.items():
        assert report["error"] is None
        assert file_source.fetch_rows(table) == build_rows(IDS), table
    assert all(4 <= reports[name.replace(".", "_")]["splits"] <= 9 for name in CONTENTS), reports


def test_split_boundaries_at_every_offset_in_a_line(file_source: FileSource) -> None:
    """Line lengths vary, so that split boundaries fall on CR, on LF and inside a multi-byte character."""
    rows = [(n, "я" * (n % 5 + 1)) for n in range(60)]
    file_source.put("a.csv", "id,note\r\n" + "".join(f"{n},{note}\r\n" for n, note in rows))
    assert file_source.load("a.csv", split_rows=1)["splits"] > 10
    assert file_source.fetch_rows() == rows


@pytest.mark.parametrize("max_rejects", [0, 100_000])
def test_quoted_line_breaks_that_start_after_the_first_megabytes(file_source: FileSource, max_rejects: int) -> None:
    """The lines inside the quotes look like rows, and span whole splits."""
    unquoted_rows = build_rows(range(5000), "." * 1000)
    embedded_lines = "".join(f"{n},{'.' * 1000}\n" for n in range(-1500, 0))
    quoted_rows = [(5000, f"first\n{embedded_lines}-9,last"), (5001, "a\nb")]
    text = build_csv(range(5000), "." * 1000) + "".join(f'{n},"{note}"\n' for n, note in quoted_rows)
    file_source.put("a.csv", text)

    report = file_source.load("a.csv", split_rows=600, max_rejects=max_rejects)

    assert (report["rows"], report["rejected"]) == (5002, 0)
    assert file_source.fetch_rows() == unquoted_rows + quoted_rows


def test_quoted_multiline_text_is_not_parsed_as_invalid_rows(file_source: FileSource) -> None:
    """Splits that start inside the quoted value may finish before the split that contains its opening quote."""
    multiline_text = f"Dear all, {'.' * 1000}\n" * 3000
    file_source.put("a.csv", build_csv(range(3000), "." * 1000) + f'3000,"{multiline_text}"\n')
    file_source.load("a.csv", split_rows=1000, columns={"id": "integer", "note": "text"})
    assert file_source.fetch_rows() == [*build_rows(range(3000), "." * 1000), (3000, multiline_text)]


def test_an_error_in_a_later_split_reports_its_byte_offset(file_source: FileSource) -> None:
    """A split does not know its line numbers, so the error reports a byte offset."""
    file_source.put("a.csv", build_csv(IDS) + "4000,one,too many\n")
    file_source.load_expecting_error(
        "a.csv",
        "a.csv",
        f"byte {len(build_csv(IDS).encode())}",
        split_rows=700,
        columns={"id": "integer", "note": "text"},
    )


@all_stores
@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_a_file_that_changes_during_the_load_is_read_again(file_source: FileSource, file_format: str) -> None:
    options = {"row_group_size": 100, "compression": "none"} if file_format == "parquet" else {}
    file_source.put(f"a.{file_format}", WRITERS[file_format](IDS, "old", **options))
    run = start_paused_run(
        file_source.tailrace, file_source.build_job(f"a.{file_format}", split_rows=700), "write.after_commit", *ONE_SLOT
    )

    file_source.put(f"a.{file_format}", WRITERS[file_format](IDS, "new", **options))

    resume_and_wait(run).expect()
    assert file_source.fetch_rows() == build_rows(IDS, "new")


@all_stores
def test_a_cluster_loads_files_through_the_segments(
    tailrace: Tailrace, file_store: FileStore, greenplum_target: Schema, etcd: Etcd
) -> None:
    file_source = FileSource(tailrace, file_store, greenplum_target)
    names = ["lf.csv", "groups.parquet"]
    for name in names:
        file_source.put(name, CONTENTS[name])
    tables = [
        file_source.build_entry(name, name.replace(".", "_"), split_rows=1500, load_path="segments") for name in names
    ]
    with Cluster(tailrace, etcd=etcd) as cluster:
        report = cluster.submit({"tables": tables}).expect().report
    assert [table["load_path"] for table in report["tables"]] == ["segments"] * 2
    assert file_source.fetch_rows("lf_csv") == file_source.fetch_rows("groups_parquet") == build_rows(IDS)
