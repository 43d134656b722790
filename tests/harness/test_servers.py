"""Tests of the harness's servers, on which all other suites depend."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from harness import Certificates, Etcd, Greenplum, Kafka, Message, PgBouncer, Postgres, Schema, Topic, wait_until
from harness.ports import is_listening


def test_postgres_enforces_hba_and_replicates_to_its_standby(certificates: Certificates) -> None:
    with Postgres(tls=certificates, hba=["hostssl all client 127.0.0.1/32 cert"]) as server:
        url = server.admin.create_role("client").url + f"?sslmode=verify-full&sslrootcert={certificates.ca}"
        with pytest.raises(psycopg.OperationalError, match="certificate"):
            psycopg.connect(url)
        psycopg.connect(f"{url}&sslcert={certificates.client.certificate}&sslkey={certificates.client.key}").close()
        server.restart()
        with server.create_standby() as standby:
            server.admin.execute("create table t as select 1")
            standby.wait_for_replay()
            assert standby.admin.fetch_rows("select pg_is_in_recovery(), count(*) from t") == [(True, 1)]


def test_greenplum_keeps_its_rows_through_restarts(greenplum: Greenplum, greenplum_target: Schema) -> None:
    greenplum_target.execute("create table t as select generate_series(1, 100) id distributed by (id)")
    greenplum.restart_segment(0, crash=True)
    greenplum.restart_segment(1)
    greenplum.restart()
    assert greenplum_target.fetch_rows("select count(*), count(distinct gp_segment_id) from t") == [(100, 2)]


def test_the_cloudberry_option_selects_the_server(greenplum: Greenplum, pytestconfig: pytest.Config) -> None:
    database = greenplum.get_database("dwh")
    assert database.is_cloudberry == ("Cloudberry" in database.fetch_value("select version()"))
    assert database.is_cloudberry or not pytestconfig.getoption("cloudberry")


def test_etcd_keeps_its_keys_until_wiped(certificates: Certificates) -> None:
    with Etcd(tls=certificates, client_certificates=True, password="secret") as server:
        server.run_etcdctl("put", "/key", "value")
        server.restart()
        assert server.read_keys() == {"/key": b"value"}
        server.wipe()
        assert server.read_keys() == {}


@pytest.mark.slow
def test_kafka_keeps_its_messages_and_offsets_through_restarts(kafka: Kafka, topic: Topic) -> None:
    topic.produce(Message({"n": n}, partition=n % 2) for n in range(5))
    topic.delete_records({0: 1})
    topic.commit_group_offsets(topic.name, {0: 2})
    kafka.restart()
    topic.produce([Message(None, key="k", partition=1)])
    kafka.kill()
    kafka.start()
    assert (topic.get_start_offsets(), topic.get_end_offsets()) == ({0: 1, 1: 0}, {0: 3, 1: 3})
    assert topic.get_group_offsets(topic.name) == {0: 2}


def test_pgbouncer_shares_one_backend_between_clients(source: Schema) -> None:
    with PgBouncer(source) as pool, psycopg.connect(pool.url) as first, psycopg.connect(pool.url) as second:
        backend = first.execute("select pg_backend_pid()").fetchone()
        first.commit()
        assert second.execute("select pg_backend_pid()").fetchone() == backend


def test_a_server_ends_with_a_killed_test_run(tmp_path_factory: pytest.TempPathFactory) -> None:
    script = "import os, harness; print(harness.Etcd().__enter__().port, flush=True); os.kill(os.getpid(), 9)"
    env = os.environ | {"TMPDIR": str(tmp_path_factory.mktemp("killed"))}
    killed = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], env=env, capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    port = int(killed.stdout)
    wait_until(lambda: not is_listening(port), "the orphan to end")
