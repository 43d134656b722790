"""`sslmode` and the certificate files behave as in libpq, which is the reference for each source URL."""

from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import urlencode

import psycopg
import pytest

from harness import Certificates, Greenplum, Postgres, Schema, Tailrace
from harness.assertions import assert_contains, assert_copied
from harness.jobs import Json, build_job
from harness.orders import create_orders

TLS, PLAIN, REFUSED = "tls", "plain", "refused"
ENCRYPTION_QUERY = f"select case when ssl then '{TLS}' else '{PLAIN}' end from pg_stat_ssl where pid = pg_backend_pid()"
HBA = [
    "hostnossl all tls_only 127.0.0.1/32 reject",
    "hostssl all plain_only 127.0.0.1/32 reject",
    "hostssl all client 127.0.0.1/32 cert",
]

TransportProbe = Callable[[str], str]


@pytest.fixture(scope="module")
def tls_server(authority: Certificates) -> Iterator[Postgres]:
    with Postgres(tls=authority, hba=HBA) as server:
        for role in ("either", "tls_only", "plain_only", "client"):
            server.admin.create_role(role)
        yield server


@pytest.fixture
def probe_transport(
    tailrace: Tailrace, postgres_target: Schema, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> TransportProbe:
    """Returns a function that maps a source URL to TLS, PLAIN or REFUSED, and asserts that libpq agrees."""
    # Tailrace and libpq look for default files in ~/.postgresql.
    monkeypatch.setenv("HOME", str(tmp_path))

    def probe_with_libpq(url: str) -> str:
        try:
            with psycopg.connect(url) as connection:
                return str(connection.execute(ENCRYPTION_QUERY).fetchall()[0][0])
        except psycopg.OperationalError:
            return REFUSED

    def probe_and_compare(url: str) -> str:
        tailrace.connections["source"] = url
        table = {"query": ENCRYPTION_QUERY, "into": postgres_target.qualify_table("seen"), "mode": "replace"}
        result = tailrace.run({"tables": [table]})
        if result.code != 0:
            assert any(remedy in result.stderr for remedy in ("sslmode", "sslrootcert", "pg_hba.conf")), result
        transport = postgres_target.fetch_value("select * from seen") if result.code == 0 else REFUSED
        assert transport == probe_with_libpq(url), result
        return str(transport)

    return probe_and_compare


def build_url(server: Postgres, user: str = "either", host: str = "localhost", **parameters: object) -> str:
    return f"postgres://{user}@{host}:{server.port}/postgres?{urlencode(parameters)}"


@pytest.mark.parametrize(
    ("sslmode", "expected"),
    [
        (None, [TLS, TLS, PLAIN, PLAIN]),
        ("disable", [PLAIN, REFUSED, PLAIN, PLAIN]),
        ("allow", [PLAIN, TLS, PLAIN, PLAIN]),
        ("prefer", [TLS, TLS, PLAIN, PLAIN]),
        ("require", [TLS, TLS, REFUSED, REFUSED]),
    ],
)
def test_sslmode_determines_encryption(
    probe_transport: TransportProbe, tls_server: Postgres, postgres: Postgres, sslmode: str | None, expected: list[str]
) -> None:
    mode = {"sslmode": sslmode} if sslmode else {}
    logins = [(tls_server, "either"), (tls_server, "tls_only"), (tls_server, "plain_only"), (postgres, "postgres")]

    assert [probe_transport(build_url(server, user, **mode)) for server, user in logins] == expected


@pytest.mark.parametrize(
    ("sslmode", "expected"),
    [
        ("prefer", [TLS, TLS, PLAIN, TLS]),
        ("require", [TLS, TLS, REFUSED, TLS]),
        ("verify-ca", [TLS, TLS, REFUSED, REFUSED]),
        ("verify-full", [TLS, REFUSED, REFUSED, REFUSED]),
    ],
)
def test_sslmode_determines_certificate_verification(
    probe_transport: TransportProbe,
    tls_server: Postgres,
    authority: Certificates,
    certificates: Certificates,
    sslmode: str,
    expected: list[str],
) -> None:
    valid_url = build_url(tls_server, sslmode=sslmode, sslrootcert=authority.ca)
    wrong_hostname_url = build_url(tls_server, host="127.0.0.1", sslmode=sslmode, sslrootcert=authority.ca)
    wrong_ca_url = build_url(tls_server, sslmode=sslmode, sslrootcert=certificates.ca)
    no_ca_url = build_url(tls_server, sslmode=sslmode)

    assert [probe_transport(case) for case in (valid_url, wrong_hostname_url, wrong_ca_url, no_ca_url)] == expected


def test_the_default_root_certificate(
    probe_transport: TransportProbe, tls_server: Postgres, authority: Certificates, tmp_path: Path
) -> None:
    (tmp_path / ".postgresql").mkdir()
    (tmp_path / ".postgresql/root.crt").write_bytes(authority.ca.read_bytes())

    assert probe_transport(build_url(tls_server, sslmode="verify-full")) == TLS


def test_a_client_certificate(probe_transport: TransportProbe, tls_server: Postgres, authority: Certificates) -> None:
    identity: Json = {"sslcert": authority.client.certificate, "sslkey": authority.client.key}

    assert probe_transport(build_url(tls_server, "client", sslmode="require", **identity)) == TLS
    assert probe_transport(build_url(tls_server, "client", sslmode="require")) == REFUSED


def test_a_greenplum_target_with_tls_files_from_the_connections_file(
    tailrace: Tailrace, source: Schema, certificates: Certificates, authority: Certificates, greenplum: Greenplum
) -> None:
    create_orders(source)
    with Greenplum(tls=certificates, hba=HBA) as server:
        server.admin.create_role("client", "superuser")
        settings = {
            "url": f"postgres://client@127.0.0.1:{server.port}/postgres",
            "sslmode": "verify-full",
            "sslcert": certificates.client.certificate,
            "sslkey": certificates.client.key,
        }
        tailrace.connections["dwh"] = settings | {"sslrootcert": authority.ca}
        assert_contains(tailrace.run(build_job(source)).expect(1).table["error"], "certificate", "sslrootcert")

        tailrace.connections["dwh"] = settings | {"sslrootcert": certificates.ca}
        tailrace.run(build_job(source, load_path="segments")).expect()

        assert_copied(source, server.admin, source.qualify_table("orders"))
