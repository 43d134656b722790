"""How `read_path` chooses between the segments and COPY, and what it reports if the segments are unavailable."""

import pytest

from harness import Certificates, Cluster, Etcd, Greenplum, Schema, Tailrace, allocate_port
from harness.assertions import assert_contains, assert_copied, assert_table_failed
from harness.jobs import build_job
from harness.orders import create_large_orders, create_orders
from harness.ports import HOST
from harness.proxies.gpfdist import GpfdistProxy


def use_reader_role(tailrace: Tailrace, source: Schema, options: str = "") -> str:
    role = source.create_role(f"{source.schema}_reader", options)
    source.execute(f"""
        grant usage on schema {source.schema} to {role.user};
        alter default privileges in schema {source.schema} grant select on tables to {role.user}
    """)
    tailrace.connections["source"] = role.url
    return role.user


@pytest.fixture(params=["no privilege", "closed port"])
def segment_failure_fragments(request: pytest.FixtureRequest, tailrace: Tailrace, source: Schema) -> list[str]:
    """Makes reading through the segments fail. Returns the substrings expected in the message."""
    if request.param == "no privilege":
        # This lets the role create readable external tables only.
        return [f"ALTER ROLE {use_reader_role(tailrace, source, 'createexttable')} CREATEEXTTABLE", "writable"]
    address = tailrace.env["TAILRACE_GPFDIST_ADVERTISE"] = f"{HOST}:{allocate_port()}"
    return ["cannot reach", address]


def test_auto_chooses_by_size_and_needs_only_the_documented_grant(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, proxy: GpfdistProxy
) -> None:
    use_reader_role(tailrace, source, "createexttable (type = 'writable')")
    create_orders(source, table="small")
    create_large_orders(source)

    tailrace.run(build_job(source, "small")).expect()
    tailrace.run(build_job(source, read_path="copy", into=source.qualify_table("copied"))).expect()
    assert proxy.blocks == []

    report = tailrace.run(build_job(source)).expect().table

    assert proxy.get_sending_segments() == {0, 1}
    assert (report["splits"], report["consistency"], report["retries"]) == (1, "snapshot", 0)
    for table, into in [("small", "small"), ("orders", "copied"), ("orders", "orders")]:
        assert_copied(source, postgres_target, table, into)
    assert source.count_rows("pg_exttable where urilocation::text ~ 'gpfdist'") == 0


def test_auto_falls_back_to_copy_and_reports_the_reason(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, segment_failure_fragments: list[str]
) -> None:
    create_large_orders(source)

    # A segment's own timeout for a gpfdist server is five minutes.
    report = tailrace.run(build_job(source), timeout=60).expect().table

    [reason] = [note for note in report["notes"] if "COPY" in note]
    assert_contains(reason, *segment_failure_fragments)
    assert report["retries"] == 0
    assert_copied(source, postgres_target)


@pytest.mark.slow
def test_segments_fails_instead_of_falling_back(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, segment_failure_fragments: list[str]
) -> None:
    create_orders(source)

    assert_table_failed(tailrace.run(build_job(source, read_path="segments"), timeout=60), *segment_failure_fragments)

    assert postgres_target.list_tables() == []


def test_segments_needs_greenplum(tailrace: Tailrace, postgres_target: Schema) -> None:
    create_orders(postgres_target)
    job = build_job(postgres_target, into=postgres_target.qualify_table("again"), read_path="segments")
    tailrace.connections["source"] = postgres_target.url

    assert_table_failed(tailrace.run(job), "needs Greenplum")


def test_from_segments_to_segments_over_tls(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, greenplum: Greenplum, certificates: Certificates
) -> None:
    greenplum.enable_gpfdists(certificates)
    create_orders(source, note_bytes=500)
    files = {"cert": certificates.server.certificate, "key": certificates.server.key, "client-ca": certificates.ca}
    options = [f"--gpfdist-{name}={file}" for name, file in files.items()]

    tailrace.run(build_job(source, read_path="segments", load_path="segments"), *options).expect()

    assert_copied(source, greenplum_target)


@pytest.mark.slow
def test_splits_distribute_a_table_across_workers(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, etcd: Etcd
) -> None:
    create_orders(source)
    source.execute("analyze orders")

    with Cluster(tailrace, etcd=etcd, worker_args=["--slots", "1"]) as cluster:
        report = cluster.submit(build_job(source, read_path="segments", split_rows=200)).expect().table

    assert (report["consistency"], len(report["workers"])) == ("per_split", 2)
    assert_copied(source, postgres_target)
