"""The source role's privileges, and authentication of the replication connection."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pytest

from e2e.capture.scenario import Capture, get_table_report
from harness import Certificates, Postgres, Schema, Tailrace
from harness.assertions import assert_contains
from harness.error_output import PASSWORD
from harness.postgres import CAPTURE_SETTINGS

HBA = [
    "host all scram_user 127.0.0.1/32 scram-sha-256",
    "host all md5_user 127.0.0.1/32 md5",
    "hostssl all tls_user 127.0.0.1/32 scram-sha-256",
    "hostssl all client 127.0.0.1/32 cert",
    "host all tls_user,client 127.0.0.1/32 reject",
]


def use_reader_role(capture: Capture) -> str:
    """Connects as a role that may only read `orders`."""
    schema = capture.source.schema
    role = capture.source.create_role(f"{schema}_reader")
    capture.commit(f"grant usage on schema {schema} to {role.user}; grant select on orders to {role.user}")
    capture.tailrace.connections["source"] = role.url
    return role.user


def test_an_administrator_runs_the_statements_that_plan_lists(capture: Capture) -> None:
    capture.create_toast_table(where="status <> 'hidden'")
    use_reader_role(capture)
    statements = get_table_report(capture.call("plan", "--json").report)["detail"]["missing_grants"]
    assert_contains("".join(statements), "REPLICATION", "CREATE PUBLICATION", "ADD TABLE")
    assert_contains(capture.load_expecting_error(), "administrator", *statements)
    assert (capture.list_slots(), capture.list_publications()) == ([], [])

    capture.commit(*statements)

    capture.load()
    capture.load_changes_and_compare("update orders set id = 10 where id = 1", "delete from orders where id = 2")
    assert_contains(capture.call("state drop-capture", "--json").expect(1).table["error"], "DROP PUBLICATION")
    assert capture.list_slots() == []


@pytest.mark.slow
def test_the_tables_owner_needs_no_superuser(capture: Capture) -> None:
    capture.create_table()
    role = use_reader_role(capture)
    capture.commit(f"alter role {role} replication; grant create on database source to {role}")
    capture.commit(f"alter table orders owner to {role}")
    capture.load()

    capture.load_changes_and_compare("delete from orders where id = 2")

    capture.call("state drop-capture").expect()
    assert (capture.list_slots(), capture.list_publications()) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("restriction", ["where (id > 2)", "(id)"], ids=["row_filter", "column_list"])
def test_a_restricted_publication_is_refused(capture: Capture, restriction: str) -> None:
    capture.create_table()
    capture.job_keys["slot"] = "shop"
    capture.commit(f"create publication shop for table orders {restriction} with (publish_via_partition_root = true)")

    assert_contains(capture.load_expecting_error(), "row filter or a column list")
    assert capture.list_slots() == []


@pytest.mark.slow
def test_a_publication_for_all_tables_is_refused_and_not_altered(capture: Capture) -> None:
    capture.create_table()
    capture.job_keys["slot"] = "shop"
    capture.commit("create table keyless as select 1", "create publication shop for all tables with (publish = insert)")

    assert_contains(capture.load_expecting_error(), "ALL TABLES")

    assert capture.list_slots() == []
    capture.commit("delete from keyless")


@pytest.mark.slow
def test_an_existing_publication_keeps_its_other_tables(capture: Capture) -> None:
    capture.create_table()
    capture.job_keys["slot"] = "shop"
    capture.commit("create table other (id int primary key)", "create publication shop for table orders, other")
    (statement,) = get_table_report(capture.call("plan", "--json").report)["detail"]["missing_grants"]
    assert_contains(capture.load_expecting_error(), statement, "publish_via_partition_root")
    capture.commit(statement)
    capture.load()

    capture.load_changes_and_compare("delete from orders where id = 1")

    assert capture.list_published_tables() == ["orders", "other"]


@pytest.mark.slow
def test_row_level_security_is_refused(capture: Capture) -> None:
    capture.create_table()
    role = use_reader_role(capture)
    capture.commit(*get_table_report(capture.call("plan", "--json").report)["detail"]["missing_grants"])
    capture.commit(f"alter table orders enable row level security; create policy p on orders to {role} using (id < 3)")

    assert_contains(capture.load_expecting_error(), "row-level security")


@pytest.fixture
def tls_source(source_home: Path, certificates: Certificates, schema: str) -> Iterator[Schema]:
    with Postgres(home=source_home, settings=CAPTURE_SETTINGS, hba=HBA, tls=certificates) as server:
        yield server.admin.create_schema(schema)


@pytest.mark.slow
def test_passwords_and_tls(tls_source: Schema, target: Schema, tailrace: Tailrace, certificates: Certificates) -> None:
    verified = {"sslmode": "verify-full", "sslrootcert": certificates.ca}
    logins = {
        "scram_user": {"sslmode": "disable"},
        "md5_user": {"sslmode": "disable"},
        "tls_user": verified,
        "client": verified | {"sslcert": certificates.client.certificate, "sslkey": certificates.client.key},
    }
    capture = Capture(tls_source, target, tailrace)
    for user, settings in logins.items():
        tls_source.execute(
            f"alter role postgres set password_encryption = '{'md5' if user == 'md5_user' else 'scram-sha-256'}'"
        )
        tls_source.create_role(user, "superuser", password=PASSWORD)
        tailrace.connections["source"] = {"url": replace(tls_source, user=user, password=PASSWORD).url, **settings}
        capture.create_table(f"by_{user}")
        capture.load()

        # The change is larger than a TLS record.
        capture.load_changes_and_compare(f"update by_{user} set status = repeat(md5(id::text), 20000)")
