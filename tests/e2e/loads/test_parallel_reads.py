"""Several source connections read one table on one snapshot, into one target transaction with no staging table."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from e2e.operations.synchronization import assert_peak_connections
from harness import BackgroundCommand, Cluster, Etcd, Postgres, Schema, Tailrace, wait_until
from harness.assertions import assert_copied, assert_table_failed
from harness.catalog import count_queued_locks
from harness.failpoints import build_parallel_read_env
from harness.jobs import Json, build_job, configure_connection
from harness.markers import mark_slow
from harness.orders import ORDERS_COLUMNS, create_orders
from harness.proxies.postgres import Breakpoint, PostgresProxy, StatementMatcher

ROW_COUNT = 6000
# `orders` has about 1 MiB, and so about 32 ranges.
THRESHOLD_BYTES = 256 << 10

RANGE_READ = StatementMatcher(r"(?s)^COPY .*\bctid\b.* TO STDOUT$")
SNAPSHOT_IMPORT = StatementMatcher("SET TRANSACTION SNAPSHOT")
NEW_STAGING = r"INSERT INTO \S+\.stages "


@pytest.fixture
def orders(tailrace: Tailrace, source: Schema) -> None:
    """Creates the table `orders`, and lowers the threshold so that it is read in parallel."""
    create_orders(source, ROW_COUNT, note_bytes=100)
    source.execute("analyze orders")
    tailrace.env |= build_parallel_read_env(THRESHOLD_BYTES)


with_orders = pytest.mark.usefixtures("orders")
on_both_targets_if_slow = pytest.mark.parametrize("target", ["postgres", *mark_slow("greenplum")], indirect=True)


@pytest.fixture
def proxy(tailrace: Tailrace, source: Schema) -> Iterator[PostgresProxy]:
    """A proxy in front of the source."""
    with closing(PostgresProxy(source)) as started_proxy:
        tailrace.connections["source"] = started_proxy.add_listener("worker")
        yield started_proxy


def wait_for_held_connections(run: BackgroundCommand, breakpoint: Breakpoint, connection_count: int) -> None:
    run.wait_for(
        lambda: len(breakpoint.held_connections) >= connection_count,
        f"{connection_count} connections to reach {breakpoint.matcher}",
    )


def assert_read_in_parallel(report: Json, expected_retries: int = 0) -> None:
    assert report["splits"] > 1
    assert (report["splits_done"], report["consistency"]) == (report["splits"], "snapshot")
    assert report["retries"] == expected_retries


@pytest.mark.parametrize("target", ["greenplum", *mark_slow("postgres")], indirect=True)
def test_a_64_mib_table_is_read_in_parallel_by_default(
    tailrace: Tailrace, source: Schema, target: Schema, proxy: PostgresProxy
) -> None:
    # A page holds seven rows.
    create_orders(source, 58_000, note_bytes=1000)
    assert 64 << 20 <= source.fetch_value("select pg_relation_size('orders')") < 66 << 20
    reads = proxy.add_breakpoint(RANGE_READ, holds_all=True)

    run = tailrace.start_run(build_job(source))
    wait_for_held_connections(run, reads, 4)
    reads.release()
    report = run.wait_for_result().expect().table

    assert_read_in_parallel(report)
    assert report["splits"] in (8, 9)
    assert report["load_path"] == ("native" if target.is_greenplum else "copy")
    assert_copied(source, target)


@with_orders
@pytest.mark.parametrize(
    ("target", "load_path"),
    [("postgres", "copy"), ("greenplum", "native"), *mark_slow(("greenplum", "copy"), ("greenplum", "segments"))],
    indirect=["target"],
)
def test_all_ranges_are_written_by_one_transaction_without_staging(
    tailrace: Tailrace, source: Schema, target: Schema, load_path: str
) -> None:
    with closing(PostgresProxy(target)) as target_proxy:
        tailrace.connections["dwh"] = target_proxy.add_listener("worker")
        report = tailrace.run(build_job(source, load_path=load_path)).expect().table
        assert target_proxy.find_statements(NEW_STAGING) == []

    assert_read_in_parallel(report)
    assert (report["load_path"], report["rows"]) == (load_path, ROW_COUNT)
    # Each segment numbers its own transactions.
    node = "gp_segment_id" if target.is_greenplum else "tableoid"
    assert set(target.fetch_column(f"select count(distinct xmin::text) from orders group by {node}")) == {1}
    assert_copied(source, target)


@with_orders
def test_a_connection_that_joins_after_a_concurrent_write_reads_the_same_snapshot(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, proxy: PostgresProxy
) -> None:
    expected = source.compute_checksum("orders")
    imports = proxy.add_breakpoint(SNAPSHOT_IMPORT, holds_all=True)
    reads = proxy.add_breakpoint(RANGE_READ, holds_all=True)
    run = tailrace.start_run(build_job(source))
    wait_for_held_connections(run, imports, 1)

    # The new row versions are in other ranges than the old ones.
    source.execute("delete from orders where id % 5 = 0; update orders set id = -id, note = 'changed'")
    source.execute("vacuum (truncate off) orders")
    imports.release()
    wait_for_held_connections(run, reads, 3)
    reads.release()

    assert_read_in_parallel(run.wait_for_result().expect().table)
    assert postgres_target.compute_checksum("orders") == expected


@with_orders
def test_a_truncate_that_is_queued_ahead_of_the_extra_connections_does_not_deadlock_the_load(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, proxy: PostgresProxy
) -> None:
    expected = source.compute_checksum("orders")
    imports = proxy.add_breakpoint(SNAPSHOT_IMPORT, holds_all=True)
    reads = proxy.add_breakpoint(RANGE_READ, holds_all=True)
    run = tailrace.start_run(build_job(source))
    wait_for_held_connections(run, imports, 1)

    def has_requested_lock() -> bool:
        connection = imports.held_connections[0]
        is_queued = count_queued_locks(source, "orders") > 1
        return is_queued or connection.has_worker_disconnected() or connection in reads.held_connections

    with ThreadPoolExecutor() as executor:
        truncation = executor.submit(source.execute, "set lock_timeout = '60s'; truncate orders")
        wait_until(lambda: count_queued_locks(source, "orders"), "TRUNCATE to wait for the load's lock")
        imports.release()
        run.wait_for(has_requested_lock, "an extra connection to request the table's lock")
        reads.release()
        report = run.wait_for_result().expect().table
        truncation.result()

    assert_read_in_parallel(report)
    assert postgres_target.compute_checksum("orders") == expected


@with_orders
@pytest.mark.parametrize("limit", [3, *mark_slow(1)])
def test_max_connections_applies_across_workers_and_jobs(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, proxy: PostgresProxy, etcd: Etcd, limit: int
) -> None:
    configure_connection(tailrace, "source", max_connections=limit)
    tables = ["first", "second", "third"]
    reads = proxy.add_breakpoint(StatementMatcher("(?s)^COPY .* TO STDOUT$"), holds_all=True)

    with Cluster(tailrace, etcd=etcd) as cluster, assert_peak_connections(limit, source) as samples:
        runs = [cluster.start_submit(build_job(source, into=postgres_target.qualify_table(table))) for table in tables]
        wait_for_held_connections(runs[0], reads, limit)
        required_sample_count = len(samples) + 5
        wait_until(lambda: len(samples) >= required_sample_count, "five samples while the reads are held")
        assert len(reads.held_connections) == limit
        reads.release()
        for run in runs:
            assert run.wait_for_result().expect().table["retries"] == 0

    for table in tables:
        assert_copied(source, postgres_target, into=table)


@with_orders
def test_extra_connections_are_returned_to_a_waiting_table(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, proxy: PostgresProxy, etcd: Etcd
) -> None:
    create_orders(source, 10, "small")
    tailrace.env |= build_parallel_read_env(64 << 10)
    configure_connection(tailrace, "source", max_connections=3)
    breakpoints = [proxy.add_breakpoint(RANGE_READ, holds_all=True)]

    def read_one_range_on_each_connection() -> None:
        breakpoints.append(proxy.add_breakpoint(RANGE_READ, holds_all=True))
        breakpoints[-2].release()

    with Cluster(tailrace, etcd=etcd) as cluster:
        large_run = cluster.start_submit(build_job(source))
        wait_for_held_connections(large_run, breakpoints[0], 3)
        small_run = cluster.start_submit(build_job(source, "small"))
        wait_until(
            lambda: not small_run.is_running or read_one_range_on_each_connection(),
            "the small table's run to end",
            timeout=120,
            interval=1,
        )

        small_run.wait_for_result().expect()
        assert not postgres_target.has_table("orders"), "the small table waited for the end of the large one"
        proxy.reset()
        assert_read_in_parallel(large_run.wait_for_result().expect().table)

    assert_copied(source, postgres_target)
    assert_copied(source, postgres_target, "small")


@with_orders
def test_the_load_continues_when_the_server_refuses_extra_connections(
    tailrace: Tailrace, postgres: Postgres, source: Schema, postgres_target: Schema, schema: str
) -> None:
    role = source.create_role(f"{schema}_reader", "connection limit 2 in role pg_read_all_data")
    refusal = f'too many connections for role "{role.user}"'

    with closing(PostgresProxy(role)) as proxy:
        tailrace.connections["source"] = proxy.add_listener("worker")
        reads = proxy.add_breakpoint(RANGE_READ, holds_all=True)
        run = tailrace.start_run(build_job(source))
        run.wait_for(lambda: reads.held_connections and refusal in postgres.process.log, "a refused connection")
        reads.release()
        assert_read_in_parallel(run.wait_for_result().expect().table)

    assert_copied(source, postgres_target)


@with_orders
def test_the_load_continues_when_an_extra_connection_cannot_import_the_snapshot(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, proxy: PostgresProxy
) -> None:
    first_import = proxy.add_breakpoint(SNAPSHOT_IMPORT)
    reads = proxy.add_breakpoint(RANGE_READ, holds_all=True)
    run = tailrace.start_run(build_job(source))
    wait_for_held_connections(run, first_import, 1)

    first_import.held_connections[0].disconnect()
    wait_for_held_connections(run, reads, 1)
    proxy.reset()

    assert_read_in_parallel(run.wait_for_result().expect().table)
    assert_copied(source, postgres_target)


@with_orders
@on_both_targets_if_slow
def test_the_whole_load_is_retried_when_an_extra_connection_breaks_inside_a_range(
    tailrace: Tailrace, source: Schema, target: Schema, proxy: PostgresProxy
) -> None:
    configure_connection(tailrace, "source", max_connections=2)
    first_import = proxy.add_breakpoint(SNAPSHOT_IMPORT)
    # Eight ranges are read completely, so a retry of only some ranges would duplicate rows or lose them.
    reads = proxy.add_breakpoint(replace(RANGE_READ, holds_response=True), skip=8, holds_all=True)
    run = tailrace.start_run(build_job(source, mode="append", load_path="native" if target.is_greenplum else "copy"))
    wait_for_held_connections(run, first_import, 1)
    first_import.release()
    wait_for_held_connections(run, reads, 2)

    first_import.held_connections[0].disconnect()
    proxy.reset()

    report = run.wait_for_result().expect().table
    assert_read_in_parallel(report, expected_retries=1)
    assert report["rows"] == ROW_COUNT
    assert_copied(source, target)


@with_orders
@on_both_targets_if_slow
def test_max_rejects_counts_the_rows_of_all_ranges(tailrace: Tailrace, source: Schema, target: Schema) -> None:
    # The worker rejects rows 2 and 5999, and the server's constraint rejects row 3000.
    # Unlike an UPDATE, a rewrite keeps the rows in their ranges.
    source.execute("alter table orders alter note type text using note || repeat('.', (id in (2, 5999))::int * 100)")
    target.execute(f"create table orders ({ORDERS_COLUMNS.replace('text', 'varchar(150)')}, check (id <> 3000))")
    keys = {"load_path": "native" if target.is_greenplum else "copy", "schema_changes": "fail"}

    assert_table_failed(tailrace.run(build_job(source, max_rejects=2, **keys)), "max_rejects")
    assert target.count_rows("orders") == 0

    report = tailrace.run(build_job(source, max_rejects=3, **keys)).expect().table

    assert report["splits"] > 1
    assert (report["rows"], report["rejected"]) == (ROW_COUNT - 3, 3)
    assert target.fetch_column("select (\"row\"->>'id')::integer from tailrace.rejects order by 1") == [2, 3000, 5999]
    assert target.compute_checksum("orders") == source.compute_checksum("orders", where="id not in (2, 3000, 5999)")


@with_orders
@on_both_targets_if_slow
def test_a_merge_with_a_cursor_is_parallel_only_while_many_rows_changed(
    tailrace: Tailrace, source: Schema, target: Schema
) -> None:
    source.execute("alter table orders add updated_at timestamptz not null default now() - interval '1 day'")
    job = build_job(source, mode="merge", cursor="updated_at")
    assert_read_in_parallel(tailrace.run(job).expect().table)

    for condition, is_parallel in [("id % 4 <> 0", True), ("id < 50", False)]:
        source.execute(f"update orders set total = total + 1, updated_at = clock_timestamp() where {condition}")
        source.execute("analyze orders")

        assert (tailrace.run(job).expect().table["splits"] > 1) == is_parallel

        assert_copied(source, target)


@with_orders
@pytest.mark.parametrize(
    ("last_id", "is_parallel"), [(ROW_COUNT // 2, True), (ROW_COUNT // 6, False)], ids=["half", "sixth"]
)
def test_a_filter_must_keep_a_quarter_of_the_table(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, last_id: int, is_parallel: bool
) -> None:
    where = f"id <= {last_id}"

    report = tailrace.run(build_job(source, mode="replace", where=where)).expect().table

    assert (report["splits"] > 1) == is_parallel
    assert postgres_target.compute_checksum("orders") == source.compute_checksum("orders", where=where)


def test_a_filter_that_keeps_half_of_a_narrow_table_is_read_in_parallel(
    tailrace: Tailrace, source: Schema, postgres_target: Schema
) -> None:
    """Row headers take most of this table's heap."""
    source.execute("create table pairs as select n as id, n % 2 as parity from generate_series(1, 20000) n")
    source.execute("analyze pairs")
    job = build_job(source, "pairs", mode="replace", where="parity = 0")

    assert_read_in_parallel(tailrace.run(job, env=build_parallel_read_env(THRESHOLD_BYTES)).expect().table)

    assert postgres_target.compute_checksum("pairs") == source.compute_checksum("pairs", where="parity = 0")


@with_orders
@pytest.mark.parametrize("reason", ["below the threshold", "rate limit"])
def test_a_small_or_rate_limited_table_is_read_as_one_split(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, reason: str
) -> None:
    if reason == "rate limit":
        configure_connection(tailrace, "source", max_rows_per_second=1_000_000)
    else:
        tailrace.env |= build_parallel_read_env(2 * source.fetch_value("select pg_relation_size('orders')"))

    assert tailrace.run(build_job(source)).expect().table["splits"] == 1

    assert_copied(source, postgres_target)


@with_orders
def test_split_rows_still_stages_the_load(tailrace: Tailrace, source: Schema, postgres_target: Schema) -> None:
    with closing(PostgresProxy(postgres_target)) as target_proxy:
        tailrace.connections["dwh"] = target_proxy.add_listener("worker")
        assert tailrace.run(build_job(source, split_rows=ROW_COUNT // 3)).expect().table["splits"] == 3
        assert target_proxy.find_statements(NEW_STAGING)

    assert_copied(source, postgres_target)


@with_orders
def test_each_row_of_a_partitioned_table_is_read_once(
    tailrace: Tailrace, source: Schema, postgres_target: Schema
) -> None:
    source.execute("""
        create table partitioned (like orders) partition by range (id);
        create table low partition of partitioned for values from (1) to (1000);
        create table empty partition of partitioned for values from (-5) to (0);
        create table high partition of partitioned default;
        insert into partitioned table orders
    """)

    assert_read_in_parallel(tailrace.run(build_job(source, "partitioned")).expect().table)

    assert_copied(source, postgres_target, "partitioned")
