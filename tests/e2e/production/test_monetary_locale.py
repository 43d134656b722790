"""A role's `lc_monetary` changes no amount. Greenplum 6 does not pass a session's value on to new reader processes."""

import subprocess
from collections.abc import Iterator
from decimal import Decimal

import pytest

from e2e.production.roles import create_role
from harness import Greenplum, Schema, Tailrace, find_greenplum_home
from harness.greenplum import NOT_INSTALLED
from harness.jobs import build_job

# These tests start a cluster of their own.
pytestmark = pytest.mark.slow

# It writes 1234.56 as "1.234,56 EUR", and reads "1,234.56" as another amount.
LOCALE = "de_DE.UTF-8"
AMOUNTS = [Decimal("-7.05"), Decimal("0.10"), Decimal("12.34"), Decimal("1234.56")]


@pytest.fixture(scope="module")
def greenplum() -> Iterator[Greenplum]:
    """A cluster of its own, since a server finds locales through its environment."""
    if find_greenplum_home() is None:
        pytest.skip(NOT_INSTALLED)
    server = Greenplum()
    command = ["localedef", "--inputfile=de_DE", "--charmap=UTF-8", str(server.directory / LOCALE)]
    compiled = subprocess.run(command, capture_output=True, text=True)
    for node in (server.coordinator, *server.segments):
        node.env["LOCPATH"] = str(server.directory)
    with server:
        if compiled.returncode != 0:
            pytest.skip(f"localedef cannot compile {LOCALE}; install Debian's `locales`: {compiled.stderr}")
        server.create_database("dwh")
        yield server


def create_prices(database: Schema) -> None:
    database.execute("create table prices (id integer, amount money)")
    database.execute("insert into prices select n, (%s::numeric[])[n] from generate_series(1, 4) n", [AMOUNTS])


def read_amounts(database: Schema, table: str) -> list[Decimal]:
    return database.fetch_column(f"select amount::numeric from {table} order by id")


@pytest.mark.parametrize("load_path", ["native", "segments", "copy"])
def test_amounts_are_loaded_into_a_target_unchanged(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, load_path: str
) -> None:
    create_prices(source)
    tailrace.connections["dwh"] = create_role(greenplum_target, "loader", {"lc_monetary": LOCALE}).url

    report = tailrace.run(build_job(source, "prices", load_path=load_path, distributed_by="id")).expect().table

    # An amount that the segments reject would be loaded again through COPY.
    assert (report["load_path"], report["retries"]) == (load_path, 0)
    assert read_amounts(greenplum_target, "prices") == AMOUNTS


@pytest.mark.parametrize("read_path", ["segments", "copy"])
def test_amounts_are_read_from_a_source_unchanged(
    tailrace: Tailrace, greenplum_target: Schema, postgres_target: Schema, read_path: str
) -> None:
    source = greenplum_target
    create_prices(source)
    # The grouping moves rows between segments, so a reader process formats `label`.
    source.execute("""
        create view labelled as
        select min(id) as id, min(amount) as amount, amount::text as label from prices group by amount::text
    """)
    tailrace.connections["source"] = create_role(source, "reader", {"lc_monetary": LOCALE}).url
    tailrace.connections["dwh"] = postgres_target.url

    tailrace.run(build_job(source, "labelled", read_path=read_path)).expect()

    assert read_amounts(postgres_target, "labelled") == AMOUNTS
    assert postgres_target.fetch_column("select label from labelled order by id") == [
        "-$7.05",
        "$0.10",
        "$12.34",
        "$1,234.56",
    ]
