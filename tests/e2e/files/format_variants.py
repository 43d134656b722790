"""One small table, serialized in many CSV and JSON variants."""

import json
import re
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal

from e2e.files.batch import File

HEADER = ["id", "customer_name", "total", "day", "paid", "seen_at"]
ROWS = [
    (1, "Иван Петров", Decimal("1234.5"), date(2024, 1, 31), True, datetime(2024, 1, 31, 9, 5)),
    (2, 'ООО "Ромашка"', Decimal("-7.25"), date(2024, 2, 1), False, datetime(2024, 2, 1, 23, 59, 59)),
    (3, "Smith, John; Jr", Decimal("1234567.89"), date(2023, 12, 25), True, datetime(2023, 12, 25)),
    (4, "two\nlines", Decimal("0.5"), date(2024, 3, 4), False, datetime(2024, 3, 4, 12, 30)),
    (5, None, None, None, None, None),
]
TYPES = dict(zip(HEADER, ["bigint", "text", "numeric", "date", "boolean", "timestamp without time zone"], strict=True))
CONFIGURED_COLUMNS = {"columns": TYPES}


def format_csv(
    delimiter: str = ",",
    line_terminator: str = "\n",
    header: list[str] = HEADER,
    format_number: Callable[[Decimal], str] = str,
    date_format: str = "%Y-%m-%d",
    time_format: str = " %H:%M:%S",
    boolean_literals: tuple[str, str] = ("false", "true"),
    transform_row: Callable[[list[str]], list[str]] = list,
    quote_all: bool = False,
) -> str:
    formatters = {
        Decimal: format_number,
        date: lambda v: v.strftime(date_format),
        datetime: lambda v: v.strftime(date_format + time_format),
    }
    formatters |= {bool: boolean_literals.__getitem__, type(None): lambda _: ""}

    def quote_field(text: str) -> str:
        needs_quotes = any(token in text for token in (delimiter, '"', "\n"))
        return '"' + text.replace('"', '""') + '"' if needs_quotes or (quote_all and text) else text

    rows = (transform_row([formatters.get(type(v), str)(v) for v in row]) for row in [header, *ROWS] if row)
    return "".join(delimiter.join(map(quote_field, row)) + line_terminator for row in rows)


def build_number_formatter(thousands_separator: str, decimal_separator: str) -> Callable[[Decimal], str]:
    return lambda value: f"{value:,}".translate({ord(","): thousands_separator, ord("."): decimal_separator})


def insert_before_row_3(text: str, line: str) -> str:
    return re.sub(r"(?m)^(?=3\W)", line, text, count=1)


BASELINE_CSV = format_csv()
RUSSIAN_EXCEL = format_csv(
    ";",
    "\r\n",
    format_number=build_number_formatter("\u00a0", ","),
    date_format="%d.%m.%Y",
    boolean_literals=("FALSE", "TRUE"),
)

# Each file must load with the rows in ROWS and the column types in TYPES.
EQUIVALENT_CSV = {
    "clean": File(BASELINE_CSV),
    "semicolons": File(format_csv(";")),
    "tabs": File(format_csv("\t")),
    "named_tsv": File(format_csv("\t"), name="data.tsv"),
    "pipes": File(format_csv("|"), name="data.psv"),
    "stated_delimiter": File(format_csv("^"), {"delimiter": "^"}),
    "space_after_each_comma": File(format_csv(", ")),
    "stated_quote": File(BASELINE_CSV.replace('"', "'").replace("''", '"'), {"quote": "'"}),
    "stated_null": File(BASELINE_CSV.replace("5,,,,,", "5" + r",\N" * 5), {"null_text": r"\N"}),
    "stated_format": File(BASELINE_CSV, {"format": "csv"}, "data.export"),
    "extension_in_capitals": File(BASELINE_CSV, name="DATA.CSV"),
    "awkward_path": File(BASELINE_CSV, name="Отчёт за май (1)/50% #1.csv"),
    "crlf": File(format_csv(line_terminator="\r\n")),
    "cr": File(format_csv(line_terminator="\r")),
    "mixed_line_ends": File(format_csv(line_terminator="\r\n").replace("\r\n", "\n", 2)),
    "no_final_newline": File(BASELINE_CSV.rstrip("\n")),
    "bom": File("\ufeff" + BASELINE_CSV),
    "bom_before_a_quote": File('\ufeff"id"' + BASELINE_CSV[2:]),
    "utf16_le": File(("\ufeff" + format_csv("\t", "\r\n")).encode("utf-16-le")),
    "utf16_be": File(("\ufeff" + BASELINE_CSV).encode("utf-16-be")),
    "stated_encoding": File(BASELINE_CSV.encode("cp1251"), {"encoding": "windows-1251"}),
    "blank_rows": File("\n" + insert_before_row_3(BASELINE_CSV, "\n") + "\n\n"),
    "row_of_spaces": File(insert_before_row_3(BASELINE_CSV, "   \n")),
    "rows_of_delimiters": File(insert_before_row_3(BASELINE_CSV, ",,,,,\n") + ",,,,,\n" * 2),
    "trailing_delimiter": File(format_csv(line_terminator=",\n")),
    "trailing_delimiter_below_the_header": File(format_csv(line_terminator=",\n").replace(",\n", "\n", 1)),
    "title": File("Orders of May\n\n" + BASELINE_CSV),
    "padded_title": File("Orders of May,,,,,\n,,,,,\n" + BASELINE_CSV),
    "export_details": File("Report:;Orders\nMade:;2024-06-01\n\n" + format_csv(";")),
    "stated_skip_rows": File("a,b,c,d,e,f\n" + BASELINE_CSV, {"skip_rows": 1}),
    "separator_line": File("sep=;\r\n" + format_csv(";", "\r\n")),
    "header_in_capitals": File(format_csv(header=[name.upper() for name in HEADER])),
    "header_with_spaces": File(format_csv(header=[f" {name} " for name in HEADER])),
    "header_in_words": File(format_csv(header=[name.replace("_", " ").title() for name in HEADER]), CONFIGURED_COLUMNS),
    "header_in_camel_case": File(
        format_csv(header=[name.title().replace("_", "") for name in HEADER]), CONFIGURED_COLUMNS
    ),
    "no_header": File(format_csv(header=[]), {"header": False, **CONFIGURED_COLUMNS}),
    "columns_reversed": File(format_csv(transform_row=lambda row: row[::-1]), CONFIGURED_COLUMNS),
    "one_more_column": File(format_csv(transform_row=lambda row: [*row, "remark"]), CONFIGURED_COLUMNS),
    "all_quoted": File(format_csv(quote_all=True)),
    "decimal_comma": File(format_csv(";", format_number=build_number_formatter("", ","))),
    "quoted_decimal_comma": File(format_csv(format_number=build_number_formatter("", ",")), {"decimal": ","}),
    "grouped_by_spaces": File(format_csv(";", format_number=build_number_formatter(" ", ","))),
    "grouped_by_points": File(format_csv(";", format_number=build_number_formatter(".", ",")), {"decimal": ","}),
    "grouped_by_commas": File(format_csv(format_number=build_number_formatter(",", ".")), {"decimal": "."}),
    "dates_with_dots": File(format_csv(date_format="%d.%m.%Y")),
    "dates_with_slashes": File(format_csv(date_format="%d/%m/%Y")),
    "dates_with_slashes_into_stated_columns": File(format_csv(date_format="%d/%m/%Y"), CONFIGURED_COLUMNS),
    "american_dates": File(format_csv(date_format="%m/%d/%Y", time_format=" %I:%M:%S %p")),
    "stated_date_format": File(format_csv(date_format="%m/%d/%Y"), {"date_format": "%m/%d/%Y"}),
    "t_before_the_time": File(format_csv(time_format="T%H:%M:%S")),
    "booleans_in_capitals": File(format_csv(boolean_literals=("FALSE", "TRUE"))),
    "russian_excel": File(RUSSIAN_EXCEL.encode("cp1251"), {"encoding": "windows-1251"}),
    "russian_excel_into_stated_columns": File("\ufeff" + RUSSIAN_EXCEL, CONFIGURED_COLUMNS),
}

# Case name to (file, expected error fragments).
INVALID_CSV = {
    "not_utf8": (File(BASELINE_CSV.encode("cp1251")), ["data.csv", "`encoding"]),
    "utf16_without_bom": (File(BASELINE_CSV.encode("utf-16-le")), ["data.csv", "`encoding"]),
    "days_or_months": (
        File("id,day\n1,01/02/2024\n", existing_columns="id int, day date"),
        ["01/02/2024", "date_format"],
    ),
    "thousands_or_decimals": (
        File('id,total\n1,"1,234"\n', existing_columns="id int, total numeric"),
        ["1,234", "decimal"],
    ),
    "commas_in_both_roles": (File(format_csv(format_number=build_number_formatter("", ","))), ["total", "`decimal"]),
    "two_delimiters": (File("a,b;c\n1,2;3\n4,5;6\n"), ["data.csv", "delimiter"]),
    "short_row": (File(BASELINE_CSV + "6,cut short\n"), ["data.csv", "line 8"]),
    "long_row": (
        File(insert_before_row_3(BASELINE_CSV, "9,a,b,1,2024-01-01,true,2024-01-01\n")),
        ["data.csv", "line 4"],
    ),
    "open_quote": (File(BASELINE_CSV + '6,"cut short,1,2024-01-01,true,\n'), ["data.csv", "quote"]),
    "totals_row": (File(BASELINE_CSV + "Total,,1235795.64,,,\n", CONFIGURED_COLUMNS), ["Total", "`skip_footer"]),
    "spreadsheet_error": (File(BASELINE_CSV.replace("-7.25", "#DIV/0!"), CONFIGURED_COLUMNS), ["#DIV/0!", "total"]),
    "accountants_minus": (File(BASELINE_CSV.replace("-7.25", "(7.25)"), CONFIGURED_COLUMNS), ["(7.25)", "total"]),
    "currency_signs": (File(format_csv(format_number="${}".format), CONFIGURED_COLUMNS), ["$1234.5", "total"]),
    "serial_dates": (File("id,day\n1,45322\n", existing_columns="id int, day date"), ["45322", "day"]),
    "lacks_a_column": (
        File(format_csv(transform_row=lambda row: row[:-1]), CONFIGURED_COLUMNS),
        ["data.csv", "seen_at"],
    ),
    "header_was_expected": (File(format_csv(header=[]), CONFIGURED_COLUMNS), ["data.csv", "header"]),
    "name_used_twice": (File("id,total,Total\n1,2,3\n"), ["data.csv", "total"]),
    "unknown_extension": (File(BASELINE_CSV, name="data.export"), ["format"]),
    "workbook": (File(b"PK\x03\x04\x14\x00\x06\x00\x08\x00\x00\x00!\x00\xff\xfe[Content_Types].xml"), ["data.csv"]),
}


def encode_json_objects(names: list[str] = HEADER, **options: object) -> list[str]:
    def to_json_value(value: object) -> object:
        return float(value) if isinstance(value, Decimal) else value.isoformat()

    options = {"ensure_ascii": False, "default": to_json_value, **options}
    return [json.dumps(dict(zip(names, row, strict=True)), **options) for row in ROWS]


JSON_LINES = "\n".join(encode_json_objects()) + "\n"
JSON_ARRAY = "[\n" + ",\n".join(encode_json_objects(indent=2)) + "\n]\n"


def build_json_file(content: str | bytes, keys: dict | None = None) -> File:
    return File(content, keys or {}, "data.json")


EQUIVALENT_JSON = {
    "json_lines": File(JSON_LINES, name="data.jsonl"),
    "named_ndjson": File(JSON_LINES, name="data.ndjson"),
    "json_stated_format": File(JSON_LINES, {"format": "jsonl"}, "data.txt"),
    "json_array": build_json_file(JSON_ARRAY),
    "json_array_on_one_line": build_json_file("[" + ",".join(encode_json_objects()) + "]"),
    "json_array_named_as_lines": File(JSON_ARRAY, name="data.jsonl"),
    "json_indented": build_json_file("\n".join(encode_json_objects(indent="\t"))),
    "json_run_together": build_json_file("".join(encode_json_objects())),
    "json_crlf": build_json_file(JSON_LINES.replace("\n", "\r\n")),
    "json_cr": build_json_file(JSON_LINES.replace("\n", "\r")),
    "json_bom": build_json_file("\ufeff" + JSON_LINES),
    "json_array_bom": build_json_file("\ufeff" + JSON_ARRAY),
    "json_utf16": build_json_file(JSON_ARRAY.encode("utf-16")),
    "json_stated_encoding": build_json_file(JSON_LINES.encode("cp1251"), {"encoding": "windows-1251"}),
    "json_blank_lines": build_json_file("\n" + " \n\n".join(encode_json_objects()) + "\n  \n"),
    "json_escapes": build_json_file("\n".join(encode_json_objects(ensure_ascii=True))),
    "json_keys_sorted": build_json_file("\n".join(encode_json_objects(sort_keys=True)), CONFIGURED_COLUMNS),
    "json_keys_in_camel_case": build_json_file(
        "\n".join(encode_json_objects([n.title().replace("_", "") for n in HEADER])), CONFIGURED_COLUMNS
    ),
    "json_keys_left_out": build_json_file("\n".join([*encode_json_objects()[:-1], '{"id": 5}'])),
    "json_numbers_as_text": build_json_file(
        re.sub(r'("(?:id|total)": )([-\d.]+)', r'\1"\2"', JSON_LINES), CONFIGURED_COLUMNS
    ),
}

INVALID_JSON = {
    "json_not_utf8": (build_json_file(JSON_LINES.encode("cp1251")), ["data.json", "`encoding"]),
    "json_cut_short": (build_json_file(JSON_LINES[:-20]), ["data.json"]),
    "json_array_not_closed": (build_json_file(JSON_ARRAY.rstrip("]\n")), ["data.json"]),
    "json_comment": (build_json_file("// exported\n" + JSON_LINES), ["data.json", "line 1"]),
    "json_bad_line": (build_json_file(JSON_LINES + "{'id': 6}\n"), ["data.json", "line 6"]),
    "json_wrapped": (build_json_file(f'{{"orders": {JSON_ARRAY}}}', CONFIGURED_COLUMNS), ["data.json", "orders"]),
    "json_not_objects": (build_json_file("[1, 2, 3]"), ["data.json", "object"]),
}
