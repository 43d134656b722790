"""Input that exceeds a documented limit is rejected with an error that names the limit. Input within it is accepted."""

import os
from typing import Any

from e2e.operations.orders import Orders
from harness import Cluster, Tailrace
from harness.markers import on_postgres

MIB = 1 << 20

pytestmark = on_postgres


def build_job_text(count: int) -> str:
    return "source: source\ntarget: dwh\ntables:\n" + "".join(f"- from: s.t{number}\n" for number in range(count))


def test_a_job_file_has_at_most_16_mib(tailrace: Tailrace, cluster: Cluster, orders: Orders) -> None:
    file = tailrace.write_job_file(f"{build_job_text(1)}#{'x' * 16 * MIB}\n")
    for result in (tailrace.call("check", file), tailrace.run(file), cluster.submit(file)):
        assert "limit of 16 MiB" in result.expect(2).stderr
    assert cluster.list_runs() == []


def test_a_job_larger_than_an_etcd_or_grpc_message_is_stored_completely(cluster: Cluster, orders: Orders) -> None:
    # Random, so that it stays large when compressed.
    padding = [
        {"from": f"s.t{number}", "where": f"'{os.urandom(MIB // 2).hex()}'", "active": False} for number in range(5)
    ]
    job: dict[str, Any] = {"defaults": {"mode": "replace"}, "tables": [*padding, orders.build_entry()]}
    orders.source.execute("alter table orders rename to away")
    cluster.submit(job, "--run-id", "large").expect(1)

    orders.source.execute("alter table away rename to orders")
    cluster.coordinators[0].terminate()
    cluster.coordinators[0].start()
    cluster.call("retry", "large", "--wait").expect()
    orders.assert_loaded()


def test_a_job_has_at_most_50_000_tables(tailrace: Tailrace, orders: Orders) -> None:
    checks = [tailrace.start("check", tailrace.write_job_file(build_job_text(count))) for count in (50_000, 50_001)]
    checks[0].wait_for_result().expect()
    assert "limit of 50000 tables" in checks[1].wait_for_result().expect(2).stderr


def test_tables_from_has_the_same_table_limit(tailrace: Tailrace, orders: Orders) -> None:
    query = """select 's.t' || n as "from" from generate_series(1, 60000) n"""
    result = tailrace.run({"tables_from": {"connection": "source", "query": query}})
    assert "limit of 50000 tables" in result.expect(2).stderr


def test_a_row_has_at_most_256_mib(tailrace: Tailrace, orders: Orders) -> None:
    query = f"select 7 as id, repeat(repeat('x', {MIB}), 260) as body"
    job = {
        "tables": [
            {"query": query, "into": orders.target.qualify_table("huge"), "mode": "replace"},
            orders.build_entry(),
        ]
    }

    huge = tailrace.run(job).expect(1).report["tables"][0]
    assert "limit of 256 MiB" in huge["error"]
    assert '"7, xxx' in huge["error"]
    assert huge["retries"] == 0
    assert orders.target.list_tables() == ["orders"]


def test_a_run_id_has_at_most_250_bytes(tailrace: Tailrace, cluster: Cluster, orders: Orders) -> None:
    longest = "я" * 125
    for start in (tailrace.run, cluster.submit):
        assert "250 bytes" in start(orders.build_job(), "--run-id", f"{longest}x").expect(2).stderr
        assert start(orders.build_job(), "--run-id", longest).expect().report["run_id"] == longest


def test_a_table_has_at_most_10_000_splits(tailrace: Tailrace, orders: Orders) -> None:
    orders.insert_rows(20_000)
    job = tailrace.write_job_file(orders.build_job(split_by="id", split_rows=1))
    assert 9_000 < tailrace.call("plan", job, "--json").expect().table["detail"]["splits"] <= 10_000
