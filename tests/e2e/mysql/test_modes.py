"""Load modes, and selection of tables, rows and columns."""

import pytest

from e2e.mysql.orders_job import (
    COLUMNS,
    TEN_ORDERS,
    MySqlOrdersJob,
    build_order,
    mark_slow_after,
    on_both_targets,
    on_greenplum,
)
from harness import backquote, quote
from harness.catalog import get_column_types
from harness.mysql import load_lineitem


@on_both_targets
def test_replace_then_append(orders_job: MySqlOrdersJob) -> None:
    orders_job.create()
    orders_job.load_and_compare()
    orders_job.source.execute("delete from orders where id > 2")

    assert orders_job.load_and_compare()["deleted"] == 10

    orders_job.load(mode="append")
    assert orders_job.fetch_ids() == [1, 1, 2, 2]


def test_replace_where_keeps_the_other_rows(orders_job: MySqlOrdersJob) -> None:
    orders_job.create()
    orders_job.load_and_compare()
    orders_job.source.execute("delete from orders where id in (2, 9)")

    orders_job.load(mode="replace", where="`id` > 5", replace_where="id > 5")

    assert orders_job.fetch_ids() == [1, 2, 3, 4, 5, 6, 7, 8, 10]


@on_both_targets
def test_merge_takes_its_key_from_the_source(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(
        "note text, till int, shop int, primary key (shop, till)", [("a", 1, 1), ("b", 2, 1)], mode="merge"
    )
    orders_job.load_and_compare()
    orders_job.upsert(("changed", 1, 1), ("new", 1, 2))

    orders_job.load_and_compare()


@on_greenplum
def test_delete_insert_reloads_every_row_of_a_changed_key(orders_job: MySqlOrdersJob) -> None:
    rows = [
        build_order(1, status="a"),
        build_order(2, status="a"),
        build_order(3, status=None),
        build_order(4, status="b"),
    ]
    orders_job.create(COLUMNS, rows, mode="delete_insert", key="status", cursor="updated_at")
    orders_job.load_and_compare()
    orders_job.source.execute("delete from orders where id = 1")
    orders_job.upsert(build_order(5, status="a"), build_order(6, status=None))

    orders_job.load_and_compare()


def test_delete_insert_with_keys_that_are_equal_only_in_the_source(orders_job: MySqlOrdersJob) -> None:
    rows = [build_order(1, status="a"), build_order(2, status="A"), build_order(3, status="b")]
    orders_job.create(COLUMNS, rows, mode="delete_insert", key="status", cursor="updated_at")
    orders_job.load_and_compare()
    orders_job.upsert(build_order(4, status="a"))

    orders_job.load_and_compare()


def test_a_new_column_is_added_and_a_wider_one_widened(orders_job: MySqlOrdersJob) -> None:
    orders_job.create()
    orders_job.load_and_compare()
    orders_job.source.execute("alter table orders modify id bigint, modify status varchar(30), add note text")

    orders_job.load_and_compare()

    types = get_column_types(orders_job.target, "orders")
    assert [types[name] for name in ("id", "status", "note")] == ["bigint", "character varying(30)", "text"]


@on_greenplum
def test_special_characters_in_names_are_preserved(orders_job: MySqlOrdersJob) -> None:
    tables = ["Order Items", "order items", "Заказы", "a.b", 'say "hi"', "back`tick", "back\\slash", "it's", "what?"]
    columns = ["desc", "Имя", 'a"b', "a`b", "ID", "a\\b", "?", ":name", "100%"]
    for table in tables:
        definitions = ", ".join(f"{backquote(name)} int default {n}" for n, name in enumerate(columns))
        orders_job.source.execute(f"""
            create table {backquote(table)} ({definitions}, primary key (`desc`, `a``b`));
            insert into {backquote(table)} (`desc`) values (0), (1), (2), (3); analyze table {backquote(table)}
        """)
    orders_job.source.execute("create view unmatched as select 1")
    job = {"tables": [{"from": orders_job.source.qualify_table("*"), "split_rows": 2}]}

    orders_job.tailrace.run(job).expect()

    assert orders_job.target.list_tables() == sorted(tables)
    for table in tables:
        assert list(get_column_types(orders_job.target, quote(table))) == columns
        assert sorted(orders_job.target.fetch_rows(f"select * from {quote(table)}")) == [
            (n, *range(1, 9)) for n in range(4)
        ]
    orders_job.tailrace.call("verify", orders_job.tailrace.write_job_file(job)).expect()


def test_an_unqualified_name_uses_the_urls_database_and_wildcards_are_not_like_patterns(
    orders_job: MySqlOrdersJob,
) -> None:
    orders_job.source.execute(";".join(f"create table {name} (id int)" for name in ("a_1", "ax1", "a_2", "b")))
    into = orders_job.target.qualify_table("{table}")

    orders_job.tailrace.run(
        {"tables": [{"from": "a_*", "except": ["a_2"], "into": into}, {"from": "b", "into": into}]}
    ).expect()

    assert orders_job.target.list_tables() == ["a_1", "b"]


def test_select_and_where_use_the_mysql_dialect(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(mode="replace")

    orders_job.load(
        select="`id`, concat(\"status\", '\\', date_format(updated_at, '%d?')) as label", where="id div 2 = 1"
    )

    assert sorted(orders_job.fetch_target_rows()) == [(2, "new\\02?"), (3, "new\\03?")]


@pytest.mark.parametrize("suffix", [";", " -- a note", " # a note", " order by id desc limit 10"])
def test_a_query_may_end_with_a_semicolon_comment_or_limit(orders_job: MySqlOrdersJob, suffix: str) -> None:
    orders_job.create(mode="replace")

    orders_job.load_and_compare(
        **{"from": None}, query=f"with chosen as (select * from orders) select * from chosen{suffix}"
    )


@pytest.mark.parametrize(
    "condition", mark_slow_after(["status = {{ wanted }}", "concat('<', status) = '<{{ wanted }}'"])
)
def test_a_parameter_is_escaped_as_a_literal(orders_job: MySqlOrdersJob, condition: str) -> None:
    values = ["\\", "it's", "\\' or 1=1 -- ", "' or ''='", '"`?', "a\\nb", "Я😀"]
    rows = [build_order(number, status=value) for number, value in enumerate(values, start=1)]
    orders_job.create(COLUMNS.replace("(20)", "(20) collate utf8mb4_bin"), [*rows, build_order(20, status="a\nb")])
    job = {"params": {"wanted": None}, **orders_job.build_job(mode="replace", where=condition, replace_where=True)}

    for row in rows:
        orders_job.tailrace.run(job, "--param", f"wanted={row[1]}").expect()
        assert list(orders_job.fetch_target_rows()) == [row]


def test_tables_from_reads_its_entries_from_mysql(orders_job: MySqlOrdersJob) -> None:
    orders_job.create()
    query = f"select '{orders_job.name}' as `from`, 'merge' as mode, null as `cursor`"

    orders_job.tailrace.run({"tables_from": {"connection": "source", "query": query}}).expect()

    assert sorted(orders_job.fetch_target_rows()) == TEN_ORDERS


@on_greenplum
@pytest.mark.slow
def test_lineitem(orders_job: MySqlOrdersJob) -> None:
    row_count = load_lineitem(orders_job.source, 0.002, "orders")

    report = orders_job.load(load_path="segments", split_rows=row_count // 3)

    assert (report["rows"], report["splits"] > 1) == (row_count, True)
    orders_job.assert_equal()
