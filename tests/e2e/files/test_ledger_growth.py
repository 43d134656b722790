"""The ledger grows with the files that changed, and pruning it keeps the list of loaded files."""

from pathlib import Path

from e2e.files.file_source import FileSource, build_csv
from harness import Schema, Tailrace
from harness.catalog import backdate_ledger
from harness.file_store import FileStore
from harness.jobs import configure_connection

SMALL_RECORD_BYTES = 2000


def put_files(file_source: FileSource, ids: range) -> None:
    for row_id in ids:
        file_source.put(f"in/{row_id}.csv", build_csv([row_id]))


def measure_ledger_bytes(file_source: FileSource) -> int:
    return file_source.target.fetch_value("select sum(octet_length(l::text)) from tailrace.ledger l")


def test_runs_over_ten_thousand_loaded_files_add_only_small_ledger_records(file_source: FileSource) -> None:
    file_source.keys = {"mode": "append"}
    put_files(file_source, range(10_000))
    file_source.load("in/")
    initial_bytes = measure_ledger_bytes(file_source)

    assert [file_source.load("in/")["rows"] for _ in range(2)] == [0, 0]
    put_files(file_source, range(10_000, 10_001))
    file_source.file_store.delete("in/0.csv")
    assert file_source.load("in/")["rows"] == 1

    assert measure_ledger_bytes(file_source) - initial_bytes < 3 * SMALL_RECORD_BYTES
    assert file_source.fetch_ids() == list(range(10_001))


def test_pruning_keeps_the_loaded_files(tailrace: Tailrace, file_store: FileStore, target: Schema) -> None:
    file_source = FileSource(tailrace, file_store, target)
    file_source.keys = {"mode": "append"}
    configure_connection(tailrace, "dwh", keep_history="1h")
    # Record 2 lists enough files for record 3 to be stored as a patch to it.
    for ids in (range(1), range(1, 1002), range(1002, 1003)):
        put_files(file_source, ids)
        file_source.load("in/")
    backdate_ledger(target)

    # Any run prunes every target's history.
    file_source.load("in/0.csv", table="other")

    records = target.fetch_rows(
        "select n, memory::json->>'base' from tailrace.ledger where target ~ 'orders$' order by n"
    )
    assert records == [(2, None), (3, "2")]
    put_files(file_source, range(1003, 1004))
    assert file_source.load("in/")["rows"] == 1
    assert file_source.fetch_ids() == list(range(1004))


def test_files_that_were_absent_for_one_run_are_not_loaded_again(file_source: FileSource, root_directory: Path) -> None:
    """A share that is not mounted looks like an empty directory."""
    file_source.keys = {"mode": "append"}
    put_files(file_source, range(1100))
    file_source.load("in/")
    (root_directory / "in").rename(root_directory / "unmounted")
    assert file_source.load("in/")["rows"] == 0
    (root_directory / "unmounted").rename(root_directory / "in")

    assert file_source.load("in/")["rows"] == 0

    assert file_source.fetch_ids() == list(range(1100))
