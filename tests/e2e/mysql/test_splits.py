"""Key ranges cover each row exactly once, for any key type and sort order."""

import uuid
from datetime import date, datetime, timedelta
from decimal import Decimal
from random import Random

import pytest

from e2e.mysql.orders_job import MySqlOrdersJob, mark_slow_after, on_greenplum
from harness.assertions import assert_contains

ROW_COUNT, SPLIT_ROWS = 600, 100
_RANDOM = Random(1)
_START = datetime(2024, 1, 1)


def build_text_keys(*prefixes: str) -> list[str]:
    return [f"{prefix}{n}" for prefix in prefixes for n in range(ROW_COUNT // len(prefixes))]


# For each type, the server's sort order differs from text or byte order, or the bounds are hard to format.
KEYS = {
    "varchar(20) collate utf8mb4_general_ci": build_text_keys("a", "B", "b1-", "C", "é", "_"),
    "varchar(20) collate utf8mb4_bin": build_text_keys("\\", "'", "\\'", '"', "?", "😀"),
    "varchar(20) character set latin1": build_text_keys("a", "Z", "€", "Å", "ü", "ß"),
    "varchar(20) character set cp1251": build_text_keys("а", "Б", "ё", "Я"),
    "varbinary(20)": [_RANDOM.choice([b"\0", b"\\", b"'", b"\xff"]) + _RANDOM.randbytes(8) for _ in range(ROW_COUNT)],
    "binary(16)": [_RANDOM.randbytes(16) for _ in range(ROW_COUNT)],
    "bigint": [-(2**63) + n for n in range(ROW_COUNT // 2)] + [2**63 - 1 - n for n in range(ROW_COUNT // 2)],
    "bigint unsigned": [2**64 - 1 - n for n in range(ROW_COUNT)],
    "decimal(40,10)": [Decimal(f"{10**29}.{n:010}") for n in range(ROW_COUNT)],
    "date": [date(2023, 1, 1) + timedelta(days=n) for n in range(ROW_COUNT)],
    "datetime(6)": [_START + timedelta(microseconds=n) for n in range(ROW_COUNT)],
    "time(6)": [timedelta(hours=n - ROW_COUNT // 2, microseconds=n) for n in range(ROW_COUNT)],
}


def assert_split(report: dict[str, object]) -> None:
    assert (report["splits"] >= 3, report["consistency"]) == (True, "per_split"), report


def create_and_analyze(orders_job: MySqlOrdersJob, columns: str, rows: list[tuple[object, ...]]) -> None:
    orders_job.create(columns, rows, split_rows=SPLIT_ROWS)
    orders_job.source.execute("analyze table orders")


def assert_each_row_loaded_once(orders_job: MySqlOrdersJob, row_count: int = ROW_COUNT) -> None:
    assert orders_job.fetch_ids() == list(range(row_count))


@pytest.mark.parametrize("type_name", mark_slow_after(KEYS, 5))
def test_a_primary_key_of_each_orderable_type(orders_job: MySqlOrdersJob, type_name: str) -> None:
    create_and_analyze(
        orders_job, f"k {type_name} primary key, id int", [(key, n) for n, key in enumerate(KEYS[type_name])]
    )

    assert_split(orders_job.load())

    assert_each_row_loaded_once(orders_job)


@pytest.mark.slow
def test_a_timestamp_key_on_a_server_in_another_zone(orders_job: MySqlOrdersJob) -> None:
    create_and_analyze(
        orders_job, "k timestamp(3) primary key, id int", [(_START + timedelta(minutes=n), n) for n in range(ROW_COUNT)]
    )

    assert_split(orders_job.load())

    assert_each_row_loaded_once(orders_job)


@pytest.mark.slow
def test_a_mariadb_uuid_key_which_sorts_by_its_last_group(orders_job: MySqlOrdersJob) -> None:
    if not orders_job.source.is_mariadb:
        pytest.skip("MySQL has no UUID type")
    keys = [str(uuid.UUID(bytes=_RANDOM.randbytes(16), version=1)) for _ in range(ROW_COUNT)]
    create_and_analyze(orders_job, "k uuid primary key, id int", [(key, n) for n, key in enumerate(keys)])

    assert_split(orders_job.load())

    assert_each_row_loaded_once(orders_job)


@on_greenplum
def test_a_composite_key_is_split_within_its_first_column(orders_job: MySqlOrdersJob) -> None:
    rows = [(n, "aB"[n % 2], 1 if n < ROW_COUNT - 5 else 2) for n in range(ROW_COUNT)]
    create_and_analyze(orders_job, "id int, till varchar(5), shop int, primary key (shop, till, id)", rows)

    assert orders_job.load_and_compare(load_path="segments")["splits"] >= 5


@pytest.mark.parametrize(
    "key", mark_slow_after(["shop, till, id desc", "shop, till desc, id", "shop desc, till, id", "id desc"])
)
def test_a_key_with_a_descending_part(orders_job: MySqlOrdersJob, key: str) -> None:
    """MariaDB 10.11 returns too few rows for some ranges of such a key."""
    rows = [(n, "aB"[n % 2], 1 if n < 400 else n % 3) for n in range(ROW_COUNT)]
    create_and_analyze(orders_job, f"id int, till varchar(5), shop int, primary key ({key})", rows)

    assert orders_job.load_and_compare()["splits"] > 1
    assert orders_job.load_and_compare(split_by="id")["splits"] > 1


@pytest.mark.parametrize(
    ("type_name", "values"),
    mark_slow_after(
        [
            ("enum('z', 'a', 'm')", "zam"),
            ("set('z', 'a', 'm')", "zam"),
            ("bit(9)", [1, 48, 300]),
            ("float", [0.1, 0.7, 9]),
        ]
    ),
)
@pytest.mark.parametrize("key", ["k, id", "id, k"])
def test_a_key_with_a_column_that_does_not_split(
    orders_job: MySqlOrdersJob, type_name: str, values: list[object], key: str
) -> None:
    create_and_analyze(
        orders_job, f"k {type_name}, id int, primary key ({key})", [(values[n % 3], n) for n in range(ROW_COUNT)]
    )

    report = orders_job.load()

    assert_each_row_loaded_once(orders_job)
    if key == "id, k":
        assert_split(report)


def test_split_by_a_column_that_does_not_split_is_refused(orders_job: MySqlOrdersJob) -> None:
    create_and_analyze(orders_job, "id int, mood enum('z', 'a', 'm')", [(n, "zam"[n % 3]) for n in range(ROW_COUNT)])

    assert_contains(orders_job.load_expecting_error(split_by="mood"), "mood", "split")


def test_nulls_and_ties_in_the_split_column_are_read_once(orders_job: MySqlOrdersJob) -> None:
    values = [None, "a", "A", "a ", "B", "b1", "C", "c", "", None]
    create_and_analyze(
        orders_job, "id int, k varchar(5) collate utf8mb4_general_ci", [(n, values[n % 10]) for n in range(ROW_COUNT)]
    )

    assert_split(orders_job.load_and_compare(split_by="k"))


def test_zero_dates_in_the_split_column_are_read_once(orders_job: MySqlOrdersJob) -> None:
    days = [None if n % 10 == 0 else "0000-00-00" if n % 2 else f"2024-01-{n % 28 + 1}" for n in range(ROW_COUNT)]
    create_and_analyze(orders_job, "id int, k date", list(enumerate(days)))

    assert orders_job.load(split_by="k")["splits"] > 1

    assert_each_row_loaded_once(orders_job)


def test_skewed_keys_give_splits_of_similar_size(orders_job: MySqlOrdersJob) -> None:
    create_and_analyze(
        orders_job, "id bigint primary key", [(n if n < ROW_COUNT * 0.99 else n * 10**12,) for n in range(ROW_COUNT)]
    )
    # `tailrace.receipts` is cleared with the staging tables, so the publishing transaction copies it.
    copy_receipts_sql = (
        f"create table {orders_job.target.qualify_table('sizes')} as select receipt::json from tailrace.receipts"
    )

    assert_split(orders_job.load_and_compare(after=copy_receipts_sql))

    assert 0 < orders_job.target.fetch_value("select max((receipt->>'rows')::int) from sizes") <= 2 * SPLIT_ROWS


def test_stale_statistics_lose_no_row(orders_job: MySqlOrdersJob) -> None:
    orders_job.source.execute("create table orders (id int primary key) stats_auto_recalc = 0; analyze table orders")
    orders_job.upsert(*((n,) for n in range(ROW_COUNT)))

    orders_job.load_and_compare(split_rows=SPLIT_ROWS)


def test_a_table_or_view_without_a_key_loads_in_full(orders_job: MySqlOrdersJob) -> None:
    create_and_analyze(orders_job, "id int", [(n // 2,) for n in range(ROW_COUNT)])
    orders_job.source.execute("create view seen as select * from orders")

    assert orders_job.load_and_compare()["splits"] == 1
    assert orders_job.load_and_compare(**{"from": orders_job.source.qualify_table("seen")})["splits"] == 1
    assert_split(orders_job.load_and_compare(**{"from": orders_job.source.qualify_table("seen")}, split_by="id"))


@pytest.mark.parametrize("options", ["engine = MyISAM", "partition by hash (id) partitions 3"])
@pytest.mark.slow
def test_other_engines_and_partitions(orders_job: MySqlOrdersJob, options: str) -> None:
    orders_job.source.execute(f"create table orders (id int primary key) {options}")
    orders_job.upsert(*((n,) for n in range(ROW_COUNT)))
    orders_job.source.execute("analyze table orders")

    assert_split(orders_job.load_and_compare(split_rows=SPLIT_ROWS))


def test_a_filter_applies_to_every_split(orders_job: MySqlOrdersJob) -> None:
    create_and_analyze(orders_job, "id int primary key", [(n,) for n in range(ROW_COUNT)])

    assert_split(orders_job.load(where="id % 2 = 0 or id = 1", mode="replace", split_rows=SPLIT_ROWS // 2))

    assert orders_job.fetch_ids() == sorted([1, *range(0, ROW_COUNT, 2)])


def test_a_snapshot_is_one_split(orders_job: MySqlOrdersJob) -> None:
    create_and_analyze(orders_job, "id int primary key", [(n,) for n in range(ROW_COUNT)])

    assert_contains(orders_job.load_expecting_error(consistency="snapshot"), "per_split")

    report = orders_job.load_and_compare(consistency="snapshot", split_rows=None, split_by="id")

    assert (report["splits"], report["consistency"]) == (1, "snapshot")
