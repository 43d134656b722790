"""Of several hosts in a URL, the one that libpq would choose is used."""

import socket
from collections.abc import Iterator

import psycopg
import pytest

from e2e.production.session_probe import SessionProbe
from harness import Postgres
from harness.assertions import assert_table_failed
from harness.ports import HOST

Ports = dict[str, int]


@pytest.fixture(scope="module")
def ports() -> Iterator[Ports]:
    """The transactions of the role "reader" are read-only by default. "silent" accepts and never responds."""
    with Postgres() as primary, socket.create_server((HOST, 0)) as unresponsive_listener:
        primary.admin.create_role("reader")
        primary.admin.execute("alter role reader set default_transaction_read_only = on")
        with primary.create_standby() as standby:
            yield {"primary": primary.port, "standby": standby.port, "silent": unresponsive_listener.getsockname()[1]}


def build_url(ports: Ports, hosts: str, user: str, parameters: str) -> str:
    addresses = ",".join(f"{HOST}:{ports[host]}" for host in hosts.split(","))
    return f"postgres://{user}@{addresses}/postgres?{parameters}"


@pytest.mark.parametrize(
    ("attributes", "hosts", "user", "expected_host"),
    [
        ("any", "standby,primary", "postgres", "standby"),
        ("read-write", "standby,primary", "postgres", "primary"),
        ("read-only", "primary,standby", "postgres", "standby"),
        ("read-only", "primary,standby", "reader", "primary"),
        ("primary", "standby,primary", "reader", "primary"),
        ("standby", "primary,standby", "reader", "standby"),
        ("prefer-standby", "primary,standby", "reader", "standby"),
        ("prefer-standby", "primary", "reader", "primary"),
    ],
)
def test_target_session_attrs_chooses_as_libpq_does(
    probe: SessionProbe, ports: Ports, attributes: str, hosts: str, user: str, expected_host: str
) -> None:
    url = build_url(ports, hosts, user, f"target_session_attrs={attributes}")
    with psycopg.connect(url) as reference:
        assert reference.info.port == ports[expected_host]

    assert probe.connect(url).port == ports[expected_host]


def test_no_host_with_the_attributes_is_an_error(probe: SessionProbe, ports: Ports) -> None:
    result = probe.run(build_url(ports, "primary", "reader", "target_session_attrs=standby"))

    assert_table_failed(result, "target_session_attrs")
    assert probe.target.list_tables() == []


def test_an_unresponsive_first_host_is_skipped(probe: SessionProbe, ports: Ports) -> None:
    url = build_url(ports, "silent,primary", "reader", "connect_timeout=1")

    assert probe.connect(url).port == ports["primary"]


@pytest.mark.slow
def test_prefer_standby_uses_the_primary_if_the_standby_is_unresponsive(probe: SessionProbe, ports: Ports) -> None:
    url = build_url(ports, "primary,silent", "reader", "connect_timeout=1&target_session_attrs=prefer-standby")

    assert probe.connect(url).port == ports["primary"]
