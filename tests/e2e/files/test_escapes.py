"""Backslash escapes as PostgreSQL, MySQL and Spark write them, and delimiters of several bytes."""

import pytest

from e2e.files.batch import Batch, File
from e2e.files.file_source import FileSource

ESCAPE = {"escape": "\\"}
COPY_TEXT = "id\tv\n1\ta\\tb\n2\tC:\\\\temp\n3\t\\N\n"
SPARK_CSV = 'id,v\n1,"ООО \\"Вектор\\""\n2,"a,\\\\"\n3,""\n4,\n'
HEADERLESS = {"header": False, "columns": {"id": "integer", "v": "text"}}

# Case name to (file, expected values of column `v`).
LOADED = {
    "copy_text": (File(COPY_TEXT, ESCAPE, "a.tsv"), ["a\tb", "C:\\temp", None]),
    "control_characters": (File("id\tv\n1\t\\n\\r\\b\\f\\v\\Z\n", ESCAPE), ["\n\r\b\f\v\x1a"]),
    "nul": (File("id\tv\n1\ta\\0b\n", ESCAPE | {"replace_nul": "?"}), ["a?b"]),
    "escaped_null_marker": (File("id\tv\n1\t\\\\N\n", ESCAPE), ["\\N"]),
    "quotes_in_copy_text": (File('id\tv\n1\t"a\n2\t"b"\n', ESCAPE), ['"a', '"b"']),
    "escaped_comma": (File("id,v\n1,a\\,b\n2,c\\\\\n", ESCAPE | {"quote": ""}), ["a,b", "c\\"]),
    "spark": (File(SPARK_CSV, ESCAPE), ['ООО "Вектор"', "a,\\", "", None]),
    # Spark quotes only the values that need it, and leaves the others unescaped.
    "spark_unquoted_backslash": (File("id,v\n1,C:\\temp\\new\n", ESCAPE), ["C:\\temp\\new"]),
    "outfile": (
        File("1\ta\\\tb\n2\tc\\\nd\n3\t\\N\n4\te\\\\\n", ESCAPE | HEADERLESS, "a.txt"),
        ["a\tb", "c\nd", None, "e\\"],
    ),
    "outfile_enclosed": (
        File('1,"a \\"b\\", c"\n2,\\N\n3,"\\\\N"\n4,"d\\\ne"\n', ESCAPE | HEADERLESS),
        ['a "b", c', None, "\\N", "d\ne"],
    ),
    "literal_backslashes": (File(COPY_TEXT, {"escape": ""}, "a.tsv"), ["a\\tb", "C:\\\\temp", "\\N"]),
    "windows_paths": (
        File('id,v\n1,C:\\temp\\new\n2,"D:\\a,b\\"\n3,\\\\server\\share\n'),
        ["C:\\temp\\new", "D:\\a,b\\", "\\\\server\\share"],
    ),
    "windows_paths_with_tabs": (File("id\tv\n1\tC:\\Users\\new\n", name="a.tsv"), ["C:\\Users\\new"]),
    "two_semicolons": (File('id;;v\n1;;a;b\n2;;"c;;d"\n3;;\n', {"delimiter": ";;"}), ["a;b", "c;;d", None]),
    "non_ascii_delimiter": (File("id¦v\n1¦Ц§\n", {"delimiter": "¦"}), ["Ц§"]),
    "eight_byte_delimiter": (File("id<-sep-->v\n1<-sep--><-sep\n", {"delimiter": "<-sep-->"}), ["<-sep"]),
    "long_delimiter_in_splits": (
        File("id~|~v\n" + "".join(f"{n}~|~a|{n}\n" for n in range(50)), {"delimiter": "~|~", "split_rows": 7}),
        [f"a|{n}" for n in range(50)],
    ),
    "escaped_line_breaks_in_splits": (
        File("id\tv\n" + "".join(f"{n}\ta\\\n9\\\tb\n" for n in range(50)), ESCAPE | {"split_rows": 7}),
        ["a\n9\tb"] * 50,
    ),
}
# Exceeds the 1 MiB sample used for layout detection.
LONG_PREFIX = "id\tv\n" + "".join(f"{n}\t{'.' * 1000}\n" for n in range(1500))
REFUSED = {
    "unstated_copy_text": File(COPY_TEXT, name="a.tsv"),
    "unstated_null_marker": File("id,v\n1,a\n2,\\N\n"),
    "unstated_tab_and_backslash": File("id\tv\n1\ta\\tb\n2\tC:\\\\temp\n", name="a.tsv"),
    "unstated_spark": File(SPARK_CSV),
    "unstated_spark_with_rejects": File(SPARK_CSV, {"max_rejects": 10}),
    "unstated_late_null_marker": File(LONG_PREFIX + "1500\t\\N\n", name="a.tsv"),
}
FILES = REFUSED | {case: file for case, (file, _) in LOADED.items()}


@pytest.mark.parametrize("case", LOADED)
def test_values_are_decoded(batch: Batch, case: str) -> None:
    assert batch.assert_loaded(case).fetch_text_values("v", case) == LOADED[case][1]


@pytest.mark.parametrize("case", REFUSED)
def test_the_error_names_escape(batch: Batch, case: str) -> None:
    batch.assert_failed(case, "`escape")


def test_the_output_of_copy_loads_back_unchanged(file_source: FileSource) -> None:
    values = ["a\tb\r\nc", "\\N", "\\", "\\.", '"', " padded ", "Тверь", "", None]
    file_source.target.execute("create table original (id int, v text); create table orders (like original)")
    with file_source.target.connect() as connection, connection.cursor() as cursor:
        cursor.executemany("insert into original values (%s, %s)", list(enumerate(values)))
        with cursor.copy("copy original to stdout") as output:
            file_source.put("a.txt", b"".join(output))

    file_source.load("a.txt", header=False, **ESCAPE)

    assert file_source.fetch_text_values("v") == values
