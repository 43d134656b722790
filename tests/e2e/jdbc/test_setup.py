"""Locating Java, the jars and the driver, and redacting the password."""

import shutil
from pathlib import Path

import pytest

from e2e.jdbc.jdbc_source import JdbcSource, parametrize_databases
from harness import Result, Schema
from harness.assertions import assert_contains
from harness.jdbc import H2, Derby


def get_failure_output(result: Result) -> str:
    """Asserts that the command failed, and returns its stdout and stderr."""
    assert result.code in (1, 2), result
    return result.stdout + result.stderr


def test_a_missing_jar_is_named(jdbc_source: JdbcSource) -> None:
    jdbc_source.configure(jars=["/no/such/ojdbc11.jar"])

    assert_contains(get_failure_output(jdbc_source.run()), "/no/such/ojdbc11.jar")


def test_a_missing_driver_class_is_named(jdbc_source: JdbcSource) -> None:
    jdbc_source.configure(driver="oracle.jdbc.OracleDriver")

    assert_contains(get_failure_output(jdbc_source.run()), "oracle.jdbc.OracleDriver", "jars")


def test_a_url_with_no_matching_driver_is_named(jdbc_source: JdbcSource) -> None:
    jdbc_source.configure(url="jdbc:oracle:thin:reader/t0p-secret@//127.0.0.1:1/erp")

    output = get_failure_output(jdbc_source.run())

    assert_contains(output, "jdbc:oracle", "jars")
    assert "t0p-secret" not in output


@parametrize_databases("derby")
def test_a_class_that_the_driver_needs_is_named(jdbc_source: JdbcSource, derby: Derby) -> None:
    jdbc_source.configure(jars=[str(jar) for jar in derby.driver.glob("derbyclient-*")])

    assert_contains(get_failure_output(jdbc_source.run()), "org.apache.derby.shared")


def test_a_missing_java_is_named(jdbc_source: JdbcSource, tmp_path: Path) -> None:
    assert_contains(
        get_failure_output(jdbc_source.tailrace.run(jdbc_source.build_job(), env={"JAVA_HOME": "/no/jdk"})),
        "/no/jdk",
        "JAVA_HOME",
    )

    # The harness starts each process through this program.
    (tmp_path / "setpriv").symlink_to(shutil.which("setpriv"))
    assert_contains(
        get_failure_output(
            jdbc_source.tailrace.run(jdbc_source.build_job(), env={"JAVA_HOME": "", "PATH": str(tmp_path)})
        ),
        "Java",
    )


def test_a_bad_java_option_is_named(jdbc_source: JdbcSource) -> None:
    jdbc_source.configure(java_options=["-XX:+NoSuchOption"])

    assert_contains(get_failure_output(jdbc_source.run()), "NoSuchOption")


def test_a_first_run_with_the_class_path_and_a_password_from_variables(
    jdbc_source: JdbcSource, h2: H2, tmp_path: Path
) -> None:
    jdbc_source.create_orders()
    jdbc_source.configure(jars=None, driver="org.h2.Driver", password="${SHOP_PASSWORD}")
    (jar,) = h2.driver.iterdir()
    jdbc_source.tailrace.env |= {
        "CLASSPATH": str(jar),
        "SHOP_PASSWORD": h2.PASSWORD,
        "XDG_CACHE_HOME": str(tmp_path / "a b"),
    }

    jdbc_source.load(split_rows=10)

    jdbc_source.assert_copied()


def test_an_embedded_database_loads_through_one_connection(jdbc_source: JdbcSource, tmp_path: Path) -> None:
    create_table_sql = 'create table if not exists "t" ("id" int primary key) as select x from system_range(1, 30)'
    jdbc_source.configure(url=f"jdbc:h2:{tmp_path}/embedded", properties={"INIT": create_table_sql}, max_connections=1)

    jdbc_source.load_all({"from": "t", "into": jdbc_source.target.qualify_table("t"), "split_rows": 10})

    assert jdbc_source.target.count_rows("t") == 30


@parametrize_databases("postgresql")
def test_without_jars_the_native_driver_reads_postgresql(jdbc_source: JdbcSource, source: Schema) -> None:
    jdbc_source.create_orders()
    jdbc_source.tailrace.connections["source"] = f"jdbc:postgresql://127.0.0.1:{source.port}/source?user=postgres"

    report = jdbc_source.tailrace.run(jdbc_source.build_job(), env={"JAVA_HOME": "/no/jdk"}).expect().table

    assert report["consistency"] == "snapshot"


@pytest.mark.parametrize(
    ("suffix", "settings"),
    [
        ("", {"password": "t0p-secret"}),
        # H2 includes the full URL in the error for this malformed URL.
        (";PASSWORD=t0p-secret;oops", {"password": None}),
    ],
    ids=["refused", "repeated"],
)
def test_no_error_shows_the_password(
    jdbc_source: JdbcSource, h2: H2, suffix: str, settings: dict[str, str | None]
) -> None:
    jdbc_source.configure(url=h2.url + suffix, **settings)

    output = get_failure_output(jdbc_source.tailrace.run(jdbc_source.build_job(), env={"TAILRACE_LOG": "trace"}))

    assert_contains(output, "URL format error" if suffix else "Wrong user name or password")
    assert "t0p-secret" not in output


def test_no_report_or_ledger_shows_the_password(jdbc_source: JdbcSource, h2: H2) -> None:
    jdbc_source.create_orders()
    jdbc_source.configure(url=f"{h2.url};PASSWORD={h2.PASSWORD}", password=None)
    keys = {"mode": "merge", "cursor": "id"}

    results = [jdbc_source.run(**keys).expect(), jdbc_source.call("plan", **keys).expect()]

    ledger = [
        jdbc_source.target.fetch_rows(f"select * from tailrace.{table}")
        for table in jdbc_source.target.list_tables_in("tailrace")
    ]
    assert h2.PASSWORD not in repr([results, ledger])
