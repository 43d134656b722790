"""`--backfill` and `verify --repair` re-read loaded files without duplicating or deleting rows."""

import pytest

from e2e.files.file_source import FileSource, build_csv, build_rows
from e2e.files.stores import all_stores
from harness import Schema, Tailrace
from harness.assertions import assert_contains, assert_table_failed
from harness.file_store import FileStore


@pytest.fixture
def file_source(file_source: FileSource) -> FileSource:
    file_source.keys = {"mode": "append"}
    return file_source


def read_rejects(file_source: FileSource) -> list[str]:
    return file_source.target.fetch_column('select "row"::text from tailrace.rejects')


def test_backfill_adds_missing_rows_and_keeps_history(
    tailrace: Tailrace, file_store: FileStore, target: Schema
) -> None:
    file_source = FileSource(tailrace, file_store, target)
    file_source.keys = {"mode": "append"}
    file_source.put("in/a.csv", build_csv([1]))
    file_source.put("in/b.csv", build_csv([2, 3]))
    file_source.load("in/")
    file_source.file_store.delete("in/a.csv")
    file_source.put("in/c.csv", build_csv([4]))
    target.execute("delete from orders where id = 3")

    report = file_source.load("in/", "--backfill")

    assert (report["rows"], report["deleted"]) == (2, 0)
    assert file_source.load("in/")["rows"] == 0
    assert file_source.fetch_rows() == build_rows([1, 2, 3, 4])


def test_backfill_restores_the_count_of_equal_rows(file_source: FileSource) -> None:
    file_source.put("in/a.csv", "id,note\n1,\n1,\n")
    file_source.put("in/b.csv", "id,note\n1,\n")
    file_source.load("in/")
    file_source.target.execute("delete from orders where ctid = (select min(ctid) from orders)")

    file_source.load("in/", "--backfill")

    assert file_source.fetch_rows() == [(1, None)] * 3


@all_stores
def test_backfill_reads_the_archive_and_moves_only_new_files(file_source: FileSource) -> None:
    file_source.keys["archive"] = "done"
    # The second file gets a suffix in the archive, so the glob no longer matches its name.
    for ids in ([1, 2], [3, 4]):
        file_source.put("in/a.csv", build_csv(ids))
        file_source.load("in/?.csv")
    archived_names = file_source.file_store.list_names()
    file_source.target.execute("delete from orders where id in (2, 4)")
    file_source.put("in/b.csv", build_csv([5]))

    file_source.load("in/?.csv", "--backfill")

    assert file_source.fetch_ids() == [1, 2, 3, 4, 5]
    assert file_source.file_store.list_names() == [*archived_names, "done/b.csv"]


def test_backfill_skips_another_entrys_files_in_a_shared_archive(file_source: FileSource) -> None:
    file_source.keys["archive"] = "done"
    file_source.put("in/orders_1.csv", build_csv([1]))
    file_source.put("done/returns_1.csv", build_csv([99]))
    file_source.load("in/orders_*.csv")
    file_source.load("in/orders_*.csv", "--backfill")
    assert file_source.fetch_ids() == [1]


def test_backfill_from_the_archive_keeps_file_and_directory_columns(file_source: FileSource) -> None:
    file_source.keys |= {"archive": "done", "audit_columns": ["_file", "_loaded_at"]}
    file_source.put("in/shop=7/a.csv", build_csv([1, 2]))
    file_source.load("in/")
    file_source.target.execute("delete from orders where id = 2")

    file_source.load("in/", "--backfill")

    assert file_source.fetch_rows(columns="id, shop") == [(1, 7), (2, 7)]


def test_backfill_fills_a_previously_excluded_column(file_source: FileSource) -> None:
    file_source.put("in/a.csv", build_csv([1, 2]))
    file_source.load("in/", select=["id"])
    file_source.load("in/", "--backfill")
    assert file_source.fetch_rows() == build_rows([1, 2])


def test_backfill_accepts_a_loaded_file_that_has_grown(file_source: FileSource) -> None:
    file_source.put("in/a.csv", build_csv([1]))
    file_source.load("in/")
    file_source.put("in/a.csv", build_csv([1, 2]))
    file_source.load_expecting_error("in/", "in/a.csv", "--backfill")

    file_source.load("in/", "--backfill")

    assert file_source.load("in/")["rows"] == 0
    assert file_source.fetch_ids() == [1, 2]


@pytest.mark.parametrize("keys", [{}, {"archive": "done"}], ids=["tracked", "archived"])
def test_backfill_loads_rejected_rows_after_the_constraint_is_dropped(file_source: FileSource, keys: dict) -> None:
    file_source.keys |= keys | {"max_rejects": 5}
    file_source.target.execute("create table orders (id int constraint not_two check (id <> 2), note text)")
    file_source.put("in/a.csv", build_csv([1, 2]) + "x3,invalid id\n")
    assert file_source.load("in/")["rejected"] == 2
    file_source.target.execute("alter table orders drop constraint not_two")

    report = file_source.load("in/", "--backfill")

    assert (report["rows"], report["rejected"]) == (1, 1)
    assert file_source.fetch_rows() == build_rows([1, 2])
    (reject,) = read_rejects(file_source)
    assert_contains(reject, "x3")


def test_a_changed_where_fails_until_a_backfill(file_source: FileSource) -> None:
    file_source.put("in/a.csv", build_csv([1, 2, 3]))
    file_source.load("in/", where="id > 2")
    file_source.keys["where"] = "id > 1"
    file_source.load_expecting_error("in/", "where", "--backfill")

    file_source.load("in/", "--backfill")

    assert file_source.load("in/")["rows"] == 0
    assert file_source.fetch_ids() == [2, 3]


def test_a_removed_where_requires_a_backfill(file_source: FileSource) -> None:
    file_source.put("in/a.csv", build_csv([1, 2]))
    file_source.load("in/", where="id > 1")
    file_source.load_expecting_error("in/", "where", "--backfill")


@pytest.mark.parametrize("mode", ["merge", "delete_insert"])
def test_backfill_of_an_archive_is_refused_in_other_modes(file_source: FileSource, mode: str) -> None:
    """Replaying the archive would undo later corrections."""
    file_source.keys = {"mode": mode, "key": "id", "archive": "done"}
    file_source.put("in/a.csv", build_csv([1]))
    file_source.load("in/")
    file_source.put("in/b.csv", build_csv([2]))

    assert_table_failed(file_source.run("in/", "--backfill"), "--backfill", "archive")

    assert (file_source.fetch_ids(), file_source.file_store.list_names("in/")) == ([1], ["in/b.csv"])


def test_repair_writes_only_the_rows_that_differ(file_source: FileSource) -> None:
    file_source.keys = {"mode": "merge", "key": "id"}
    file_source.put("a.csv", build_csv(range(10)))
    file_source.load("a.csv")
    file_source.target.execute("update orders set note = 'changed' where id = 3; delete from orders where id = 7")

    assert file_source.call("verify", "a.csv", "--repair").expect().table["rows"] == 2

    assert file_source.fetch_rows() == build_rows(range(10))


def test_repair_of_an_append_adds_the_missing_row(file_source: FileSource) -> None:
    file_source.put("in/a.csv", build_csv(range(10)))
    file_source.load("in/")
    file_source.target.execute("delete from orders where id = 7")

    assert file_source.call("verify", "in/", "--repair").expect().table["rows"] == 1

    assert file_source.load("in/")["rows"] == 0
    assert file_source.fetch_rows() == build_rows(range(10))


def test_verify_counts_a_malformed_row_as_missing(file_source: FileSource) -> None:
    file_source.keys = {"columns": {"id": "integer", "note": "text"}, "max_rejects": 1}
    file_source.put("a.csv", build_csv([1, 2]) + "3,one,too many\n")
    file_source.load("a.csv")
    detail = file_source.call("verify", "a.csv").expect(1).table["detail"]
    assert (detail["source_rows"], detail["target_rows"]) == (3, 2)
