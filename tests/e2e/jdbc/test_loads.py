"""Modes, cursors, splits and identifiers, whose SQL differs between databases."""

from e2e.jdbc.jdbc_source import JdbcSource, format_timestamp, parametrize_databases
from harness import Postgres, Schema, quote
from harness.assertions import assert_contains
from harness.catalog import get_column_types
from harness.jdbc import build_jdbc_connection


@parametrize_databases("h2", "derby", slow=["avatica", "postgresql"])
def test_every_mode_over_two_runs(jdbc_source: JdbcSource) -> None:
    jdbc_source.create_orders()
    modes = {
        "replaced": {"split_rows": 10, "split_by": "id"},
        "merged": {"mode": "merge", "key": ["id"], "cursor": "updated_at"},
        "appended": {"mode": "append", "key": ["id"], "cursor": "id"},
        "batches": {"mode": "delete_insert", "key": ["batch"], "cursor": "updated_at"},
        "slice": {"mode": "replace", "where": '"batch" = 1', "replace_where": "batch = 1"},
    }
    entries = [
        jdbc_source.build_entry(into=jdbc_source.target.qualify_table(name), **keys) for name, keys in modes.items()
    ]
    first = jdbc_source.load_all(*entries)
    assert (first[0]["splits"], first[0]["consistency"]) == (3, "per_split")
    jdbc_source.execute(
        f"""insert into "orders" values (31, 1, 'new', {format_timestamp(11, ".001")})""",
        f"""update "orders" set "status" = 'paid', "updated_at" = {format_timestamp(11)} where "id" = 4""",
    )

    second = jdbc_source.load_all(*entries)

    for name in ("replaced", "merged", "batches"):
        jdbc_source.assert_copied(into=name)
    assert jdbc_source.target.fetch_column("select id from appended order by id") == list(range(1, 32))
    assert jdbc_source.target.fetch_column("select id from slice order by id") == list(range(1, 32, 3))
    # The rows at the saved position may be read again.
    assert second[1]["rows"] <= 5 and second[2]["rows"] <= 2


@parametrize_databases("h2", slow=["derby"])
def test_a_late_row_is_found_within_lookback(jdbc_source: JdbcSource) -> None:
    jdbc_source.create_orders()
    keys = {"mode": "merge", "cursor": "updated_at", "initial": "2024-01-03", "lookback": "2d"}
    assert_contains(" ".join(jdbc_source.load(**keys)["notes"]), "lookback")
    assert jdbc_source.target.count_rows("orders") == 24
    jdbc_source.execute(
        f"""insert into "orders" values (41, 0, 'late', {format_timestamp(9)}),"""
        f" (42, 0, 'too late', {format_timestamp(7)})"
    )

    jdbc_source.load(**keys)

    assert jdbc_source.target.fetch_column("select id from orders where id > 40") == [41]


def test_a_cursor_with_more_digits_than_the_target_keeps_loads_each_row_once(jdbc_source: JdbcSource) -> None:
    jdbc_source.execute('create table "events" ("id" int primary key, "at" timestamp(9))')
    for index in range(1, 4):
        jdbc_source.execute(f"""insert into "events" values ({index}, '2024-01-01 00:00:00.00000000{index}')""")
        jdbc_source.load("events", mode="append", cursor="at", trim_times=True)

    assert jdbc_source.target.fetch_column("select id from events order by id") == [1, 2, 3]


def test_merge_removes_deleted_rows_and_loads_those_without_a_cursor(jdbc_source: JdbcSource) -> None:
    jdbc_source.create_orders()
    jdbc_source.execute("""insert into "orders" values (31, 0, 'no time', null)""")
    keys = {"mode": "merge", "cursor": "updated_at", "deletes": True}
    jdbc_source.load(**keys)
    jdbc_source.execute('delete from "orders" where "id" = 2')

    assert jdbc_source.load(**keys)["rows"] < 31

    jdbc_source.assert_copied()


def test_splits_by_any_key_cover_the_table_once(jdbc_source: JdbcSource) -> None:
    keys = {
        "skewed": ("bigint", "case when x < 99 then x else x * 1000000000 end"),
        "caseless": ("varchar_ignorecase", "case when mod(x, 2) = 0 then 'a''\\' else 'A''\\' end || x"),
        "uuid": ("uuid", "random_uuid()"),
        "bytes": ("varbinary(4)", "cast(cast(x * 9999991 as int) as varbinary(4))"),
        "decimal": ("decimal(30,25)", "x / 7.0"),
        "date": ("date", "dateadd(day, x, date '1582-09-01')"),
        "nanos": ("timestamp(9)", "dateadd(nanosecond, x, timestamp '2024-03-31 02:30:00')"),
        "instant": ("timestamp with time zone", "dateadd(hour, x, timestamp with time zone '2024-03-30 00:00:00+03')"),
    }
    for name, (declared, value) in keys.items():
        columns = f'"k" {declared} primary key, "id" int'
        jdbc_source.execute(f'create table "{name}" ({columns}) as select {value}, x from system_range(1, 100)')
    jdbc_source.execute(
        'create table "pair" ("k" int, "id" int, primary key ("k", "id")) as select 1, x from system_range(1, 100)',
        'create table "nulls" ("k" int, "id" int) as select nullif(mod(x, 10), 0), x from system_range(1, 100)',
    )
    entries = [jdbc_source.build_entry(name, split_rows=25, trim_times=True) for name in [*keys, "pair"]]

    reports = jdbc_source.load_all(*entries, jdbc_source.build_entry("nulls", split_rows=25, split_by="k"))

    for report in reports:
        assert report["splits"] == 4, report
        assert jdbc_source.target.fetch_column(f"select id from {report['into']} order by id") == list(range(1, 101)), (
            report
        )


def test_a_view_a_query_and_a_table_without_a_key_load_in_one_split(jdbc_source: JdbcSource) -> None:
    jdbc_source.create_orders()
    jdbc_source.execute('create view "view" as select * from "orders"', 'create table "heap" as select * from "orders"')
    query = f'select "id", "status" from {quote(jdbc_source.target.schema)}."orders" where "status" <> {{{{ skip }}}}'
    query_entry = {"query": query, "into": jdbc_source.target.qualify_table("queried"), "mode": "replace"}
    entries = [
        jdbc_source.build_entry("view", split_rows=10),
        jdbc_source.build_entry("heap", split_rows=10),
        query_entry,
    ]

    result = jdbc_source.tailrace.run({"params": {"skip": "it's ?"}, "tables": entries}).expect()

    assert [table["splits"] for table in result.report["tables"]] == [1, 1, 1]
    for name in ("view", "heap", "queried"):
        jdbc_source.assert_copied(into=name)


@parametrize_databases("h2", slow=["derby", "avatica", "postgresql"])
def test_special_characters_in_names(jdbc_source: JdbcSource) -> None:
    columns = ["desc", "Имя", 'a"b', "ID", "id", "a'b\\", "with space", "what?", "{d x}"]
    # Each but the first would also match another as a LIKE pattern.
    tables = ["Order Items", "Order_Items", "Order%", "Order\\_Items", "it's", "Заказы"]
    for index, table in enumerate(tables):
        declared = ", ".join(f"{quote(name)} int not null" for name in columns[index:])
        values = ", ".join(str(n) for n in range(index, len(columns)))
        jdbc_source.execute(
            f'create table {quote(table)} ({declared}, primary key ("what?"))',
            f"insert into {quote(table)} values ({values})",
        )

    jdbc_source.load_all(jdbc_source.build_entry("*"))

    assert jdbc_source.target.list_tables() == sorted(tables)
    for index, table in enumerate(tables):
        assert list(get_column_types(jdbc_source.target, quote(table))) == columns[index:]
        assert jdbc_source.target.fetch_rows(f"select * from {quote(table)}") == [tuple(range(index, len(columns)))]


def test_into_greenplum(jdbc_source: JdbcSource, greenplum_target: Schema) -> None:
    jdbc_source.create_orders(300)
    jdbc_source.tailrace.connections["dwh"] = greenplum_target.url

    report = jdbc_source.load(load_path="native", split_rows=100)

    assert (report["load_path"], report["splits"]) == ("native", 3)
    assert greenplum_target.fetch_rows("select count(*), sum(id), max(status) from orders") == [
        (300, 45150, "заказ 99")
    ]
    jdbc_source.call("verify").expect()


@parametrize_databases("postgresql")
def test_a_source_is_read_in_a_read_only_transaction(jdbc_source: JdbcSource, source: Schema) -> None:
    source.execute("create sequence numbers")
    entry = {
        "query": f"select nextval('{source.qualify_table('numbers')}')",
        "into": source.qualify_table("n"),
        "mode": "replace",
    }

    assert_contains(jdbc_source.tailrace.run({"tables": [entry]}).expect(1).table["error"], "read-only")


def test_a_cursor_that_does_not_sort_as_its_text_is_refused(jdbc_source: JdbcSource) -> None:
    jdbc_source.execute(
        """create table "events" ("stage" enum('new', 'done'))""", """insert into "events" values ('new')"""
    )

    result = jdbc_source.run("events", mode="append", cursor="stage").expect(1)

    assert_contains(result.table["error"], '"stage"', "another column")


@parametrize_databases("postgresql")
def test_a_cursor_position_is_not_reused_for_another_database(jdbc_source: JdbcSource, postgres: Postgres) -> None:
    jdbc_source.create_orders()
    jdbc_source.load(mode="append", cursor="id")
    other = postgres.create_database(jdbc_source.target.schema).create_schema(jdbc_source.target.schema)
    other.execute("create table orders (id int, batch int, status text, updated_at timestamp)")
    other.execute("insert into orders (id) values (1), (99)")
    jdbc_source.configure(**build_jdbc_connection(other))

    result = jdbc_source.run(mode="append", cursor="id").expect(1)

    assert_contains(result.table["error"], "not the database")
