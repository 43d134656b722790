"""The settings, privileges and tables that a capture needs."""

from collections.abc import Callable

import pytest

from e2e.binlog.scenario import Capture, on_mariadb, on_mysql
from harness import MariaDb, MySqlServer
from harness.assertions import assert_contains
from harness.markers import mark_slow
from harness.mysql import BINLOG_SETTINGS


def get_missing_grants(capture: Capture) -> list[str]:
    return list(capture.call("plan").table["detail"]["missing_grants"])


def test_the_grants_that_plan_lists_are_sufficient(capture: Capture, schema: str) -> None:
    capture.create_table()
    capture.tailrace.connections["source"] = capture.source.create_user(schema, password="secret").url

    grants = get_missing_grants(capture)

    assert_contains(" ".join(grants), "REPLICATION SLAVE", *([] if capture.source.is_mariadb else ["LOCK TABLES"]))
    assert_contains(capture.load_expecting_error(), *grants)
    assert capture.target.list_tables() == []
    capture.source.execute(" ".join(grants))
    assert get_missing_grants(capture) == []
    capture.load()
    capture.load_changes_and_compare("delete from orders where id = 1")


@pytest.mark.slow
def test_privileges_of_a_default_role_are_sufficient(capture: Capture, schema: str) -> None:
    capture.create_table()
    capture.tailrace.connections["source"] = capture.source.create_user(schema, password="secret").url
    role = f"{schema}_role"
    capture.source.execute(f"""
        create role {role}; grant replication slave, replication client, lock tables on *.* to {role};
        grant {role} to {schema}; set default role {role} {"for" if capture.source.is_mariadb else "to"} {schema}
    """)

    capture.load()

    capture.load_changes_and_compare("delete from orders where id = 1")


@pytest.mark.parametrize(
    ("engine", "name", "value"),
    [
        ("mariadb", "binlog_format", "MIXED"),
        *mark_slow(
            ("mariadb", "binlog_row_image", "MINIMAL"),
            ("mariadb", "log_bin_compress", 1),
            ("mysql", "binlog_format", "STATEMENT"),
            ("mysql", "binlog_row_image", "NOBLOB"),
            ("mysql", "binlog_row_value_options", "PARTIAL_JSON"),
        ),
    ],
    indirect=["engine"],
)
def test_plan_lists_a_wrong_setting(
    capture: Capture, set_global: Callable[[str, object], None], name: str, value: object
) -> None:
    capture.create_table()
    set_global(name, value)

    (statement,) = get_missing_grants(capture)

    assert_contains(statement, name)
    assert_contains(capture.load_expecting_error(), statement)
    capture.source.execute(statement)
    capture.load_and_compare()


@pytest.mark.slow
@on_mariadb
def test_plan_reports_that_the_binlog_is_off(capture: Capture, mariadb: MySqlServer, schema: str) -> None:
    capture.source = mariadb.create_database(schema)
    capture.tailrace.connections["source"] = capture.source.url
    capture.create_table()

    assert_contains(" ".join(get_missing_grants(capture)), "log_bin")
    assert_contains(capture.load_expecting_error(), "log_bin")

    mariadb.admin.execute(f"drop database {schema}")


@pytest.mark.slow
@on_mariadb
def test_a_database_that_the_binlog_omits_is_refused(capture: Capture, schema: str) -> None:
    with MariaDb(settings={**BINLOG_SETTINGS, "binlog-ignore-db": schema}) as server:
        capture.source = server.create_database(schema)
        capture.tailrace.connections["source"] = capture.source.url
        capture.create_table()

        assert_contains(capture.load_expecting_error(), "binlog_ignore_db")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("definition", "expected_error"),
    [
        ("table orders (id int, status text)", "primary key"),
        ("table orders (id int primary key) engine = MyISAM", "InnoDB"),
        ("view orders as select 1 as id", "InnoDB"),
        ("table orders (id int primary key, status text character set sjis)", "character set"),
        ("table orders (id int primary key, status enum('😀'))", '"status"'),
    ],
)
def test_a_table_that_cannot_be_captured_is_refused(capture: Capture, definition: str, expected_error: str) -> None:
    capture.source.execute(f"create {definition}")
    capture.entries["orders"] = {}

    assert_contains(capture.call("plan").table["error"], expected_error)
    assert_contains(capture.load_expecting_error(), expected_error)

    assert capture.target.list_tables() == []


@pytest.mark.slow
@on_mariadb
@pytest.mark.parametrize("clause", ["add system versioning", "modify status text compressed"])
def test_a_table_with_a_mariadb_feature_is_refused(capture: Capture, clause: str) -> None:
    capture.create_table()
    capture.source.execute(f"alter table orders {clause}")

    assert_contains(capture.load_expecting_error(), "a job without `capture`")


def create_child_table(capture: Capture, action: str) -> None:
    capture.create_table("parents")
    columns = f"id int primary key, parent_id int, foreign key (parent_id) references parents (id) {action}"
    capture.create_table("orders", columns, "(1, 1), (2, 2)")


@on_mariadb
@pytest.mark.parametrize("action", ["on delete cascade", *mark_slow("on update cascade", "on delete set null")])
def test_a_cascading_foreign_key_is_refused(capture: Capture, action: str) -> None:
    create_child_table(capture, action)

    assert_contains(capture.load_expecting_error(), "cascading foreign key", action.upper())

    assert capture.target.list_tables() == ["parents"]


@on_mysql
def test_mysql_logs_the_changes_of_a_cascading_foreign_key(capture: Capture) -> None:
    """From 9.6, MySQL applies foreign keys above the storage engine."""
    create_child_table(capture, "on delete cascade on update cascade")
    capture.load()

    capture.load_changes_and_compare("delete from parents where id = 1; update parents set id = 9 where id = 2")

    assert capture.target.fetch_rows("select * from orders") == [(2, 9)]


@pytest.mark.slow
def test_a_restricting_foreign_key_is_accepted(capture: Capture) -> None:
    create_child_table(capture, "on delete restrict")
    capture.load()

    capture.load_changes_and_compare("delete from orders where id = 1; delete from parents where id = 1")


@pytest.mark.slow
def test_discover_writes_a_job_that_captures(capture: Capture) -> None:
    capture.create_table()
    arguments = ["discover", "source", "--schema", capture.source.database, "--target", "dwh", "--capture"]
    job = capture.tailrace.call(*arguments).expect().stdout
    capture.tailrace.run(job).expect()
    capture.source.execute("delete from orders where id = 1")

    assert capture.tailrace.run(job).expect().report["capture"]["position"].startswith("binlog.")

    capture.assert_equal()
