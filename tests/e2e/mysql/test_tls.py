"""`sslmode` and the certificate parameters have the same semantics as for PostgreSQL."""

from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import urlencode

import pytest

from e2e.mysql.orders_job import mark_slow_after
from harness import Certificates, MySqlServer, Schema, Tailrace

TLS, PLAIN, REFUSED = "tls", "plain", "refused"

ConnectionProbe = Callable[..., str]


@pytest.fixture(scope="module")
def tls_server(server: MySqlServer, authority: Certificates) -> Iterator[MySqlServer]:
    with type(server)(tls=authority) as started:
        for user, options in {"tls_only": "require ssl", "client": "require x509"}.items():
            started.admin.create_user(user, options, password="secret")
        yield started


@pytest.fixture
def probe_connection(
    tailrace: Tailrace, postgres_target: Schema, tls_server: MySqlServer, tmp_path: Path
) -> ConnectionProbe:
    """A function that runs a load and returns TLS or PLAIN, as reported by the server, or REFUSED."""
    tailrace.env["HOME"] = str(tmp_path)
    status_schema = "information_schema" if tls_server.is_mariadb else "performance_schema"
    query = f"select variable_value <> '' as tls from {status_schema}.session_status where variable_name = 'Ssl_cipher'"

    def probe(
        source_server: MySqlServer = tls_server, login: str = "root", host: str = "localhost", **parameters: object
    ) -> str:
        prefix = "jdbc:" if {"useSSL", "sslMode"} & set(parameters) else ""
        tailrace.connections["source"] = (
            f"{prefix}mysql://{login}@{host}:{source_server.port}/mysql?{urlencode(parameters)}"
        )
        result = tailrace.run(
            {"tables": [{"query": query, "into": postgres_target.qualify_table("seen"), "mode": "replace"}]}
        )
        if result.code == 0:
            return TLS if postgres_target.fetch_value("select * from seen") else PLAIN
        assert any(fragment in result.stderr for fragment in ("sslmode", "sslrootcert", "Access denied")), result
        return REFUSED

    return probe


@pytest.mark.parametrize(
    ("mode", "expected"),
    mark_slow_after(
        [
            ({}, [TLS, TLS, PLAIN]),
            ({"sslmode": "disable"}, [PLAIN, REFUSED, PLAIN]),
            ({"sslmode": "allow"}, [PLAIN, TLS, PLAIN]),
            ({"sslmode": "require"}, [TLS, TLS, REFUSED]),
            ({"useSSL": "false"}, [PLAIN, REFUSED, PLAIN]),
            ({"sslMode": "REQUIRED"}, [TLS, TLS, REFUSED]),
        ]
    ),
    ids=str,
)
def test_sslmode_controls_encryption(
    probe_connection: ConnectionProbe, server: MySqlServer, mode: dict[str, str], expected: list[str]
) -> None:
    assert [
        probe_connection(**mode),
        probe_connection(login="tls_only:secret", **mode),
        probe_connection(server, **mode),
    ] == expected


@pytest.mark.parametrize(
    ("sslmode", "expected"),
    mark_slow_after(
        [
            ("verify-full", [TLS, REFUSED, REFUSED, REFUSED]),
            ("verify-ca", [TLS, TLS, REFUSED, REFUSED]),
            ("require", [TLS, TLS, REFUSED, TLS]),
        ]
    ),
)
def test_sslmode_controls_certificate_verification(
    probe_connection: ConnectionProbe,
    authority: Certificates,
    certificates: Certificates,
    sslmode: str,
    expected: list[str],
) -> None:
    trusted = probe_connection(sslmode=sslmode, sslrootcert=authority.ca)
    wrong_host_name = probe_connection(host="127.0.0.1", sslmode=sslmode, sslrootcert=authority.ca)
    other_authority = probe_connection(sslmode=sslmode, sslrootcert=certificates.ca)
    no_authority = probe_connection(sslmode=sslmode)

    assert [trusted, wrong_host_name, other_authority, no_authority] == expected


def test_a_client_certificate(probe_connection: ConnectionProbe, authority: Certificates) -> None:
    identity = {"sslcert": authority.client.certificate, "sslkey": authority.client.key}

    assert probe_connection(login="client:secret", sslmode="require", **identity) == TLS
    assert probe_connection(login="client:secret", sslmode="require") == REFUSED
