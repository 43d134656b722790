"""The connection type, tested against coordinators that require a token, TLS and a client certificate."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from harness import Certificates, Cluster, Etcd, Schema, Tailrace, wait_until
from harness.ports import HOST
from integrations.airflow_provider.scenario import Scenario

pytestmark = pytest.mark.slow
TOKEN = "s3cret-token"


@pytest.fixture
def cluster(
    tailrace: Tailrace, etcd: Etcd, certificates: Certificates, source: Schema, postgres_target: Schema
) -> Iterator[Cluster]:
    tailrace.env = {
        "TAILRACE_TOKEN": TOKEN,
        "TAILRACE_TLS_CA": str(certificates.ca),
        "TAILRACE_TLS_CERT": str(certificates.server.certificate),
        "TAILRACE_TLS_KEY": str(certificates.server.key),
    }
    with Cluster(tailrace, etcd=etcd, coordinators=0, workers=0, tls=certificates) as started_cluster:
        for _ in range(2):
            started_cluster.add_coordinator("--tls-client-ca", certificates.ca)
        started_cluster.add_worker()
        wait_until(started_cluster.list_workers, "the worker to join")
        yield started_cluster


@pytest.fixture
def tls(certificates: Certificates) -> dict[str, Any]:
    return {"tls_ca": certificates.ca, "tls_cert": certificates.client.certificate, "tls_key": certificates.client.key}


def test_a_deferred_task_loads_with_a_token_and_tls(scenario: Scenario, tls: dict[str, Any]) -> None:
    scenario.airflow.add_connection(scenario.name, scenario.cluster.url, TOKEN, **tls)
    scenario.add_job(scenario.build_entry("first"))
    scenario.schedule_operator("deferrable=True")
    scenario.run.expect()

    assert scenario.count_target_rows() == {"first": 3}
    assert TOKEN not in scenario.run.read_log() + scenario.airflow.services["triggerer"].log


def test_each_connection_setting_succeeds_or_reports_its_error(
    scenario: Scenario, tls: dict[str, Any], tmp_path: Path
) -> None:
    url, untrusted_certificates = scenario.cluster.url, Certificates(tmp_path / "strangers")
    (stopped := scenario.cluster.add_coordinator()).kill()
    (token_file := tmp_path / "token").write_text(f"{TOKEN}\n")
    no_wait_extras = tls | {"connect_timeout": 0}
    success_message, unreachable_message = "the leader answers; workers: 1", "cannot reach a leading coordinator"
    cases: list[tuple[str, str | None, dict[str, Any], str]] = [
        (f"{HOST}:{stopped.port}, {url.replace('https://', '')}", TOKEN, tls, success_message),
        (url, None, tls | {"token_file": token_file}, success_message),
        (url, "wrong", tls, "refused the token"),
        (url, None, tls, "refused the token"),
        (url, "пароль", tls, "one line of ASCII"),
        (url, TOKEN, no_wait_extras | {"tls_ca": untrusted_certificates.ca}, unreachable_message),
        (url, TOKEN, {"tls_ca": tls["tls_ca"], "connect_timeout": 0}, unreachable_message),
        (url.replace("https", "http"), TOKEN, no_wait_extras, unreachable_message),
        (url, TOKEN, tls | {"tls_key": ""}, "go together"),
        (url, TOKEN, tls | {"tls_ca": tmp_path / "absent.crt"}, "absent.crt"),
        (url, TOKEN, {"tlsca": "x"}, 'unknown extra "tlsca"'),
        (url, TOKEN, {"no_tls": "perhaps"}, "true or false"),
        # 0.0.0.0 is not a loopback address, but it can reach only the local host.
        (url.replace(f"https://{HOST}", "http://0.0.0.0"), TOKEN, {}, "is not encrypted"),
        ("", TOKEN, {}, "must list the coordinators"),
        (f"{HOST}:port", TOKEN, {}, "must list the coordinators"),
    ]
    names = [f"{scenario.name}_{index}" for index in range(len(cases))]
    for name, (host, password, extra, _) in zip(names, cases, strict=True):
        scenario.airflow.add_connection(name, host, password, **extra)
    results = scenario.airflow.run_script("try_connections", *names)

    for name, (*_, expected) in zip(names, cases, strict=True):
        succeeded, message = results[name]
        assert (succeeded, expected in message) == (expected == success_message, True), (name, message)
