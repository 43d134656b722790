"""The chart's pods are started unmodified, and load tables."""

import json
import ssl
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from harness import Certificates, Etcd, Greenplum, KeyPair, Postgres, Schema, Tailrace, allocate_port
from harness.ports import HOST
from integrations.deploy.control_plane import matches_selector
from integrations.deploy.nodes import EXTERNAL_HOST, Nodes
from integrations.deploy.release import Release, Values

WORKERS = ["etl-tailrace-worker-0", "etl-tailrace-worker-1"]


def build_job(source: Schema, **keys: object) -> str:
    """Recreates and fills the `orders` table, and returns a job that loads it."""
    source.execute(
        "drop table if exists orders; create table orders (id int primary key, note text);"
        " insert into orders select n, 'заказ ' || random() from generate_series(1, 4000) n; analyze orders"
    )
    entry = {"from": source.qualify_table("orders"), **keys}
    return json.dumps({"name": "orders", "source": "shop", "target": "dwh", "tables": [entry]})


def load_and_verify(nodes: Nodes, source: Schema, target: Schema, **keys: object) -> None:
    nodes.run_notes_command("submit", build_job(source, **keys)).expect()
    assert target.compute_checksum("orders") == source.compute_checksum("orders")


def deploy_release(nodes: Nodes, values: Values) -> None:
    nodes.release.apply(values)
    nodes.sync()
    nodes.wait_for_workers()


def build_urls(nodes: Nodes, source: Schema, target: Schema) -> dict[str, str]:
    return {"shop": nodes.rewrite_url(source.url, source.port), "dwh": nodes.rewrite_url(target.url, target.port)}


def create_tls_secret(release: Release, name: str, pair: KeyPair, authority: Certificates) -> str:
    release.create_secret(name, {"tls.crt": pair.certificate, "tls.key": pair.key, "ca.crt": authority.ca})
    return name


def scrape_metrics(nodes: Nodes) -> dict[str, str]:
    """Returns each pod's metrics, fetched with the ServiceMonitor's settings."""
    release, pages = nodes.release, {}
    (monitor,) = release.list_resources("servicemonitors").values()
    (endpoint,) = monitor["spec"]["endpoints"]

    def read_secret_key(reference: Any) -> str:
        return release.read_secret(reference["name"])[reference["key"]].decode()

    token, config = read_secret_key(endpoint["authorization"]["credentials"]), endpoint.get("tlsConfig", {})
    tls = (
        ssl.create_default_context(cadata=read_secret_key(config["ca"]["secret"]))
        if endpoint["scheme"] == "https"
        else None
    )
    for service in release.list_resources("services").values():
        if matches_selector(monitor["spec"]["selector"], service):
            (port,) = (port["targetPort"] for port in service["spec"]["ports"] if port["name"] == endpoint["port"])
            for name, pod in nodes.pods.items():
                if matches_selector({"matchLabels": service["spec"]["selector"]}, pod.manifest):
                    assert name not in pages
                    pages[name] = nodes.http_get(
                        name, port, endpoint["path"], tls, config.get("serverName", ""), token
                    )[1]
    return pages


def find_leader(nodes: Nodes) -> str:
    (name,) = (name for name, page in scrape_metrics(nodes).items() if "\ntailrace_leader 1" in page)
    return name


def test_segments_load_through_a_service_per_worker_before_and_after_an_upgrade(
    nodes: Nodes, source: Schema, greenplum_target: Schema
) -> None:
    urls = build_urls(nodes, source, greenplum_target)
    nodes.release.create_secret("databases", {"SHOP_DATABASE": source.database, "TAILRACE_CONN_DWH": urls["dwh"]})
    shop = {"url": urls["shop"].rpartition("/")[0] + "/${SHOP_DATABASE}", "max_rows_per_second": 20_000_000}
    values = {
        "connections": {"entries": {"shop": shop}, "envSecrets": ["databases"]},
        "gpfdist": {"expose": "service", "plaintext": True, "service": {"firstNodePort": allocate_port()}},
        "coordinator": {"keepRuns": 1_000_000},
        "serviceMonitor": {"enabled": True},
    }
    deploy_release(nodes, values)
    assert all(worker in nodes.run_notes_command("probe").expect().stdout for worker in WORKERS)
    load_and_verify(nodes, source, greenplum_target, load_path="segments", split_rows=1000)
    assert ["tailrace_rows_total" in page for page in scrape_metrics(nodes).values()] == [True] * 4

    # The new workers can join the old coordinators only if the token and the authority are the same.
    before = dict(nodes.pods)
    shop["max_connections"] = 6
    deploy_release(nodes, values | {"worker": {"replicas": 3}})
    assert [name for name, pod in before.items() if nodes.pods[name] is not pod] == WORKERS
    assert [before[name].process.wait() for name in WORKERS] == [0, 0]
    assert "etl-tailrace-worker-2" in nodes.run_notes_command("probe").expect().stdout
    load_and_verify(nodes, source, greenplum_target, load_path="segments")


@pytest.mark.slow
@pytest.mark.parametrize("release", ["privileged"], indirect=True)
def test_segments_load_through_host_ports_over_tls(
    nodes: Nodes, source: Schema, greenplum: Greenplum, greenplum_target: Schema, certificates: Certificates
) -> None:
    greenplum.enable_gpfdists(certificates)
    pair = certificates.issue("nodes", ",".join(f"IP:{nodes.get_node_address(worker)}" for worker in WORKERS))
    secret = create_tls_secret(nodes.release, "gpfdists", pair, certificates)
    nodes.release.create_secret("mine", {"connections.yaml": json.dumps(build_urls(nodes, source, greenplum_target))})
    gpfdist = {"expose": "hostPort", "port": allocate_port(), "tlsSecret": secret}
    deploy_release(nodes, {"connections": {"existingSecret": "mine"}, "gpfdist": gpfdist})
    nodes.run_notes_command("probe").expect()
    load_and_verify(nodes, source, greenplum_target, load_path="segments", split_rows=1000)


@pytest.mark.slow
def test_the_probe_names_the_worker_that_segments_cannot_reach(
    nodes: Nodes, source: Schema, greenplum_target: Schema
) -> None:
    # The second worker is given the first one's node, where its port is closed.
    service = {"firstNodePort": allocate_port(), "hosts": [nodes.get_node_address(WORKERS[0])] * 2}
    gpfdist = {"expose": "service", "plaintext": True, "service": service}
    deploy_release(nodes, {"connections": {"entries": build_urls(nodes, source, greenplum_target)}, "gpfdist": gpfdist})
    result = nodes.pods["etl-tailrace-coordinator-0"].container.run(["tailrace", "probe", "dwh", "--json"]).expect(1)
    states = {worker["from"]: worker["state"] for worker in result.report["tables"]}
    assert states == {WORKERS[0]: "succeeded", WORKERS[1]: "failed"}


@pytest.mark.slow
def test_the_default_cluster_survives_the_loss_of_any_etcd_member_or_of_the_leader(
    nodes: Nodes, source: Schema, greenplum_target: Schema
) -> None:
    connections = {"entries": build_urls(nodes, source, greenplum_target)}
    deploy_release(nodes, {"connections": connections, "serviceMonitor": {"enabled": True}})

    def count_terms() -> int:
        return sum(pod.process.log.count('"message":"leading"') for pod in nodes.pods.values())

    for member in range(3):
        nodes.pods[f"etl-tailrace-etcd-{member}"].process.kill()
        # The failure may cause one election, but there must be no more while the member stays down.
        load_and_verify(nodes, source, greenplum_target)
        terms = count_terms()
        for _ in range(3):
            load_and_verify(nodes, source, greenplum_target)
        assert count_terms() == terms
        nodes.sync()
    nodes.wait_for_workers()
    nodes.pods[find_leader(nodes)].process.kill()
    load_and_verify(nodes, source, greenplum_target)

    # The history is on the volume claims.
    nodes.kill()
    nodes.sync()
    nodes.wait_for_workers()
    runs = nodes.pods["etl-tailrace-coordinator-0"].container.run(["tailrace", "runs", "--json"]).expect().report
    assert [run["state"] for run in runs] == ["succeeded"] * 13


@pytest.mark.slow
def test_an_external_client_finds_the_leader_through_a_single_service(
    nodes: Nodes, tailrace: Tailrace, tmp_path: Path
) -> None:
    address = nodes.get_node_address("etl-tailrace-coordinator-0")
    etcd = {"replicas": 1, "persistence": {"enabled": False}}
    deploy_release(
        nodes, {"coordinator": {"service": {"type": "NodePort"}}, "tls": {"extraIPs": [address]}, "etcd": etcd}
    )
    (port,) = nodes.release.list_resources("services")["etl-tailrace"]["spec"]["ports"]
    (tmp_path / "ca.crt").write_bytes(nodes.release.read_secret("etl-tailrace-tls")["ca.crt"])
    options = [f"--coordinator=https://{address}:{port['nodePort']}", f"--tls-ca={tmp_path / 'ca.crt'}"]
    token = nodes.release.read_secret("etl-tailrace-token")["token"].decode()
    for _ in range(3):
        assert len(tailrace.call("workers", "--json", *options, env={"TAILRACE_TOKEN": token}).expect().report) == 2
    assert "refused the token" in tailrace.call("workers", *options).expect(1).stderr


@pytest.fixture
def servers() -> Iterator[ExitStack]:
    with ExitStack() as cleanup:
        yield cleanup


@pytest.mark.slow
def test_every_secret_can_be_an_existing_secret(
    nodes: Nodes, source: Schema, postgres_target: Schema, tmp_path: Path, servers: ExitStack
) -> None:
    release, authority = nodes.release, Certificates(tmp_path / "authority")
    authority.server = authority.issue("server", f"DNS:{EXTERNAL_HOST},IP:{HOST}")
    etcd = servers.enter_context(Etcd(tls=authority, client_certificates=True, password="пароль"))
    secured = servers.enter_context(Postgres(tls=authority, hba=["hostssl all reader all cert"]))
    shop = secured.admin.create_schema(source.schema)
    secured.admin.create_role("reader", "superuser")

    entries: dict[str, Any] = build_urls(nodes, shop, postgres_target)
    files = f"/etc/tailrace/secrets/{create_tls_secret(release, 'shop.tls', authority.issue('reader'), authority)}"
    entries["shop"] = {"url": entries["shop"].replace("//postgres@", "//reader@"), "sslmode": "verify-full"}
    entries["shop"] |= {"sslrootcert": f"{files}/ca.crt", "sslcert": f"{files}/tls.crt", "sslkey": f"{files}/tls.key"}
    pair = authority.issue("cluster", f"DNS:*.etl-tailrace-coordinator.{release.namespace}.svc.cluster.local")
    release.create_secret("token", {"token": "the operator's own"})
    release.create_secret("etcd-user", {"username": "root", "password": "пароль"})
    external = {"endpoints": [nodes.rewrite_url(etcd.url, etcd.port)], "userSecret": "etcd-user", "caSecret": "etcd"}
    values = {
        "connections": {"entries": entries, "fileSecrets": ["shop.tls"]},
        "token": {"existingSecret": "token"},
        "tls": {"existingSecret": create_tls_secret(release, "cluster", pair, authority)},
        "etcd": {
            "external": external
            | {"certificateSecret": create_tls_secret(release, "etcd", authority.client, authority)}
        },
        "serviceMonitor": {"enabled": True},
    }
    deploy_release(nodes, values)
    load_and_verify(nodes, shop, postgres_target)
    assert find_leader(nodes)
    assert etcd.read_keys(f"/tailrace/{release.namespace}/etl/")
    assert [name for name in release.list_resources("secrets") if name.startswith("etl-")] == [
        "etl-tailrace-connections"
    ]
    assert len(nodes.pods) == 4


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True])
def test_an_external_etcd_without_tls(
    nodes: Nodes, source: Schema, postgres_target: Schema, etcd: Etcd, tls: bool
) -> None:
    values = {
        "connections": {"entries": build_urls(nodes, source, postgres_target)},
        "tls": {"enabled": tls},
        "etcd": {"external": {"endpoints": [nodes.rewrite_url(etcd.url, etcd.port)], "plaintext": True}},
        "serviceMonitor": {"enabled": True},
    }
    deploy_release(nodes, values)
    load_and_verify(nodes, source, postgres_target)
    assert find_leader(nodes)
