"""No password or token appears in logs, errors, reports, metrics, the ledger, etcd or --help."""

import gzip
import re
from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import quote

import pytest

from e2e.operations.orders import INCREMENTAL, STAGED, Orders
from harness import Database, Etcd, Postgres, Tailrace, allocate_port
from harness.authentication import TOKEN, AuthenticatedCluster
from harness.markers import on_greenplum

# A substring of the password in both its plain and its URL-encoded form.
PASSWORD_MARKER = "c41d8e7f2a"
PASSWORD = f"p@ss/{PASSWORD_MARKER}:#{PASSWORD_MARKER}"


@pytest.fixture(scope="module")
def password_database() -> Iterator[Database]:
    """A database that checks its owner's password."""
    with Postgres(hba=["host all loader 127.0.0.1/32 scram-sha-256"]) as server:
        role = server.admin.create_role("loader", password=PASSWORD)
        server.create_database("vault", "owner loader")
        yield replace(role, database="vault")


@pytest.fixture
def password_orders(tailrace: Tailrace, password_database: Database, schema: str) -> Orders:
    """An `orders` table whose target is another schema of the same database."""
    tailrace.env["TAILRACE_LOG"] = "trace"
    tailrace.connections |= {"source": password_database.url, "dwh": password_database.url}
    return Orders(password_database.create_schema(schema), password_database.create_schema(f"{schema}_copy")).create()


def read_process_output(tailrace: Tailrace) -> str:
    """Returns the logs, stdout and stderr of all the test's processes."""
    files = [file for file in tailrace.directory.iterdir() if file.suffix in (".log", ".stderr", ".stdout")]
    return "\n".join(file.read_text(errors="replace") for file in files)


def assert_no_secret(text: str) -> None:
    assert text
    assert [line[:300] for line in text.splitlines() if PASSWORD_MARKER in line or TOKEN in line] == []


def dump_ledger(database: Database) -> str:
    return str(
        [database.fetch_rows(f"select * from tailrace.{table}") for table in database.list_tables_in("tailrace")]
    )


def dump_etcd(etcd: Etcd, prefix: str) -> str:
    """Returns the keys and values under `prefix`, decompressed so that they can be searched for secrets."""
    contents = etcd.read_keys(prefix).items()
    return str({key: gzip.decompress(value) if value[:2] == b"\x1f\x8b" else value for key, value in contents})


@pytest.mark.parametrize("password_source", ["file", "environment", "variable", "job", "parameter"])
def test_a_password_is_never_shown(
    tailrace: Tailrace, password_orders: Orders, password_database: Database, password_source: str
) -> None:
    job = password_orders.build_job(**STAGED, **INCREMENTAL, into=password_orders.target.qualify_table("orders"))
    url_without_password = replace(password_database, password=None).url
    if password_source == "environment":
        tailrace.connections.clear()
        tailrace.env |= {"TAILRACE_CONN_SOURCE": password_database.url, "TAILRACE_CONN_DWH": password_database.url}
    elif password_source == "variable":
        tailrace.env["SECRET"] = PASSWORD
        tailrace.connections["source"] = url_without_password.replace("@", ":${SECRET}@")
    elif password_source == "job":
        job |= {"source": password_database.url, "target": password_database.url}
    elif password_source == "parameter":
        job["source"] = f"{url_without_password}?password={quote(PASSWORD, safe='')}"

    file = tailrace.write_job_file(job)
    for command in (["check"], ["resolve"], ["plan"], ["run", "--json"], ["verify"], ["state", "show"]):
        tailrace.call(*command, file).expect()
    tailrace.call("discover", job.get("source", "source"), "--schema", password_orders.source.schema).expect()

    password_orders.assert_loaded()
    assert_no_secret(read_process_output(tailrace) + dump_ledger(password_database))


def test_an_error_never_shows_a_password(
    tailrace: Tailrace, password_orders: Orders, password_database: Database
) -> None:
    urls = [
        replace(password_database, password=f"wrong-{PASSWORD_MARKER}").url,
        replace(password_database, database="missing").url,
        replace(password_database, port=allocate_port()).url,
        f"{password_database.url}?sslmode=require",
        f"{password_database.url}?pasword={PASSWORD_MARKER}",
        password_database.url.replace("postgres:", "postgre:"),
        password_database.url.replace(f":{password_database.port}", ":port"),
        password_database.url.replace(quote(PASSWORD, safe=""), PASSWORD.replace("@", "")),
    ]
    job = password_orders.build_job(into=password_orders.target.qualify_table("orders"))
    runs = [tailrace.start_run({"source": url, **job}) for url in urls]
    runs += [tailrace.start_run({"source": "named", **job}, env={"TAILRACE_CONN_NAMED": url}) for url in urls]
    runs.append(tailrace.start_run(f"source: {password_database.url}\ntarget: [{password_database.url}\n"))
    runs.append(tailrace.start_run(f"sorce: {password_database.url}\n"))
    runs.append(tailrace.start_run({"tables": [{"from": "orders", "mode": password_database.url}]}))

    assert all(run.wait_for_result().code in (1, 2) for run in runs)
    assert_no_secret(read_process_output(tailrace))


def test_a_cluster_neither_stores_nor_shows_a_secret(
    tailrace: Tailrace, password_orders: Orders, password_database: Database, etcd: Etcd
) -> None:
    tailrace.env["TAILRACE_TOKEN"] = TOKEN
    tailrace.connections["mistyped"] = replace(password_database, password=f"wrong-{PASSWORD_MARKER}").url
    job = password_orders.build_job(**STAGED, into=password_orders.target.qualify_table("orders"))

    with AuthenticatedCluster(tailrace, etcd=etcd, workers=1) as cluster:
        cluster.submit(job, "--run-id", "good").expect()
        cluster.submit({"source": "mistyped", **job}, "--run-id", "bad").expect(1)
        cluster.submit({"source": password_database.url, **job}).expect(2)
        cluster.call("plan", tailrace.write_job_file(job)).expect()
        assert cluster.call("runs", env={"TAILRACE_TOKEN": f"wrong-{PASSWORD_MARKER}"}).code != 0
        for command in (["runs"], ["workers"], ["status", "good"], ["status", "bad"]):
            cluster.call(*command, "--json").expect()
        stored = dump_etcd(etcd, cluster.prefix)

    assert "password authentication failed" in stored
    assert_no_secret(read_process_output(tailrace) + stored)


def test_help_shows_no_value_from_the_environment(tailrace: Tailrace) -> None:
    url = f"postgres://loader:{PASSWORD_MARKER}@localhost/vault"
    tailrace.env = {"TAILRACE_TOKEN": TOKEN, "TAILRACE_ETCD_PASSWORD": PASSWORD_MARKER, "TAILRACE_CONN_DWH": url}
    commands_section = tailrace.call("--help").expect().stdout.partition("Commands:")[2].partition("\n\n")[0]
    commands = re.findall(r"^  (\w+)", commands_section, re.MULTILINE)
    assert {"run", "coordinator", "worker"} <= set(commands)

    for command in commands:
        tailrace.call("help", *([] if command == "help" else [command])).expect()
    assert_no_secret(read_process_output(tailrace))


@on_greenplum
def test_the_secret_gpfdist_path_is_never_shown(tailrace: Tailrace, orders: Orders) -> None:
    tailrace.env["TAILRACE_LOG"] = "trace"
    job = orders.build_job(load_path="segments")
    tailrace.run(job).expect()
    tailrace.run(job, "--gpfdist-advertise", f"127.0.0.1:{allocate_port()}").expect(1)
    orders.target.execute("alter table orders add check (amount > 0)")
    orders.source.execute("update orders set amount = 0 where id = 7")
    tailrace.run(job).expect(1)

    assert "gpfdist://" in read_process_output(tailrace)
    assert re.findall(r"gpfdist://\S*/[0-9a-f]{32}", read_process_output(tailrace)) == []
    assert orders.target.count_rows("pg_exttable where urilocation::text ~ 'gpfdist'") == 0
