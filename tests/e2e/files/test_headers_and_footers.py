"""Headers, unit rows and footers are not loaded as data, and a data row is not parsed as a header."""

import pytest

from e2e.files.batch import Batch, File, build_file_set
from e2e.files.file_source import FileSource, build_csv, build_rows
from harness.file_formats import compress

COUNTRIES = "RU,Russia\nDE,Germany\n"
COUNTRY_COLUMNS = "code text, name text"
COUNTRY_ROWS = [("DE", "Germany"), ("RU", "Russia")]
HEADER = "id;name;amount\n"
BODY = "1;a;5\n2;b;6\n"
ROWS = [(1, "a", 5), (2, "b", 6)]
TOTALS = f"{HEADER}{BODY}Итого;;11\n"
UNITS = f"{HEADER}№;;руб.\n{BODY}"
COLUMNS = {"id": "integer", "name": "text", "amount": "integer"}
# Exceeds the 1 MiB sample used for layout detection.
LONG_NOTE = "." * 1000
LONG_IDS = range(1500)
LONG_TOTALS = build_csv(LONG_IDS, LONG_NOTE) + "Total,\n"

# Case name to (file, job key expected in the error).
REFUSED = {
    "no_names": (File(COUNTRIES, existing_columns=COUNTRY_COLUMNS), "header"),
    "no_names_one_column": (File("Russia\nGermany\n", existing_columns="name text"), "header"),
    "no_names_in_a_later_file": (
        build_file_set({"a.csv": "code,name\nFR,France\n", "b.csv": COUNTRIES}, existing_columns=COUNTRY_COLUMNS),
        "header",
    ),
    "totals": (File(TOTALS), "skip_footer"),
    "totals_in_english": (File(f"{HEADER}{BODY}Grand total:;;11\n"), "skip_footer"),
    "totals_in_second_column": (File(f"{HEADER}{BODY};ВСЕГО;11\n"), "skip_footer"),
    "totals_without_label": (File(f"{HEADER}{BODY};;11\n"), "skip_footer"),
    "totals_in_text_column": (File("name;amount\na;5\nb;6\nИтого;11\n"), "skip_footer"),
    "totals_before_blank_lines": (File(f"{TOTALS}\n;;\n"), "skip_footer"),
    "totals_into_text": (File(TOTALS, existing_columns="id text, name text, amount int"), "skip_footer"),
    "totals_compressed": (File(compress(TOTALS, "gzip"), name="a.csv.gz"), "skip_footer"),
    "totals_of_a_long_file": (File(LONG_TOTALS, {"split_rows": 500}), "skip_footer"),
    "units": (File(UNITS), "skip_rows"),
    "units_in_brackets": (File("time,speed\n[s],[m/s]\n1,2.5\n2,3.5\n"), "skip_rows"),
    "units_of_one_column": (File(f"{HEADER};;kg\n{BODY}"), "skip_rows"),
}

# Case name to (file, expected rows).
LOADED = {
    "stated_no_header": (File(COUNTRIES, {"header": False}, existing_columns=COUNTRY_COLUMNS), COUNTRY_ROWS),
    "one_known_name": (File("code,city\nRU,Tver\n", existing_columns=COUNTRY_COLUMNS), [("RU", None, "Tver")]),
    "footer": (File(TOTALS, {"skip_footer": 1}), ROWS),
    "footer_without_line_break": (File(TOTALS.rstrip(), {"skip_footer": 1}), ROWS),
    "footer_with_blank_lines": (File(f"{TOTALS}\nSigned: Ivanov\n\n".replace("\n", "\r\n"), {"skip_footer": 2}), ROWS),
    "footer_compressed": (File(compress(TOTALS, "gzip"), {"skip_footer": 1}, "a.csv.gz"), ROWS),
    "footer_utf16": (File(TOTALS.encode("utf-16"), {"skip_footer": 1}), ROWS),
    "footer_of_each_file": (build_file_set({"a.csv": TOTALS, "b.csv": TOTALS}, {"skip_footer": 1}), sorted(ROWS * 2)),
    "footer_alone": (File(f"{HEADER}Итого;;0\n", {"skip_footer": 1, "columns": COLUMNS}), []),
    "footer_of_a_long_file": (
        File(LONG_TOTALS, {"skip_footer": 1, "split_rows": 500}),
        build_rows(LONG_IDS, LONG_NOTE),
    ),
    "footer_over_several_splits": (
        File(build_csv(range(40)), {"skip_footer": 10, "split_rows": 3}),
        build_rows(range(30)),
    ),
    "totals_as_data": (File(TOTALS, {"skip_footer": 0}), [("1", "a", 5), ("2", "b", 6), ("Итого", None, 11)]),
    "units_skipped": (File(UNITS, {"header": False, "skip_rows": 2, "columns": COLUMNS}), ROWS),
    "units_as_data": (
        File(f"{HEADER}No;;kg\n{BODY}", {"skip_rows": 0}),
        [("1", "a", "5"), ("2", "b", "6"), ("No", None, "kg")],
    ),
    "company_named_total": (File(f"{HEADER}{BODY}3;Total;7\n"), [*ROWS, (3, "Total", 7)]),
    "name_starting_with_total": (File("name,amount\nBP,5\nTotalEnergies,7\n"), [("BP", 5), ("TotalEnergies", 7)]),
    "amount_equal_to_the_sum": (File(f"{HEADER}{BODY}3;c;11\n"), [*ROWS, (3, "c", 11)]),
    "placeholder_in_first_row": (
        File(f"{HEADER}0;z;n/a\n{BODY}"),
        [(0, "z", "n/a"), (1, "a", "5"), (2, "b", "6")],
    ),
}
FILES = {case: file for case, (file, _) in (REFUSED | LOADED).items()}


@pytest.mark.parametrize("case", REFUSED)
def test_the_error_names_the_key(batch: Batch, case: str) -> None:
    batch.assert_failed(case, f"`{REFUSED[case][1]}")


@pytest.mark.parametrize("case", LOADED)
def test_only_data_rows_are_loaded(batch: Batch, case: str) -> None:
    assert batch.read_rows(case) == LOADED[case][1]


def test_a_headerless_file_adds_no_columns(batch: Batch) -> None:
    assert list(batch.file_source.get_column_types("no_names")) == ["code", "name"]


def test_plan_refuses_a_row_of_totals(file_source: FileSource) -> None:
    file_source.put("a.csv", TOTALS)
    assert "skip_footer" in file_source.call("plan", "a.csv").expect(1).table["error"]
