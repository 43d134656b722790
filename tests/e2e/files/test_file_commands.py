"""`discover`, `plan` and `verify` with files as the source."""

import pytest

from e2e.files.file_source import WRITERS, FileSource, build_csv
from e2e.files.stores import all_stores
from harness.assertions import assert_contains


@all_stores
def test_discover_prints_a_job_that_runs(file_source: FileSource) -> None:
    file_source.put("orders/a.csv", "ID;Zip: code;Сумма\n1;007;1,50\n")
    discovered_job = (
        file_source.tailrace.call("discover", "source", "--files", "orders/*.csv", "--target", "dwh").expect().stdout
    )
    assert_contains(discovered_job, "orders/*.csv", "columns", "bigint", "text", "numeric")
    file_source.tailrace.connections["dwh"] = (
        f"{file_source.target.url}?options=-csearch_path%3D{file_source.target.schema}"
    )

    file_source.tailrace.run(discovered_job).expect()

    assert [tuple(map(str, row)) for row in file_source.fetch_rows()] == [("1", "007", "1.50")]


def test_plan_shows_the_table_and_writes_nothing(file_source: FileSource) -> None:
    text = build_csv(range(1000, 5000))
    file_source.put("in/a.csv", text)
    detail = file_source.call("plan", "in/*.csv", split_rows=1000).expect().table["detail"]
    assert_contains(str(detail["ddl"]), "bigint", "note")
    assert detail["splits"] == pytest.approx(4, abs=1)
    assert detail["expected_rows"] == pytest.approx(4000, rel=0.1)
    assert (file_source.target.list_tables(), file_source.file_store.list_names()) == ([], ["in/a.csv"])


@pytest.mark.parametrize("file_format", WRITERS)
def test_verify_detects_a_changed_value(file_source: FileSource, file_format: str) -> None:
    file_source.keys = {"mode": "append"}
    for part in range(2):
        file_source.put(f"in/{part}.{file_format}", WRITERS[file_format](range(part * 50, part * 50 + 50)))
        file_source.load("in/")
    detail = file_source.call("verify", "in/").expect().table["detail"]
    assert (detail["source_rows"], detail["target_rows"]) == (100, 100)

    file_source.target.execute("update orders set note = 'other' where id = 7")

    detail = file_source.call("verify", "in/").expect(1).table["detail"]
    assert (detail["source_rows"], detail["target_rows"]) == (100, 100)


def test_verify_compares_parsed_values_and_not_their_text(file_source: FileSource) -> None:
    file_source.target.execute(
        "create table orders (id int, total numeric(8,2), day date, paid boolean, seen timestamptz)"
    )
    file_source.put("a.csv", "id;total;day;paid;seen\n1;1 234,5;31.01.2024;TRUE;2024-01-01T03:00:00+03:00\n")
    file_source.load("a.csv")
    file_source.call("verify", "a.csv").expect()
