"""Invalid chart values are rejected with a message that explains the fix."""

import json
from pathlib import Path

import pytest

from integrations.deploy.release import CHART, Values, run_helm

# Avoids generating keys in each test case.
EXISTING_CERTIFICATES = "--set=tls.existingSecret=tls,etcd.existingSecret=etcd"


def build_service_values(**service: object) -> dict[str, object]:
    return {"gpfdist": {"expose": "service", "plaintext": True, "service": service}}


INVALID_VALUES = [
    ({"worker": {"replica": 3}}, "'replica' not allowed"),
    ({"coordinator": {"replicas": 0}}, "/coordinator/replicas"),
    ({"coordinator": {"lease": "soon"}}, "/coordinator/lease"),
    ({"etcd": {"replicas": 2}}, "/etcd/replicas"),
    ({"etcd": {"persistence": {"enabled": False}}}, "set etcd.replicas to 1"),
    ({"etcd": {"external": {"endpoints": ["http://etcd:2379"]}}}, "etcd.external.plaintext"),
    ({"connections": {"entries": {"dwh": {"max_connections": 2}}}}, "missing property 'url'"),
    ({"connections": {"entries": {"dwh": "postgres://dwh"}, "existingSecret": "mine"}}, "not both"),
    ({"serviceAccount": {"name": "Loader"}}, "/serviceAccount/name"),
    ({"serviceAccount": {"create": False, "annotations": {"role": "loader"}}}, "needs serviceAccount.create"),
    ({"worker": {"podLabels": {"azure.workload.identity/use": True}}}, "/worker/podLabels"),
    ({"etcd": {"podLabels": {"app.kubernetes.io/component": "worker"}}}, "etcd.podLabels cannot set"),
    ({"gpfdist": {"expose": "hostPort"}}, "needs gpfdist.tlsSecret"),
    ({"gpfdist": {"plaintext": True, "tlsSecret": "mine"}}, "not both"),
    ({"gpfdist": {"plaintext": True}, "networkPolicy": {"enabled": True}}, "networkPolicy.segments"),
    (build_service_values(type="LoadBalancer"), "set gpfdist.service.hosts"),
    (build_service_values(type="LoadBalancer", hosts="etl.example.com"), "every worker one address"),
    (build_service_values(hosts=["a", "b"]) | {"worker": {"autoscaling": {"enabled": True}}}, "each of 6 workers"),
    (build_service_values(hosts="{name}.example.com"), "/gpfdist/service/hosts"),
    ({"worker": {"autoscaling": {"enabled": True, "minReplicas": 7}}}, "above maxReplicas"),
]


@pytest.mark.parametrize(("values", "message"), INVALID_VALUES, ids=[message for _, message in INVALID_VALUES])
def test_invalid_values_are_rejected(tmp_path: Path, values: Values, message: str) -> None:
    assert message in run_helm(tmp_path, "template", CHART, EXISTING_CERTIFICATES, values=values).expect(1).stderr


def test_the_chart_passes_lint(tmp_path: Path) -> None:
    run_helm(tmp_path, "lint", "--strict", CHART, EXISTING_CERTIFICATES, values={}).expect()


@pytest.mark.parametrize("volume_source", [{}, {"ephemeral": {"volumeClaimTemplate": {"spec": {}}}}])
def test_a_workers_tmpdir_is_a_writable_volume(tmp_path: Path, volume_source: Values) -> None:
    options = [EXISTING_CERTIFICATES, "--show-only=templates/worker.yaml"]
    result = run_helm(tmp_path, "template", CHART, *options, values={"worker": {"tmpVolume": volume_source}})
    list_items = [line.strip().removeprefix("- ") for line in result.expect().stdout.splitlines()]
    assert {"{name: TMPDIR, value: /tmp}", "{name: tmp, mountPath: /tmp}"} <= set(list_items)
    expected_volume = {"name": "tmp", **(volume_source or {"emptyDir": {}})}
    assert json.dumps(expected_volume, separators=(",", ":"), sort_keys=True) in list_items
