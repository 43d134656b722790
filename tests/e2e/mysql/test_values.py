"""MySQL values that the target cannot represent, and other edge cases."""

from datetime import date, datetime
from hashlib import md5

import pytest

from e2e.mysql.orders_job import MySqlOrdersJob, mark_slow_after, on_both_targets, on_greenplum
from harness.assertions import assert_contains


@on_both_targets
def test_zero_dates_become_null_and_are_counted(orders_job: MySqlOrdersJob) -> None:
    orders_job.create("id int primary key, at datetime not null, day date not null, stamp timestamp null", [])
    orders_job.source.execute("""
        insert into orders select 1, 0, 0, 0;
        insert into orders select 2, 0, '2024-01-02', null;
        insert into orders select n, 0, 0, 0 from (select 3 n union select 4) more;
        insert into orders select 5, '2024-01-05', '2024-01-05', null
    """)

    report = orders_job.load()

    assert orders_job.target.fetch_rows("select * from orders order by id") == [
        (1, None, None, None),
        (2, None, date(2024, 1, 2), None),
        (3, None, None, None),
        (4, None, None, None),
        (5, datetime(2024, 1, 5), date(2024, 1, 5), None),
    ]
    counts = ['4 zero dates in "at"', '3 zero dates in "day"', '3 zero dates in "stamp"']
    assert_contains(" ".join(report["notes"]), *counts)
    orders_job.call("verify").expect()


@pytest.mark.parametrize("value", mark_slow_after(["2024-00-10", "2024-02-00", "2023-02-30"]))
@pytest.mark.parametrize("type_name", mark_slow_after(["date", "datetime"]))
def test_a_date_that_does_not_exist_is_refused(orders_job: MySqlOrdersJob, type_name: str, value: str) -> None:
    orders_job.create(f"id int primary key, day {type_name}", [(1, "2024-01-01")])
    orders_job.source.execute("set sql_mode = 'ALLOW_INVALID_DATES'; insert into orders values (2, %s)", [value])

    assert_contains(orders_job.load_expecting_error(), '"day"', "id=2", value)

    assert orders_job.load(max_rejects=1)["rejected"] == 1
    assert orders_job.fetch_ids() == [1]


def test_the_empty_string_of_an_invalid_enum_is_preserved(orders_job: MySqlOrdersJob) -> None:
    orders_job.create("id int primary key, mood enum('glad')", [(1, "glad"), (2, None)])
    orders_job.source.execute("set sql_mode = ''; insert into orders values (3, 'sad')")

    orders_job.load()

    assert orders_job.target.fetch_column("select mood from orders order by id") == ["glad", None, ""]


@on_greenplum
@pytest.mark.parametrize("load_path", mark_slow_after(["native", "segments", "copy"]))
def test_a_nul_character_is_refused_until_it_is_replaced(orders_job: MySqlOrdersJob, load_path: str) -> None:
    rows = [(1, "fine", b"\0"), (2, "\0a\0\0b", b"\0")]
    orders_job.create("id int primary key, note text, raw blob", rows, load_path=load_path)

    assert_contains(orders_job.load_expecting_error(), '"note"', "id=2", "replace_nul")

    for replacement, expected in [("", "ab"), ("\\0", "\\0a\\0\\0b")]:
        orders_job.load(replace_nul=replacement)
        assert sorted(orders_job.fetch_target_rows()) == [rows[0], (2, expected, b"\0")]


@on_greenplum
@pytest.mark.parametrize("megabytes", [5, pytest.param(20, marks=pytest.mark.slow)])
def test_large_values(orders_job: MySqlOrdersJob, megabytes: int) -> None:
    """Past 16 MB, the protocol sends a row in several packets."""
    orders_job.create("id int primary key, note longtext, raw longblob", [(1, "small", b"")])
    repeats = megabytes * 250_000
    orders_job.source.execute(
        f"insert into orders values (2, repeat('я\\n\\\\', {repeats}), repeat(x'005cff0a', {repeats}))"
    )

    orders_job.load(load_path="segments")

    # Current MySQL has no `md5`.
    source_rows = orders_job.source.fetch_rows("select note, raw from orders order by id")
    expected = [(md5(note.encode()).hexdigest(), md5(raw).hexdigest()) for note, raw in source_rows]
    assert orders_job.target.fetch_rows("select md5(note), md5(raw) from orders order by id") == expected


def test_generated_and_invisible_columns(orders_job: MySqlOrdersJob) -> None:
    orders_job.create("id int primary key, twice int as (id * 2) virtual, hidden int invisible default 7", [])
    orders_job.source.execute("insert into orders (id) values (4)")

    orders_job.load()
    assert orders_job.target.fetch_rows("select id, twice from orders") == [(4, 8)]

    orders_job.load(select=["id", "hidden"], into=orders_job.target.qualify_table("chosen"))
    assert orders_job.target.fetch_rows("select * from chosen") == [(4, 7)]
