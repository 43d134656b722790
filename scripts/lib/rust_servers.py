"""Starts the servers for the connectors' Rust tests, and returns their addresses as environment variables."""

from collections.abc import Callable
from contextlib import ExitStack

import pytest

from harness import Greenplum, MariaDb, Postgres, find_cloudberry_home, find_greenplum_home
from harness.clickhouse import ClickHouse
from harness.greenplum import CLOUDBERRY_NOT_INSTALLED, NOT_INSTALLED
from harness.jdbc import H2
from harness.s3 import S3

Variables = dict[str, str]


def _start_postgres(cleanup: ExitStack) -> Variables:
    return {"TAILRACE_TEST_POSTGRES": cleanup.enter_context(Postgres()).url}


def _start_greenplum(cleanup: ExitStack) -> Variables:
    if find_greenplum_home() is None:
        pytest.skip(NOT_INSTALLED)
    return {"TAILRACE_TEST_GREENPLUM": cleanup.enter_context(Greenplum()).url}


def _start_cloudberry(cleanup: ExitStack) -> Variables:
    home = find_cloudberry_home()
    if home is None:
        pytest.skip(CLOUDBERRY_NOT_INSTALLED)
    return {"TAILRACE_TEST_CLOUDBERRY": cleanup.enter_context(Greenplum(home=home)).url}


def _start_mysql(cleanup: ExitStack) -> Variables:
    return {"TAILRACE_TEST_MYSQL": cleanup.enter_context(MariaDb()).create_database("conformance").url}


def _start_jdbc(cleanup: ExitStack) -> Variables:
    server = cleanup.enter_context(H2())
    (jar,) = server.driver.glob("*.jar")
    url = f"{server.url};USER={server.USER};PASSWORD={server.PASSWORD}"
    return {"TAILRACE_TEST_JDBC": url, "TAILRACE_TEST_JDBC_JAR": str(jar)}


def _start_s3(cleanup: ExitStack) -> Variables:
    return {"TAILRACE_TEST_S3": cleanup.enter_context(S3()).get_file_store("conformance").url}


def _start_clickhouse(cleanup: ExitStack) -> Variables:
    return {"TAILRACE_TEST_CLICKHOUSE": cleanup.enter_context(ClickHouse()).create_database("conformance").url}


# Each key is a substring of the names of the tests that need the server. An unavailable server calls `pytest.skip`.
SERVERS: dict[str, Callable[[ExitStack], Variables]] = {
    "postgres": _start_postgres,
    "greenplum": _start_greenplum,
    "cloudberry": _start_cloudberry,
    "mysql": _start_mysql,
    "jdbc": _start_jdbc,
    "s3": _start_s3,
    "clickhouse": _start_clickhouse,
}
