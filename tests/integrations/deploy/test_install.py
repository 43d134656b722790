"""The resources in the API server after an installation or an upgrade."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest

from integrations.deploy.control_plane import ControlPlane, matches_selector
from integrations.deploy.nodes import get_port
from integrations.deploy.release import Release
from integrations.deploy.tools import HELM_3, HELM_4

SEGMENTS = {"ipBlock": {"cidr": "192.0.2.0/24"}}
AIRFLOW = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "airflow"}}}
ALL_OPTIONS = {
    "tls": {"extraNames": ["etl.example.com"]},
    "gpfdist": {
        "expose": "service",
        "plaintext": True,
        "service": {
            "type": "LoadBalancer",
            "hosts": "etl{index}.example.com",
            "annotations": {"external-dns.alpha.kubernetes.io/hostname": "{host}"},
            "loadBalancerSourceRanges": ["192.0.2.0/24"],
        },
    },
    "worker": {
        "drainSeconds": 3600,
        "autoscaling": {"enabled": True, "maxReplicas": 3},
        "nodeSelector": {"pool": "etl"},
        "tolerations": [{"key": "etl", "operator": "Exists"}],
        "podAnnotations": {"team": "dwh"},
        "extraEnv": [{"name": "TZ", "value": "UTC"}],
        "extraVolumes": [{"name": "drivers", "persistentVolumeClaim": {"claimName": "drivers"}}],
        "extraVolumeMounts": [{"name": "drivers", "mountPath": "/opt/drivers"}],
    },
    "imagePullSecrets": [{"name": "registry"}],
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "networkPolicy": {"enabled": True, "segments": [SEGMENTS], "clients": [AIRFLOW]},
}


def select_names(selector: Mapping[str, Any], items: Mapping[str, Any]) -> list[str]:
    return [name.removeprefix("etl-tailrace-") for name, item in items.items() if matches_selector(selector, item)]


def get_allowed_ingress(release: Release) -> dict[tuple[str, int], list[Any]]:
    """Returns the allowed ingress peers for each port of each component's first pod."""
    pods, allowed = release.list_resources("pods"), {}
    for policy in release.list_resources("networkpolicies").values():
        name = select_names(policy["spec"]["podSelector"], pods)[0]
        for rule in policy["spec"]["ingress"]:
            (port,) = rule["ports"]
            allowed[name, get_port(pods[f"etl-tailrace-{name}"], port["port"])] = [
                select_names(peer["podSelector"], pods)[0] if "podSelector" in peer else peer for peer in rule["from"]
            ]
    return allowed


@pytest.mark.parametrize("package", [HELM_4, pytest.param(HELM_3, marks=pytest.mark.slow)])
def test_an_upgrade_turns_every_option_on_and_keeps_the_secrets(release: Release, package: str) -> None:
    def read_secrets() -> dict[str, dict[str, bytes]]:
        return {
            name: release.read_secret(f"etl-tailrace-{name}") for name in ["token", "ca", "tls", "etcd-ca", "etcd-tls"]
        }

    release.apply({}, package)
    pods, first = release.list_resources("pods"), read_secrets()
    assert "go through COPY" in release.notes
    assert all(pod["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"] for pod in pods.values())
    budgets = release.list_resources("poddisruptionbudgets").values()
    assert [
        (select_names(budget["spec"]["selector"], pods), budget["spec"]["maxUnavailable"]) for budget in budgets
    ] == [
        (["coordinator-0", "coordinator-1"], 1),
        (["etcd-0", "etcd-1", "etcd-2"], 1),
        (["worker-0", "worker-1"], 1),
    ]

    release.apply(ALL_OPTIONS, package)
    pods, second = release.list_resources("pods"), read_secrets()
    # Only the certificate is new, for its new name.
    assert second["tls"]["tls.crt"] != first["tls"]["tls.crt"]
    assert second["tls"]["ca.crt"] == first["tls"]["ca.crt"]
    assert second | {"tls": {}} == first | {"tls": {}}

    worker = pods["etl-tailrace-worker-0"]["spec"]
    assert "--drain-timeout=3600s" in worker["containers"][0]["args"]
    assert {"name": "drivers", "mountPath": "/opt/drivers"} in worker["containers"][0]["volumeMounts"]
    assert (worker["terminationGracePeriodSeconds"], worker["nodeSelector"]) == (3630, {"pool": "etl"})
    (autoscaler,) = release.list_resources("horizontalpodautoscalers").values()
    assert autoscaler["spec"]["scaleTargetRef"]["name"] == "etl-tailrace-worker"
    # The last worker that the autoscaler may add already has its Service and address.
    service = release.list_resources("services")["etl-tailrace-worker-2"]
    assert service["metadata"]["annotations"]["external-dns.alpha.kubernetes.io/hostname"] == "etl2.example.com"
    assert service["spec"]["publishNotReadyAddresses"]
    assert (
        "etl2.example.com:8081"
        in release.list_resources("configmaps")["etl-tailrace-addresses"]["data"]["etl-tailrace-worker-2"]
    )
    assert get_allowed_ingress(release) == {
        ("coordinator-0", 7420): ["coordinator-0", "worker-0", AIRFLOW],
        ("worker-0", 7420): [AIRFLOW],
        ("worker-0", 8081): [SEGMENTS],
        ("etcd-0", 2379): ["coordinator-0", "etcd-0"],
        ("etcd-0", 2380): ["etcd-0"],
    }


@pytest.mark.slow
def test_etcd_cannot_be_resized(release: Release) -> None:
    release.apply({"etcd": {"replicas": 1}})
    assert "etcd has 1 members" in release.try_apply({"etcd": {"replicas": 3}}).expect(1).stderr


@pytest.mark.slow
def test_the_longest_release_name_gives_valid_names(control_plane: ControlPlane, tmp_path: Path) -> None:
    release = Release(control_plane, tmp_path, name="warehouse.loader-" + "x" * 36)
    release.apply({"gpfdist": {"expose": "service", "plaintext": True, "service": {"type": "ClusterIP"}}})
    assert len(release.list_resources("pods")) == 7
    for worker, line in next(iter(release.list_resources("configmaps").values()))["data"].items():
        assert worker in release.list_resources("services")
        assert f'"{worker}.{release.namespace}.svc.cluster.local:8081"' in line
