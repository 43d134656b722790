"""Security requirements for listening on a non-loopback address. The tests run in an isolated network namespace."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness import Certificates, Etcd, Process, Tailrace, wait_until
from harness.authentication import TOKEN, build_ca_env, build_client_certificate_env, build_tls_arguments

ADDRESS = "192.0.2.1"
COORDINATOR, WORKER = f"{ADDRESS}:7400", f"{ADDRESS}:7401"
SERVERS = {
    "coordinator": ["coordinator", "--etcd", "http://127.0.0.1:2379"],
    "worker": ["worker", "--coordinator", "http://127.0.0.1:7400"],
}


@pytest.fixture(scope="module")
def nsenter_prefix(tmp_path_factory: pytest.TempPathFactory) -> Iterator[list[str]]:
    """The prefix that runs a command inside the namespace."""
    is_root = os.geteuid() == 0
    script = f"PATH=$PATH:/usr/sbin; ip link set lo up && ip address add {ADDRESS} dev lo && echo up && exec sleep 1d"
    command = ["unshare", "--net", *([] if is_root else ["--map-root-user"]), "sh", "-c", script]
    namespace_process = Process(command, tmp_path_factory.mktemp("namespace") / "log")
    namespace_process.start()
    try:
        wait_until(lambda: namespace_process.log == "up\n" or not namespace_process.is_running, "the namespace")
        if not namespace_process.is_running:
            pytest.skip(f"cannot make a network namespace: {namespace_process.log}")
        yield [
            "nsenter",
            f"--target={namespace_process.pid}",
            "--net",
            *([] if is_root else ["--user", "--preserve-credentials"]),
        ]
    finally:
        namespace_process.kill()


@pytest.fixture(autouse=True)
def namespaced_binary(tailrace: Tailrace, nsenter_prefix: list[str]) -> None:
    wrapper = tailrace.directory / "tailrace"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([*nsenter_prefix, str(tailrace.binary)])} "$@"\n')
    wrapper.chmod(0o755)
    tailrace.binary = wrapper


@pytest.fixture
def namespaced_etcd(nsenter_prefix: list[str]) -> Iterator[Etcd]:
    server = Etcd()
    server.process.command[:0] = nsenter_prefix
    try:
        server.process.start()
        server.process.wait_for(lambda: "ready to serve client requests" in server.process.log, "etcd to start")
        yield server
    finally:
        server.__exit__()


@pytest.mark.parametrize("listen", [COORDINATOR, "0.0.0.0:7400", "[::]:7400"])
@pytest.mark.parametrize("role", SERVERS)
def test_a_non_loopback_server_requires_authentication_and_tls(
    tailrace: Tailrace, certificates: Certificates, role: str, listen: str
) -> None:
    def get_startup_error(*options: str | Path, token: str | None = None) -> str:
        env = {} if token is None else {"TAILRACE_TOKEN": token}
        return tailrace.call(*SERVERS[role], "--listen", listen, *options, env=env, timeout=20).expect(2).stderr

    for options in ([], ["--no-tls"], build_tls_arguments(certificates.server)):
        assert "--tls-client-ca" in get_startup_error(*options)
    assert "token" in get_startup_error("--no-tls", token="").lower()
    assert "--no-tls" in get_startup_error(token=TOKEN)
    # Without TLS there is no client certificate to check.
    assert "--tls-cert" in get_startup_error("--tls-client-ca", certificates.ca, "--no-tls")


def test_non_loopback_gpfdist_requires_mutual_tls_by_default(tailrace: Tailrace, certificates: Certificates) -> None:
    worker = [*SERVERS["worker"], "--listen", "127.0.0.1:7401", "--gpfdist-listen", f"{ADDRESS}:7402"]
    assert "--gpfdist-no-tls" in tailrace.call(*worker, timeout=20).expect(2).stderr

    server_tls_options = [
        "--gpfdist-cert",
        str(certificates.server.certificate),
        "--gpfdist-key",
        str(certificates.server.key),
    ]
    assert "--gpfdist-client-ca" in tailrace.call(*worker, *server_tls_options, timeout=20).expect(2).stderr


def test_sending_a_token_to_a_non_loopback_address_requires_tls_by_default(tailrace: Tailrace) -> None:
    result = tailrace.call("runs", "--coordinator", f"http://{COORDINATOR}", env={"TAILRACE_TOKEN": TOKEN})
    assert "--no-tls" in result.expect(2).stderr


@pytest.mark.parametrize("security", ["token and TLS", "token and --no-tls", "client certificates"])
def test_a_secured_cluster_starts_on_a_non_loopback_address(
    tailrace: Tailrace, certificates: Certificates, namespaced_etcd: Etcd, security: str
) -> None:
    tls_arguments = build_tls_arguments(certificates.issue("exposed", hosts=f"IP:{ADDRESS}"))
    token = {"TAILRACE_TOKEN": TOKEN}
    scheme, options, tailrace.env = {
        "token and TLS": ("https", tls_arguments, token | build_ca_env(certificates)),
        "token and --no-tls": ("http", [], token | {"TAILRACE_NO_TLS": "true"}),
        "client certificates": (
            "https",
            [*tls_arguments, "--tls-client-ca", certificates.ca],
            build_ca_env(certificates) | build_client_certificate_env(certificates.client),
        ),
    }[security]
    url = f"{scheme}://{COORDINATOR}"
    tailrace.start("coordinator", "--etcd", namespaced_etcd.url, "--listen", COORDINATOR, *options)
    gpfdist = ["--gpfdist-listen", f"{ADDRESS}:7402", "--gpfdist-no-tls"]
    worker = tailrace.start("worker", "--coordinator", url, "--listen", WORKER, "--name", "far", *gpfdist, *options)

    worker.wait_for(
        lambda: '"far"' in tailrace.call("workers", "--json", "--coordinator", url).stdout, "the worker to join"
    )
