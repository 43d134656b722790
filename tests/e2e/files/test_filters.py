"""For every format, `select` and `where` return the same result as PostgreSQL does on the unfiltered table."""

import json
from datetime import date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from e2e.files.batch import Batch, File
from e2e.files.file_source import FileSource, build_csv
from harness.assertions import assert_contains
from harness.file_formats import encode_parquet

NAMES = ["Zoe", "adam", "it's", "Яна", "é", None]
ROWS = [
    {
        "id": n,
        "total": None if n % 7 == 0 or n >= 50 else Decimal(n - 20) / 4,
        "day": date(2024, 1, 1) + timedelta(n),
        "seen": datetime(2024, 1, 1) + timedelta(hours=n),
        "name": NAMES[n // 10],
        "paid": n < 15,
    }
    for n in range(60)
]
CONTENTS = {
    "csv": "\n".join(",".join("" if v is None else str(v) for v in row) for row in [ROWS[0], *map(dict.values, ROWS)]),
    "jsonl": "\n".join(json.dumps(row, default=lambda v: float(v) if type(v) is Decimal else str(v)) for row in ROWS),
    "parquet": encode_parquet(pa.Table.from_pylist(ROWS), row_group_size=10),
}
FILTERS = [
    "id = 10",
    "id > 9 AND id <= 20",
    "id < 9.5",
    "id > 1000",
    "id in (0, 29, 59)",
    "total <> 0.50",
    "total between -1.25 and 2 and paid = false",
    "total >= 2.251",
    "total is null",
    "name IS NOT NULL and \"day\" >= '2024-02-09'",
    "seen < '2024-01-02'",
    "name > 'a'",
    "name <> 'adam'",
    "name in ('it''s', 'Яна')",
]
FILES = {
    "whole": File(CONTENTS["parquet"], name="a.parquet"),
    **{
        f"{file_format}_{index}": File(
            content, {"where": where, "select": ["name", "id"], "mode": "replace"}, f"a.{file_format}"
        )
        for file_format, content in CONTENTS.items()
        for index, where in enumerate(FILTERS)
    },
}


@pytest.fixture(scope="module")
def batch(batch: Batch) -> Batch:
    batch.assert_loaded("whole").target.execute('alter table whole alter name type text collate "C"')
    return batch


@pytest.mark.parametrize("file_format", CONTENTS)
@pytest.mark.parametrize("where", FILTERS)
def test_where(batch: Batch, file_format: str, where: str) -> None:
    table = f"{file_format}_{FILTERS.index(where)}"
    target = batch.assert_loaded(table).target
    expected = target.fetch_rows(f"select name, id from whole where {where} order by id")
    assert target.fetch_rows(f"select * from {table} order by id") == expected


@pytest.mark.parametrize(
    ("keys", "fragment"),
    [
        ({"where": "id = 1 or id = 2"}, "where"),
        ({"where": "lower(note) = 'a'"}, "where"),
        ({"where": "missing = 1"}, "missing"),
        ({"where": "id = 'abc'"}, "abc"),
        ({"select": ["id", "missing"]}, "missing"),
        ({"select": "id + 1 as next"}, "select"),
        ({"cursor": "id"}, "cursor"),
        ({"mode": "merge"}, "key"),
        ({"delimiter": "|" * 9}, "delimiter"),
        ({"encoding": "klingon"}, "klingon"),
    ],
    ids=str,
)
def test_unsupported_or_invalid_keys_are_refused(file_source: FileSource, keys: dict, fragment: str) -> None:
    file_source.put("a.csv", build_csv(range(3)))
    result = file_source.run("a.csv", **{"mode": "append", **keys})
    assert result.code in (1, 2), result
    assert_contains(result.stderr, fragment)
    assert file_source.target.list_tables() == []
