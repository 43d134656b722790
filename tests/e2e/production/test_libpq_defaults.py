"""Parameters that a URL omits come from libpq's environment variables and password file."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from e2e.production.session_probe import Session, SessionProbe
from harness import Certificates, Cluster, Etcd, Job, Postgres, Tailrace
from harness.assertions import assert_contains, assert_table_failed
from harness.ports import HOST

PASSWORD = r"se:cr\et#1"
ESCAPED_PASSWORD = r"se\:cr\\et#1"
URL_PASSWORD = "se%3Acr%5Cet%231"
DEFAULT_SOCKET_DIRECTORY = Path("/tmp")


@pytest.fixture(scope="module")
def server(certificates: Certificates) -> Iterator[Postgres]:
    """The role "reader" needs a password. A socket's name has the port, so none can be another server's."""
    hba = ["local all reader scram-sha-256", "host all reader all scram-sha-256"]
    with Postgres(hba=hba, tls=certificates) as started:
        started.process.configure({"unix_socket_directories": f"{started.directory},{DEFAULT_SOCKET_DIRECTORY}"})
        started.restart()
        started.admin.create_role("reader", password=PASSWORD)
        for name in ("shop", "reader"):
            started.create_database(name)
        yield started


@pytest.fixture
def url(server: Postgres) -> str:
    """A URL without a password."""
    return f"postgres://reader@{HOST}:{server.port}/shop"


def test_the_password_comes_from_pgpassword(probe: SessionProbe, url: str) -> None:
    assert probe.connect(url, PGPASSWORD=PASSWORD).login == "reader"


def test_the_first_matching_line_of_pgpass_is_used(probe: SessionProbe, server: Postgres, url: str) -> None:
    lines = [
        "# *:*:*:*:a comment",
        "db.invalid:*:*:*:another host",
        "*:1:*:*:another port",
        "*:*:postgres:*:another database",
        "*:*:*:writer:another user",
        f"{HOST}:{server.port}:*:reader:{ESCAPED_PASSWORD}",
        "*:*:*:*:a later line",
    ]
    probe.write_password_file("\r\n".join(lines))

    assert probe.connect(url).login == "reader"


def test_password_precedence_is_url_pgpassword_pgpassfile_pgpass(probe: SessionProbe, url: str) -> None:
    probe.write_password_file("*:*:*:*:wrong")
    correct_file = probe.write_password_file(f"*:*:*:*:{ESCAPED_PASSWORD}", "right")
    wrong_file = probe.write_password_file("*:*:*:*:wrong", "wrong")

    assert probe.connect(url, PGPASSFILE=correct_file).login == "reader"
    assert probe.connect(url, PGPASSFILE=wrong_file, PGPASSWORD=PASSWORD).login == "reader"
    assert probe.connect(url.replace("@", f":{URL_PASSWORD}@"), PGPASSWORD="wrong").login == "reader"


def test_a_pgpass_that_others_can_read_is_ignored(probe: SessionProbe, url: str) -> None:
    probe.write_password_file(f"*:*:*:*:{ESCAPED_PASSWORD}", mode=0o644)

    assert_table_failed(probe.run(url), "password")


def test_each_host_has_its_own_line_in_pgpass(probe: SessionProbe, server: Postgres) -> None:
    empty_directory = str(probe.home).replace("/", "%2F")
    probe.write_password_file(f"{probe.home}:*:*:*:wrong\n{HOST}:*:*:*:{ESCAPED_PASSWORD}")

    session = probe.connect(f"postgres://reader@{empty_directory}:{server.port},{HOST}:{server.port}/shop")

    assert session == Session("reader", "shop", server.port, "tls")


def test_a_wrong_password_is_not_printed(probe: SessionProbe, url: str) -> None:
    result = probe.run(url, PGPASSWORD="hunter2", TAILRACE_LOG="trace")

    assert_table_failed(result, "password authentication failed")
    assert "hunter2" not in result.stdout + result.stderr


def test_a_url_of_only_a_database_takes_the_rest_from_variables(probe: SessionProbe, server: Postgres) -> None:
    variables = {"PGHOST": str(server.directory), "PGPORT": str(server.port), "PGUSER": "reader"}
    probe.write_password_file(f"{server.directory}:{server.port}:shop:reader:{ESCAPED_PASSWORD}")

    assert probe.connect("postgres:///shop", **variables) == Session("reader", "shop", server.port, "socket")


def test_no_host_means_the_default_socket(tailrace: Tailrace, probe: SessionProbe, server: Postgres) -> None:
    del tailrace.env["PGHOST"]
    # libpq looks the default socket up as "localhost".
    probe.write_password_file(f"localhost:*:*:*:{ESCAPED_PASSWORD}")

    session = probe.connect(f"postgres:///shop?port={server.port}&user=reader")

    assert session == Session("reader", "shop", server.port, "socket")


def test_pgdatabase_applies_before_the_users_name(probe: SessionProbe, server: Postgres) -> None:
    url = f"postgres://reader:{URL_PASSWORD}@{HOST}:{server.port}"

    assert probe.connect(url, PGDATABASE="shop").database == "shop"
    assert probe.connect(url).database == "reader"


def test_pgsslmode_applies_to_tcp_only(probe: SessionProbe, server: Postgres) -> None:
    socket_url = f"postgres:///shop?host={server.directory}&port={server.port}&user=postgres"

    assert probe.connect(server.url, PGSSLMODE="disable").transport == "tcp"
    assert probe.connect(socket_url, PGSSLMODE="require").transport == "socket"


def test_the_url_overrides_every_variable(probe: SessionProbe, server: Postgres, url: str) -> None:
    variables = {"PGPORT": str(probe.target.port), "PGUSER": "postgres", "PGDATABASE": "reader", "PGSSLMODE": "disable"}

    session = probe.connect(url.replace("@", f":{URL_PASSWORD}@") + "?sslmode=require", **variables)

    assert session == Session("reader", "shop", server.port, "tls")


def test_a_cluster_uses_the_workers_password_for_configured_connections_only(
    tailrace: Tailrace, probe: SessionProbe, etcd: Etcd, url: str
) -> None:
    tailrace.connections["source"] = url
    entry = probe.job["tables"][0]
    tables_query = f"select '{url}' as source, 'select 1 as n' as query, '{entry['into']}' as into, 'replace' as mode"
    jobs_with_urls: list[Job] = [
        probe.job | {"source": url},
        {"tables": [entry | {"source": url}]},
        {"tables_from": {"connection": "dwh", "query": tables_query}},
    ]

    with Cluster(tailrace, etcd=etcd, workers=1, env={"PGPASSWORD": PASSWORD}) as cluster:
        for job_with_url in jobs_with_urls:
            assert_contains(cluster.submit(job_with_url).expect(2).stderr, "name")
        assert probe.target.list_tables() == []

        cluster.submit(probe.job, env={"PGPASSWORD": "the client's"}).expect()

    assert probe.read_session().login == "reader"
