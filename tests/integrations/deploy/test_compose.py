"""Compose parses compose.yaml. There is no Docker engine, so the Tailrace services run as local processes."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import Postgres, Result
from harness.conda import install_program
from harness.network import GATEWAY, Network
from harness.tailrace import REPOSITORY
from integrations.deploy.container import Container
from integrations.deploy.tools import COMPOSE

pytestmark = pytest.mark.slow

COMPOSE_DIRECTORY = REPOSITORY / "deploy/compose"
IMAGE_USER = 65532


def run_compose_config(home: Path, **env: str) -> Result:
    command = [
        str(install_program(COMPOSE, "docker-compose")),
        f"--file={COMPOSE_DIRECTORY / 'compose.yaml'}",
        "config",
        "--format=json",
    ]
    completed = subprocess.run(command, env={"HOME": str(home), **env}, capture_output=True, text=True, timeout=60)
    return Result(completed.returncode, completed.stdout, completed.stderr)


def test_compose_requires_a_greenplum_image(tmp_path: Path) -> None:
    assert "Greenplum has no official image" in run_compose_config(tmp_path).expect(1).stderr


def test_referenced_files_exist_and_ports_bind_to_loopback(tmp_path: Path) -> None:
    services = run_compose_config(tmp_path, GREENPLUM_IMAGE="mine").expect().report["services"].values()
    files = [
        Path(service["build"]["context"], service["build"]["dockerfile"]) for service in services if "build" in service
    ]
    files += [
        Path(mount["source"]) for service in services for mount in service.get("volumes", []) if mount["type"] == "bind"
    ]
    assert [file.exists() for file in files] == [True] * 5
    assert {port["host_ip"] for service in services for port in service.get("ports", [])} == {"127.0.0.1"}


def test_the_compose_cluster_loads_the_sample_job(network: Network, tmp_path: Path) -> None:
    with ExitStack() as cleanup:
        server = cleanup.enter_context(Postgres())
        shop, dwh = server.create_database("shop"), server.create_database("dwh")
        shop.execute((COMPOSE_DIRECTORY / "shop.sql").read_text())
        network.forward_outbound(server.port, 5432)
        variables = {"GREENPLUM_IMAGE": "mine", "GREENPLUM_URL": "postgres://postgres@greenplum/dwh"}
        services = run_compose_config(tmp_path, **variables).expect().report["services"]

        names, containers = ["etcd", "coordinator", "worker"], {}
        hosts = [
            f"{GATEWAY} source greenplum",
            "127.0.0.1 localhost",
            *(f"{network.get_host(n)[0]} {n}" for n in names),
        ]
        for name in names:
            service, namespace = services[name], network.get_host(name)[1]
            container = Container(tmp_path / name, namespace, IMAGE_USER, IMAGE_USER, service.get("environment", {}))
            container.add_file("/etc/hosts", "\n".join(hosts).encode())
            for volume in service.get("volumes", []):
                container.add_volume(volume["target"], tmp_path / "volumes" / volume.get("source", name))
            process = container.start([*(service["entrypoint"] or ["tailrace"]), *service["command"]])
            cleanup.callback(process.kill)
            containers[name] = container

        containers["worker"].run(["mktemp"]).expect()
        client = containers["coordinator"]
        process.wait_for(lambda: json.loads(client.run(["tailrace", "workers", "--json"]).stdout or "[]"), "a worker")
        client.run(
            ["tailrace", "submit", "/dev/stdin", "--wait"], (COMPOSE_DIRECTORY / "dags/shop.yaml").read_text()
        ).expect()
        for table in ["customers", "orders"]:
            assert dwh.compute_checksum(f"raw.{table}") == shop.compute_checksum(table)
