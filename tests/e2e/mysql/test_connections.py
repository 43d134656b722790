"""Connection URLs, passwords, and errors in URLs and jobs."""

from dataclasses import replace

import pytest

from e2e.mysql.orders_job import MySqlOrdersJob
from harness import MySqlServer, Result, allocate_port
from harness.assertions import assert_contains
from harness.error_output import PASSWORD, SECRET, assert_error_message


def run_with_url(orders_job: MySqlOrdersJob, url: str, **keys: object) -> Result:
    """Runs the job with `url` as the source, without --json."""
    orders_job.tailrace.connections["source"] = url
    return orders_job.tailrace.call("run", orders_job.tailrace.write_job_file(orders_job.build_job(**keys)))


def test_every_form_of_url(orders_job: MySqlOrdersJob, server: MySqlServer, schema: str) -> None:
    orders_job.create()
    reader = orders_job.source.create_user(schema, password=PASSWORD)
    orders_job.tailrace.env["SHOP_PASSWORD"] = PASSWORD
    address = f"127.0.0.1:{server.port}"
    urls = [
        reader.url,
        f"mariadb://{schema}:${{SHOP_PASSWORD}}@{address}",
        f"jdbc:mysql://{address}/{schema}?user=root&useSSL=false&serverTimezone=Asia/Tokyo&tinyInt1isBit=true",
        f"jdbc:mariadb://{address}/{schema}?user={schema}&password=${{SHOP_PASSWORD}}",
        f"mysql://root@localhost/{schema}?socket={server.socket}&connect_timeout=5",
    ]
    for url in urls:
        run_with_url(orders_job, url).expect()
        orders_job.assert_equal()


@pytest.mark.slow
def test_invalid_urls_are_reported(orders_job: MySqlOrdersJob, schema: str) -> None:
    orders_job.create()
    reader = orders_job.source.create_user(schema, password=SECRET)
    port = allocate_port()

    assert_error_message(
        run_with_url(orders_job, replace(reader, password=f"{SECRET}x").url), 1, "Access denied", schema
    )
    assert_error_message(run_with_url(orders_job, replace(orders_job.source, database="absent").url), 1, "absent")
    assert_error_message(run_with_url(orders_job, replace(reader, port=port).url), 1, f":{port}")
    for parameter, fragment in [("sslmod=require", "sslmod"), ("sslmode=yes", "verify-full")]:
        result = run_with_url(orders_job, f"{reader.url}?{parameter}")
        assert_error_message(result, result.code or 1, fragment)


@pytest.mark.slow
def test_a_server_that_sends_no_handshake_times_out(orders_job: MySqlOrdersJob) -> None:
    """A PostgreSQL server waits for the client's first message, and a MySQL client waits for the server's."""
    url = f"mysql://me:{SECRET}@127.0.0.1:{orders_job.target.port}/shop?connect_timeout=1"

    assert_error_message(run_with_url(orders_job, url), 1, f":{orders_job.target.port}")


@pytest.mark.parametrize(
    ("keys", "fragments"),
    [
        ({"from": "absent"}, ["absent"]),
        ({"select": ["id", "nope"]}, ["nope"]),
        ({"split_by": "nope"}, ["nope"]),
        ({"mode": "append", "cursor": "nope"}, ["nope"]),
        ({"mode": "replace", "where": "id::int > 1"}, ["syntax"]),
        ({"mode": "replace", "where": 'status = "new"'}, ["new"]),
        ({"mode": "replace", "from": None, "query": "select id, id from orders"}, ["id"]),
        ({"mode": "merge", "from": None, "query": "select * from orders"}, ["`key`"]),
    ],
    ids=str,
)
def test_invalid_jobs_are_reported(orders_job: MySqlOrdersJob, keys: dict[str, object], fragments: list[str]) -> None:
    orders_job.create()

    assert_contains(orders_job.load_expecting_error(**keys), *fragments)


def test_an_error_after_some_rows_fails_the_table(orders_job: MySqlOrdersJob) -> None:
    orders_job.create("id int primary key, note text", [(n, "x" * 200) for n in range(2000)], mode="replace")
    orders_job.load()

    error = orders_job.load_expecting_error(
        select="id, (select note from orders o where o.id >= 1998 and orders.id = 1990) as note"
    )

    assert_contains(error, "more than 1 row")


def test_a_query_cannot_write(orders_job: MySqlOrdersJob) -> None:
    orders_job.create(mode="replace")
    orders_job.source.execute("""
        create function wipe() returns int deterministic begin delete from orders; return 1; end
    """)

    assert_contains(
        orders_job.load_expecting_error(**{"from": None}, query="select wipe() as done").upper(), "READ ONLY"
    )

    assert orders_job.source.count_rows("orders") == 10


def test_grants_on_single_columns_work_with_select(orders_job: MySqlOrdersJob, schema: str) -> None:
    orders_job.create()
    orders_job.source.execute(f"create user {schema}; grant select (id, status) on orders to {schema}")
    orders_job.tailrace.connections["source"] = replace(orders_job.source, user=schema).url

    assert_contains(orders_job.load_expecting_error(), "denied")

    assert orders_job.load(select=["id", "status"])["rows"] == 10


def test_mysql_is_refused_as_a_target(orders_job: MySqlOrdersJob) -> None:
    orders_job.create()

    result = orders_job.tailrace.run(
        {**orders_job.build_job(into=orders_job.source.qualify_table("copy")), "target": "source"}
    )

    assert_error_message(result, result.code or 1, "target")
    assert orders_job.source.fetch_column("show tables") == ["orders"]


def test_a_session_that_the_server_ends_is_retried(orders_job: MySqlOrdersJob, schema: str) -> None:
    orders_job.create(mode="replace", where=f"get_lock('{schema}', 60) = 1")
    with orders_job.source.connect() as lock_holder:
        lock_holder.query(f"do get_lock('{schema}', 0)")
        run = orders_job.tailrace.start_run(orders_job.build_job())
        waiting_sessions_query = "select id from information_schema.processlist where state = 'User lock'"
        run.wait_for(lambda: orders_job.source.fetch_column(waiting_sessions_query), "the read to wait for the lock")
        orders_job.source.execute(f"kill {orders_job.source.fetch_value(waiting_sessions_query)}")

    assert run.wait_for_result().expect().table["retries"] >= 1

    orders_job.assert_equal()


def test_global_sql_select_limit_and_sql_mode_do_not_affect_the_load(orders_job: MySqlOrdersJob) -> None:
    orders_job.create("id int primary key, code char(5)", [(n, "a") for n in range(10)])
    orders_job.source.execute(
        "set global sql_select_limit = 3, global sql_mode = 'PAD_CHAR_TO_FULL_LENGTH,ANSI,TRADITIONAL'"
    )
    try:
        orders_job.load()
    finally:
        orders_job.source.execute("set global sql_select_limit = default, global sql_mode = default")

    orders_job.assert_equal()
