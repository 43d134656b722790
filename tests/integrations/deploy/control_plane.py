"""A temporary kube-apiserver, with the controllers that create Pods from StatefulSets. There are no nodes."""

import http.client
import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from harness import Certificates, Etcd, Process, allocate_port
from harness.conda import install_program
from harness.ports import HOST
from integrations.deploy.tools import KUBERNETES

API_GROUPS = {
    "customresourcedefinitions": "apiextensions.k8s.io/v1",
    "horizontalpodautoscalers": "autoscaling/v2",
    "networkpolicies": "networking.k8s.io/v1",
    "poddisruptionbudgets": "policy/v1",
    "servicemonitors": "monitoring.coreos.com/v1",
    "statefulsets": "apps/v1",
}


class ControlPlane:
    def __init__(self, directory: Path, certificates: Certificates) -> None:
        self.port = allocate_port()
        self.token = secrets.token_hex(16)
        self.kubeconfig = directory / "kubeconfig"
        self._tls = certificates.create_client_context()
        cluster = {"server": f"https://{HOST}:{self.port}", "certificate-authority": str(certificates.ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def call(self, method: str, resource: str, namespace: str = "", body: object = None) -> Any:
        """`resource` is a plural such as "pods", or "pods/NAME"."""
        group = API_GROUPS.get(resource.partition("/")[0])
        scope = f"/namespaces/{namespace}" if namespace else ""
        status, reply = self._request(method, f"{f'/apis/{group}' if group else '/api/v1'}{scope}/{resource}", body)
        if status >= 300:
            raise RuntimeError(f"{method} {resource}: {reply}")
        return json.loads(reply)

    def is_ready(self) -> bool:
        try:
            return self._request("GET", "/readyz", None)[0] == 200
        except OSError:
            return False

    def _request(self, method: str, path: str, body: object) -> tuple[int, str]:
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        with closing(http.client.HTTPSConnection(HOST, self.port, timeout=60, context=self._tls)) as connection:
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()


def matches_selector(selector: Mapping[str, Any], item: Mapping[str, Any]) -> bool:
    """Returns whether `selector` matches `item`. The only supported expression operator is `In`."""
    expected = [(key, [value]) for key, value in selector.get("matchLabels", {}).items()]
    for expression in selector.get("matchExpressions", []):
        assert expression["operator"] == "In"
        expected.append((expression["key"], expression["values"]))
    return all(item["metadata"].get("labels", {}).get(key) in values for key, values in expected)


@contextmanager
def start_control_plane(directory: Path, certificates: Certificates) -> Iterator[ControlPlane]:
    control_plane, key_pair = ControlPlane(directory, certificates), certificates.server
    (directory / "users.csv").write_text(f"{control_plane.token},test,test,system:masters\n")
    with ExitStack() as cleanup:

        def start_component(name: str, *arguments: str) -> Process:
            process = Process([install_program(KUBERNETES, name), *arguments], directory / f"{name}.log")
            cleanup.callback(process.kill)
            process.start()
            return process

        start_component(
            "kube-apiserver",
            f"--etcd-servers={cleanup.enter_context(Etcd()).url}",
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            f"--secure-port={control_plane.port}",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={key_pair.certificate}",
            f"--tls-private-key-file={key_pair.key}",
            f"--token-auth-file={directory / 'users.csv'}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            f"--service-account-key-file={key_pair.certificate}",
            f"--service-account-signing-key-file={key_pair.key}",
            "--service-cluster-ip-range=10.96.0.0/16",
            # Tests take their node ports from `allocate_port`.
            "--service-node-port-range=10000-32767",
        ).wait_for(control_plane.is_ready, "kube-apiserver to be ready", 120)
        start_component(
            "kube-controller-manager",
            f"--kubeconfig={control_plane.kubeconfig}",
            "--controllers=statefulset-controller,serviceaccount-controller",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=500",
        )
        control_plane.call("POST", "customresourcedefinitions", body=_SERVICE_MONITORS)
        yield control_plane


# Prometheus Operator's kind, without its schema.
_SERVICE_MONITORS = {
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}
