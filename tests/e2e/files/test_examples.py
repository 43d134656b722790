"""Runs the file jobs in `examples/` unmodified."""

import subprocess
import sys
from collections.abc import Iterator
from datetime import date
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

from e2e.files.stores import s3_only
from harness import Schema, Tailrace
from harness.file_formats import read_with_pyarrow
from harness.file_store import FileStore
from harness.tailrace import REPOSITORY

EXAMPLES = REPOSITORY / "examples"
ORDERS_COLUMN_PARSERS = [int, int, str, Decimal, date.fromisoformat, str, str, int, str]


@pytest.fixture
def dwh(greenplum_target: Schema) -> Iterator[Schema]:
    yield greenplum_target
    greenplum_target.execute("drop schema if exists tpch, raw cascade")


@s3_only
def test_orders_from_s3_and_back_as_parquet(
    tailrace: Tailrace, file_store: FileStore, dwh: Schema, tmp_path: Path
) -> None:
    options = ["--scale-factor=0.01", "--tables=orders", f"--output-dir={tmp_path}", "--quiet"]
    subprocess.run([Path(sys.executable).with_name("tpchgen-cli"), "tbl", *options], check=True, timeout=120)
    text = (tmp_path / "orders.tbl").read_text()
    lines = (zip(ORDERS_COLUMN_PARSERS, line.split("|")[:-1], strict=True) for line in text.splitlines())
    expected = [tuple(parse(value) for parse, value in line) for line in lines]
    assert len(expected) == 15_000
    file_store.put("tpch/orders.tbl", text)
    tailrace.connections["lake"] = file_store.url

    tailrace.run(EXAMPLES / "orders-from-s3.yaml").expect()
    assert dwh.fetch_rows("select * from tpch.orders order by 1") == expected

    tailrace.run(EXAMPLES / "orders-to-parquet.yaml").expect()
    parts = [read_with_pyarrow(*file) for file in file_store.read_all("export/orders/part-").items()]
    assert sorted(tuple(row.values()) for row in pa.concat_tables(parts).to_pylist()) == expected


def test_daily_csv_files_are_loaded_and_archived(tailrace: Tailrace, file_store: FileStore, dwh: Schema) -> None:
    tailrace.connections["landing"] = file_store.url
    job = EXAMPLES / "daily-drop.yaml"
    file_store.put("incoming/sales_01.csv", "day,shop,amount\n2024-05-01,007,10.50\n2024-05-01,012,20\n")
    file_store.put("incoming/sales_02.csv", "day,shop,amount\n2024-05-02,007,30\n")
    tailrace.run(job).expect()
    assert tailrace.run(job).expect().table["rows"] == 0

    file_store.put("incoming/sales_01.csv", "day,shop,amount\n2024-05-01,007,99\n")
    file_store.put("incoming/sales_01_v2.csv", "\ufeffDay;Shop;Amount\r\n01.05.2024;007;1 010,50\r\n")
    tailrace.run(job).expect()

    assert dwh.fetch_rows("select * from raw.sales order by day") == [
        (date(2024, 5, 1), "007", Decimal("1010.50")),
        (date(2024, 5, 2), "007", Decimal("30.00")),
    ]
    assert (len(file_store.list_names("archive/")), file_store.list_names("incoming/")) == (4, [])
