"""Cluster authentication, and the connections that a submitted job may reference."""

import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

import grpc
import pytest

from e2e.operations.grpc_probes import call_method, get_health, list_methods, open_channel
from e2e.operations.orders import STAGED, Orders
from harness import Certificates, Cluster, Etcd, Node, Result, Tailrace, endpoints, wait_until
from harness.authentication import (
    TOKEN,
    AuthenticatedCluster,
    build_ca_env,
    build_client_certificate_env,
    build_tls_arguments,
)
from harness.markers import on_postgres

pytestmark = on_postgres


@pytest.fixture(scope="module")
def untrusted_certificates(tmp_path_factory: pytest.TempPathFactory) -> Certificates:
    return Certificates(tmp_path_factory.mktemp("untrusted"))


@pytest.fixture
def token_cluster(tailrace: Tailrace, orders: Orders, etcd: Etcd) -> Iterator[Cluster]:
    tailrace.env["TAILRACE_TOKEN"] = TOKEN
    with AuthenticatedCluster(tailrace, etcd=etcd, workers=1) as cluster:
        tailrace.env.clear()
        yield cluster


@pytest.fixture
def mtls_cluster(tailrace: Tailrace, orders: Orders, etcd: Etcd, certificates: Certificates) -> Iterator[Cluster]:
    tailrace.env = build_ca_env(certificates) | build_client_certificate_env(certificates.client)
    options = [*build_tls_arguments(certificates.server), "--tls-client-ca", certificates.ca]
    with Cluster(
        tailrace, etcd=etcd, coordinators=2, workers=1, coordinator_args=options, worker_args=options, tls=certificates
    ) as cluster:
        yield cluster


def assert_rejected(result: Result, cause: str) -> None:
    assert result.code != 0, result
    assert cause in result.stderr.lower(), result


def get_metrics_status(node: Node, token: str | None) -> int:
    request = urllib.request.Request(
        f"{node.url}/metrics", headers={"authorization": f"Bearer {token}"} if token else {}
    )
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10) as reply:
            return int(reply.status)
    except urllib.error.HTTPError as error:
        return error.code


def test_clients_need_the_token(tailrace: Tailrace, token_cluster: Cluster, orders: Orders) -> None:
    job = tailrace.write_job_file(orders.build_job())
    for env in ({}, *({"TAILRACE_TOKEN": wrong_token} for wrong_token in (TOKEN[:-1], f"{TOKEN}0"))):
        assert_rejected(token_cluster.submit(job, env=env), "token")
        assert_rejected(token_cluster.call("runs", env=env), "token")
    assert not orders.target.has_table("orders")

    token_file = tailrace.directory / "token"
    token_file.write_text(f"{TOKEN}\n")
    token_cluster.submit(job, "--token-file", str(token_file)).expect()
    orders.assert_loaded()


def test_everything_but_health_needs_the_token(token_cluster: Cluster) -> None:
    for node in token_cluster.coordinators + token_cluster.workers:
        assert [get_metrics_status(node, token) for token in (None, "wrong", TOKEN)] == [401, 401, 200]
        with open_channel(node) as channel:
            assert get_health(channel) == "SERVING"

    coordinator = token_cluster.coordinators[0]
    with open_channel(coordinator, TOKEN) as channel:
        paths = [path for path in list_methods(channel) if path.startswith("/tailrace")]
    assert {path.split("/")[1] for path in paths} == {"tailrace.v2.Coordinator", "tailrace.internal.WorkerService"}
    with open_channel(coordinator) as channel:
        for path in paths:
            with pytest.raises(grpc.RpcError) as error:
                next(channel.stream_stream(path)(iter([b""]), timeout=10))
            assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED, path


def test_a_worker_needs_the_token(tailrace: Tailrace, token_cluster: Cluster) -> None:
    options = ["--coordinator", token_cluster.url, "--listen", "127.0.0.1:0"]
    unauthorized_worker = tailrace.start("worker", *options, env={"TAILRACE_TOKEN": "wrong"})
    wait_until(lambda: "token" in unauthorized_worker.log, "the worker to log the authentication error")

    tailrace.env["TAILRACE_TOKEN"] = TOKEN
    assert [worker["name"] for worker in token_cluster.list_workers()] == ["worker-1"]


def test_clients_need_a_certificate_from_the_trusted_ca(
    tailrace: Tailrace,
    mtls_cluster: Cluster,
    orders: Orders,
    certificates: Certificates,
    untrusted_certificates: Certificates,
) -> None:
    mtls_cluster.submit(orders.build_job(**STAGED)).expect()
    orders.assert_loaded()

    tailrace.env = build_ca_env(certificates)
    rejected_clients = [
        mtls_cluster.start("runs", env=env) for env in ({}, build_client_certificate_env(untrusted_certificates.client))
    ]
    for client in rejected_clients:
        assert_rejected(client.wait_for_result(), "--tls")

    untrusted_context = untrusted_certificates.create_client_context()
    untrusted_context.load_verify_locations(certificates.ca)
    for node in mtls_cluster.coordinators + mtls_cluster.workers:
        assert node.get_metrics()
        assert endpoints.fetch_metrics(node.port, untrusted_context) == endpoints.fetch_metrics(node.port) == {}


def test_clients_check_the_coordinators_certificate(
    mtls_cluster: Cluster, certificates: Certificates, untrusted_certificates: Certificates
) -> None:
    misnamed = mtls_cluster.add_coordinator()
    misnamed.command = [
        part.replace("server.crt", "elsewhere.crt").replace("server.key", "elsewhere.key") for part in misnamed.command
    ]
    certificates.issue("elsewhere", hosts="DNS:elsewhere.invalid")
    misnamed.restart()

    rejected_clients = [
        mtls_cluster.start("runs", "--coordinator", misnamed.url),
        mtls_cluster.start("runs", env=build_ca_env(untrusted_certificates)),
    ]
    for client in rejected_clients:
        assert_rejected(client.wait_for_result(), "certificate")


def test_a_cluster_accepts_only_connection_names(tailrace: Tailrace, cluster: Cluster, orders: Orders) -> None:
    source, target, entry = orders.source.url, orders.target.url, orders.build_entry()
    jobs: list[dict[str, Any]] = [
        {"source": source},
        {"target": target},
        {"defaults": {"source": source}},
        {"tables": [{**entry, "target": target}]},
        {"tables_from": {"connection": source, "query": "select 1"}},
    ]
    for job in jobs:
        for command in ("submit", "plan"):
            result = cluster.call(command, tailrace.write_job_file({"tables": [entry], **job}))
            assert "names only" in result.expect(2).stderr
    assert "names only" in cluster.call("discover", source).expect(2).stderr
    assert cluster.list_runs() == []

    query = f"""select '{entry["from"]}' as "from", '{target}' as target"""
    assert_rejected(cluster.submit({"tables_from": {"connection": "source", "query": query}}), "not urls")
    assert orders.target.list_tables() == []


def test_the_coordinator_rejects_a_url_from_any_client(tailrace: Tailrace, cluster: Cluster, orders: Orders) -> None:
    job = tailrace.write_job_file({"target": orders.target.url, **orders.build_job()}).read_text()
    with open_channel(cluster.wait_for_leader()) as channel, pytest.raises(grpc.RpcError) as error:
        call_method(channel, "/tailrace.v2.Coordinator/Submit", run_id="direct", job=job)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "names only" in error.value.details()
    assert cluster.list_runs() == []


def test_connection_names_are_resolved_by_the_workers(cluster: Cluster, orders: Orders) -> None:
    client_env = {"TAILRACE_CONN_PRIVATE": orders.target.url}
    assert_rejected(cluster.submit({"target": "private", **orders.build_job()}, env=client_env), '"private"')
    assert orders.target.list_tables() == []
