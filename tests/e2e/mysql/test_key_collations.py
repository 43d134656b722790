"""A text key matches in the target as it does under its collation in the source."""

import pytest

from e2e.mysql.orders_job import MySqlOrdersJob, mark_slow_after

on_each_target = pytest.mark.parametrize("orders_job", ["greenplum", "postgres"], indirect=True)


def create_codes(orders_job: MySqlOrdersJob, collation: str, code: str, **keys: object) -> None:
    columns = f"code varchar(9) character set utf8mb4 collate {collation} primary key, version int"
    orders_job.create(columns, [(code, 1), ("other", 2)], **{"mode": "merge", "cursor": "version", **keys})
    orders_job.load()


@on_each_target
@pytest.mark.parametrize(
    "keys",
    mark_slow_after([{}, {"cursor": None}, {"deletes": True}, {"mode": "delete_insert", "key": "code"}]),
    ids=["cursor", "no_cursor", "deletes", "delete_insert"],
)
def test_a_key_that_changes_case_stays_one_row(orders_job: MySqlOrdersJob, keys: dict[str, object]) -> None:
    create_codes(orders_job, "utf8mb4_general_ci", "abc", **keys)
    orders_job.upsert(("ABC", 3))

    orders_job.load_and_compare()

    assert sorted(orders_job.fetch_target_rows()) == [("ABC", 3), ("other", 2)]


@pytest.mark.parametrize("orders_job", mark_slow_after(["postgres", "greenplum"]), indirect=True)
@pytest.mark.parametrize(
    ("collation", "first_code", "second_code", "row_count"),
    [
        pytest.param("utf8mb4_general_ci", "тверь", "ТВЕРЬ", 2, id="cyrillic_case"),
        pytest.param("utf8mb4_general_ci", "cafe", "CAFÉ", 2, id="accent"),
        pytest.param("utf8mb4_unicode_ci", "елка", "Ёлка", 2, id="cyrillic_accent"),
        pytest.param("utf8mb4_bin", "abc", "abc ", 2, id="trailing_space"),
        pytest.param("utf8mb4_bin", "abc", "ABC", 3, id="case_sensitive"),
        pytest.param("utf8mb4_general_ci", "мои", "мой", 3, id="distinct_letters"),
        pytest.param("utf8mb4_swedish_ci", "ara", "ära", 3, id="language_specific_letter"),
    ],
)
def test_key_equality_follows_the_source_collation(
    orders_job: MySqlOrdersJob, collation: str, first_code: str, second_code: str, row_count: int
) -> None:
    create_codes(orders_job, collation, first_code)
    orders_job.upsert((second_code, 3))

    orders_job.load_and_compare()

    assert orders_job.target.count_rows("orders") == row_count


def test_a_composite_key_matches_each_column_under_its_own_collation(orders_job: MySqlOrdersJob) -> None:
    columns = """
        loose varchar(9) collate utf8mb4_general_ci, exact varchar(9) collate utf8mb4_bin, version int,
        primary key (loose, exact)
    """
    orders_job.create(columns, [("a", "x", 1), ("a", "X", 2)], mode="merge", cursor="version")
    orders_job.load()
    orders_job.upsert(("A", "x", 3))

    orders_job.load()

    assert sorted(orders_job.fetch_target_rows()) == [("A", "x", 3), ("a", "X", 2)]
