"""A coordinator's access to an etcd that requires TLS, a client certificate or a password."""

import time
from collections.abc import Iterator
from pathlib import Path

import pytest

from e2e.operations.orders import Orders
from harness import Certificates, Cluster, Etcd, Tailrace, wait_until
from harness.markers import on_postgres
from harness.ports import HOST

PASSWORD = "etcd-3b8e61f07d"


@pytest.fixture(scope="module")
def secured_etcd(certificates: Certificates) -> Iterator[Etcd]:
    with Etcd(tls=certificates, client_certificates=True, password=PASSWORD, args=["--bcrypt-cost=4"]) as server:
        yield server


def build_credential_options(certificates: Certificates) -> dict[str, str]:
    return {
        "--etcd-ca": str(certificates.ca),
        "--etcd-cert": str(certificates.client.certificate),
        "--etcd-key": str(certificates.client.key),
        "--etcd-user": "root",
    }


def format_options(options: dict[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in options.items()]


@on_postgres
def test_a_coordinator_logs_in_to_etcd_and_logs_in_again_after_a_restart(
    tailrace: Tailrace, orders: Orders, secured_etcd: Etcd, certificates: Certificates
) -> None:
    options, env = (
        format_options(build_credential_options(certificates)),
        {"TAILRACE_ETCD_PASSWORD": PASSWORD, "TAILRACE_LOG": "trace"},
    )
    with Cluster(tailrace, etcd=secured_etcd, workers=1, coordinator_args=options, env=env) as cluster:
        cluster.submit(orders.build_job(), "--run-id", "before").expect()
        # A restart invalidates the auth tokens that etcd has issued.
        secured_etcd.restart()
        cluster.submit(orders.build_job(), "--run-id", "after").expect()

        stored = str(secured_etcd.read_keys(cluster.prefix))
        assert "before" in stored
        assert "after" in stored
        assert PASSWORD not in cluster.coordinators[0].log


@on_postgres
def test_a_leader_keeps_its_lease_after_its_auth_token_expires(
    tailrace: Tailrace, orders: Orders, tmp_path: Path
) -> None:
    key = tmp_path / "jwt.key"
    key.write_text(PASSWORD)
    args = ["--bcrypt-cost=4", f"--auth-token=jwt,sign-method=HS256,priv-key={key},ttl=2s"]
    credentials_env = {"TAILRACE_ETCD_USER": "root", "TAILRACE_ETCD_PASSWORD": PASSWORD}
    with (
        Etcd(password=PASSWORD, args=args) as etcd,
        Cluster(tailrace, etcd=etcd, workers=1, env=credentials_env) as cluster,
    ):
        (leader_key,) = etcd.read_keys(f"{cluster.prefix}/leader")
        time.sleep(4)
        cluster.submit(orders.build_job()).expect()

        assert list(etcd.read_keys(f"{cluster.prefix}/leader")) == [leader_key]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("password", "password"),
        ("no user", "permission"),
        ("authority", "certificate"),
        ("no certificate", "certificate"),
    ],
)
def test_a_coordinator_logs_why_etcd_rejected_it(
    tailrace: Tailrace, secured_etcd: Etcd, certificates: Certificates, tmp_path: Path, fault: str, cause: str
) -> None:
    options, env = build_credential_options(certificates), {"TAILRACE_ETCD_PASSWORD": PASSWORD}
    if fault == "password":
        env["TAILRACE_ETCD_PASSWORD"] += "-mistyped"
    elif fault == "no user":
        del options["--etcd-user"], env["TAILRACE_ETCD_PASSWORD"]
    elif fault == "authority":
        options["--etcd-ca"] = str(Certificates(tmp_path).ca)
    else:
        del options["--etcd-cert"], options["--etcd-key"]

    arguments = ["--etcd", secured_etcd.url, "--etcd-prefix", "/refused", "--listen", f"{HOST}:0"]
    coordinator = tailrace.start("coordinator", *arguments, *format_options(options), env=env)
    wait_until(lambda: cause in coordinator.log.lower(), f"the coordinator to mention the {cause}")
    assert PASSWORD not in coordinator.log
    assert secured_etcd.read_keys("/refused") == {}
