"""What `replace` and `append` do to the rows that a target already has."""

import pytest

from e2e.loads.support import Route
from harness import Schema, Tailrace
from harness.assertions import assert_copied, assert_table_failed
from harness.catalog import list_staging_tables
from harness.jobs import Json, build_entry, build_job
from harness.markers import direct_and_staged
from harness.orders import ORDERS_COLUMNS, create_orders

SECOND_DAY = "day = '2024-01-02'"
COLUMN_STORE = "with (appendonly = true, orientation = column) distributed by (id)"


@pytest.fixture(autouse=True)
def orders(source: Schema) -> None:
    create_orders(source)


def create_unmanaged_orders(target: Schema) -> None:
    """Creates the target table with one row that Tailrace did not load."""
    target.execute(f"create table orders ({ORDERS_COLUMNS}); insert into orders values (-1, '2024-01-02', 0, 'theirs')")


@direct_and_staged
@pytest.mark.parametrize("replace_by", ["delete", "truncate"])
def test_replace(route: Route, splitting: Json, replace_by: str) -> None:
    route.load(replace_by=replace_by, **splitting)
    old_filenode = route.target.fetch_value("select pg_relation_filenode('orders')")
    route.source.execute("delete from orders where id > 900; update orders set note = 'new' where id < 100")

    assert route.load(replace_by=replace_by, **splitting)["rows"] == 900

    assert_copied(route.source, route.target)
    assert (route.target.fetch_value("select pg_relation_filenode('orders')") != old_filenode) == (
        replace_by == "truncate"
    )
    assert list_staging_tables(route.target) == []


def test_replace_from_an_emptied_source_empties_the_target(tailrace: Tailrace, source: Schema, target: Schema) -> None:
    tailrace.run(build_job(source)).expect()
    source.execute("delete from orders")

    report = tailrace.run(build_job(source)).expect().table

    assert (report["rows"], report["deleted"], target.count_rows("orders")) == (0, 1000, 0)


@pytest.mark.parametrize("splitting", [{}, {"split_rows": 80}], ids=["direct", "staged"])
def test_replace_where_modifies_only_its_slice(route: Route, splitting: Json) -> None:
    route.source.execute("update orders set day = null where id = 4")
    route.load()
    other_days = f"({SECOND_DAY}) is not true"
    before = route.target.compute_checksum("orders", where=other_days)
    route.source.execute("update orders set note = 'new'; delete from orders where id = 1")

    report = route.load(mode="replace", where=SECOND_DAY, replace_where=SECOND_DAY, **splitting)

    assert (report["rows"], report["deleted"]) == (249, 250)
    assert route.target.compute_checksum("orders", where=SECOND_DAY) == route.source.compute_checksum(
        "orders", where=SECOND_DAY
    )
    assert route.target.compute_checksum("orders", where=other_days) == before


@pytest.mark.parametrize("splitting", [{}, {"split_rows": 80}], ids=["direct", "staged"])
@pytest.mark.parametrize("day", ["'2024-01-03'", "null"])
def test_a_row_outside_replace_where_is_an_error(
    tailrace: Tailrace, source: Schema, target: Schema, splitting: Json, day: str
) -> None:
    tailrace.run(build_job(source)).expect()
    before = target.compute_checksum("orders")
    source.execute(f"update orders set day = {day} where id = 777")

    result = tailrace.run(build_job(source, mode="replace", where="id % 4 = 1", replace_where=SECOND_DAY, **splitting))

    assert_table_failed(result, "id=777", "replace_where")
    assert target.compute_checksum("orders") == before
    assert list_staging_tables(target) == []


def test_slices_of_one_job_fill_one_new_table(tailrace: Tailrace, source: Schema, target: Schema) -> None:
    slices = [f"day = '2024-01-0{day}'" for day in range(1, 5)]
    job = {"tables": [build_entry(source, mode="replace", where=day, replace_where=day) for day in slices]}

    for _ in range(2):
        tailrace.run(job).expect()
        assert_copied(source, target)


@direct_and_staged
def test_append_adds_to_rows_from_any_loader(route: Route, splitting: Json) -> None:
    create_unmanaged_orders(route.target)

    for _ in range(2):
        assert route.load(mode="append", **splitting)["rows"] == 1000

    source_checksum = route.source.compute_checksum("orders")
    assert route.target.compute_checksum("orders", where="id > 0") == (
        2 * source_checksum.row_count,
        2 * source_checksum.digest,
    )
    assert route.target.fetch_column("select note from orders where id < 0") == ["theirs"]


def test_a_finished_run_id_changes_nothing(tailrace: Tailrace, source: Schema, target: Schema) -> None:
    for _ in range(2):
        assert (
            tailrace.run(build_job(source, mode="append"), "--run-id", "monday").expect().report["run_id"] == "monday"
        )

    assert_copied(source, target)


@pytest.mark.parametrize("keys", [{}, {"replace_by": "truncate"}, {"replace_where": "id <> 0"}], ids=str)
def test_unmanaged_rows_are_replaced_only_after_adopt(
    tailrace: Tailrace, source: Schema, target: Schema, keys: Json
) -> None:
    create_unmanaged_orders(target)

    assert_table_failed(tailrace.run(build_job(source, **keys)), target.qualify_table("orders"), "--adopt")
    assert target.fetch_column("select note from orders") == ["theirs"]

    tailrace.run(build_job(source, **keys), "--adopt").expect()
    tailrace.run(build_job(source, **keys)).expect()
    assert_copied(source, target)


def test_appending_does_not_adopt(tailrace: Tailrace, source: Schema, target: Schema) -> None:
    create_unmanaged_orders(target)
    tailrace.run(build_job(source, mode="append")).expect()

    assert_table_failed(tailrace.run(build_job(source)), "--adopt")


def test_a_table_that_another_loader_recreated_needs_adopt_again(
    tailrace: Tailrace, source: Schema, target: Schema
) -> None:
    tailrace.run(build_job(source)).expect()
    target.execute("drop table orders")
    create_unmanaged_orders(target)

    assert_table_failed(tailrace.run(build_job(source)), "--adopt")


@direct_and_staged
def test_columns_match_by_name_and_target_only_columns_get_defaults(route: Route, splitting: Json) -> None:
    route.target.execute("""
        create table orders (note varchar(50), origin text not null default 'shop', total numeric, day date, id bigint)
    """)

    route.load(**splitting)

    assert route.target.compute_checksum("orders", ["id", "day", "total", "note"]) == route.source.compute_checksum(
        "orders"
    )
    assert route.target.fetch_column("select distinct origin from orders") == ["shop"]


@direct_and_staged
def test_a_failed_replace_leaves_the_table_unchanged(route: Route, splitting: Json) -> None:
    route.target.execute(f"create table orders ({ORDERS_COLUMNS}, constraint no_debts check (total >= 0))")
    route.load()
    before = route.target.compute_checksum("orders")
    route.source.execute("update orders set note = 'new'; update orders set total = -1 where id = 999")

    assert_table_failed(route.run(**splitting), "id=999")

    assert route.target.compute_checksum("orders") == before
    assert list_staging_tables(route.target) == []


def test_one_tables_failure_does_not_stop_the_others(tailrace: Tailrace, source: Schema, target: Schema) -> None:
    source.execute("create view broken as select 1 / (id - 900) as n from orders")

    result = tailrace.run(
        {"tables": [build_entry(source, "broken"), build_entry(source, "absent"), build_entry(source)]}, "--slots", "1"
    )

    assert result.expect(1).report["state"] == "failed"
    assert [table["state"] for table in result.report["tables"]] == ["failed", "failed", "succeeded"]
    assert target.list_tables() == ["orders"]
    assert_copied(source, target)


@pytest.mark.parametrize("load_path", ["copy", "segments"])
@pytest.mark.parametrize(
    "partitions", ["", "partition by range (id) (start (0) end (6000) every (3000))"], ids=["plain", "partitioned"]
)
def test_a_column_store_reclaims_the_space_of_replaced_rows(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, load_path: str, partitions: str
) -> None:
    create_orders(source, 5000, "many", note_bytes=0 if partitions else 1800)
    greenplum_target.execute(f"create table many ({ORDERS_COLUMNS}) {COLUMN_STORE} {partitions}")
    size_query = """
        select sum(pg_relation_size(oid))::bigint from pg_class
        where relname ~ '^many' and relnamespace = (select oid from pg_namespace where nspname = current_schema())
    """
    sizes = []

    for _ in range(4):
        tailrace.run(build_job(source, "many", load_path=load_path)).expect()
        sizes.append(greenplum_target.fetch_value(size_query))

    assert_copied(source, greenplum_target, "many")
    assert min(sizes[1:]) < 1.5 * sizes[0], sizes


def test_replace_where_may_use_a_target_only_column_of_a_column_store(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema
) -> None:
    create_orders(source, 5000, "many", note_bytes=100)
    greenplum_target.execute(f"create table many ({ORDERS_COLUMNS}, origin text default 'shop') {COLUMN_STORE}")
    job = build_job(source, "many", mode="replace", replace_where="origin = 'shop'", load_path="copy")
    tailrace.run(job).expect()

    report = tailrace.run(job).expect().table

    assert (report["rows"], report["deleted"], greenplum_target.count_rows("many")) == (5000, 5000, 5000)
    assert list_staging_tables(greenplum_target) == []


def test_a_row_that_a_nonempty_column_store_rejects_is_identified(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema
) -> None:
    create_orders(source, 5000, "many", note_bytes=100)
    greenplum_target.execute(f"create table many ({ORDERS_COLUMNS}, check (id < 6000)) {COLUMN_STORE}")
    tailrace.run(build_job(source, "many", load_path="copy")).expect()
    source.execute("update many set id = 6000 where id = 7")

    result = tailrace.run(build_job(source, "many", load_path="copy"))

    assert_table_failed(result, "id=6000", "max_rejects")
