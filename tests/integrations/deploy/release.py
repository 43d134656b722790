"""Runs Helm on the chart, and manages one release in its own namespace."""

import base64
import json
import os
import subprocess
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness import Result, wait_until
from harness.conda import install_program
from harness.tailrace import REPOSITORY
from integrations.deploy.control_plane import ControlPlane
from integrations.deploy.tools import HELM_4

CHART = REPOSITORY / "deploy/chart"
Values = Mapping[str, Any]


def run_helm(
    home: Path, *arguments: str | Path, values: Values, kubeconfig: Path | None = None, package: str = HELM_4
) -> Result:
    """Runs Helm without inheriting environment variables, so it cannot see the user's clusters or settings."""
    completed = subprocess.run(
        [install_program(package, "helm"), *arguments, "--values=-"],
        env={"HOME": str(home), "KUBECONFIG": str(kubeconfig or os.devnull)},
        input=json.dumps(values),
        capture_output=True,
        text=True,
        timeout=120,
    )
    return Result(completed.returncode, completed.stdout, completed.stderr)


class Release:
    """`policy` is the Pod Security Standard that its namespace enforces."""

    def __init__(self, control_plane: ControlPlane, home: Path, policy: str = "restricted", name: str = "etl") -> None:
        self.name = name
        self.namespace = f"test-{uuid.uuid4().hex[:8]}"
        self.notes = ""
        self._control_plane = control_plane
        self._home = home
        labels = {"pod-security.kubernetes.io/enforce": policy}
        control_plane.call("POST", "namespaces", body={"metadata": {"name": self.namespace, "labels": labels}})
        wait_until(lambda: self.list_resources("serviceaccounts"), "the namespace's default account", 60)

    def try_apply(self, values: Values, package: str = HELM_4) -> Result:
        arguments = ["upgrade", "--install", self.name, str(CHART), f"--namespace={self.namespace}"]
        return run_helm(
            self._home, *arguments, values=values, kubeconfig=self._control_plane.kubeconfig, package=package
        )

    def apply(self, values: Values, package: str = HELM_4) -> None:
        """Installs or upgrades, and waits until every pod exists and is of the newest revision."""
        result = self.try_apply(values, package).expect()
        assert "warning" not in result.stderr.lower()
        self.notes = result.stdout.partition("NOTES:")[2]
        try:
            wait_until(self._roll_pods, "the StatefulSets' pods", 60, interval=0.1)
        except TimeoutError as error:
            warnings = {
                event["message"] for event in self.list_resources("events").values() if event["type"] == "Warning"
            }
            raise TimeoutError(f"{error}: {warnings}") from None

    def list_resources(self, resource: str) -> dict[str, Any]:
        items = self._control_plane.call("GET", resource, self.namespace)["items"]
        return {item["metadata"]["name"]: item for item in items}

    def read_secret(self, name: str) -> dict[str, bytes]:
        data = self._control_plane.call("GET", f"secrets/{name}", self.namespace)["data"]
        return {key: base64.b64decode(value) for key, value in data.items()}

    def create_secret(self, name: str, content: Mapping[str, str | Path]) -> None:
        texts = {key: value.read_text() if isinstance(value, Path) else value for key, value in content.items()}
        self._control_plane.call("POST", "secrets", self.namespace, {"metadata": {"name": name}, "stringData": texts})

    def _roll_pods(self) -> bool:
        """Deletes outdated pods, as the controller would if a kubelet told it that the others were ready."""
        stateful_sets, pods = self.list_resources("statefulsets"), self.list_resources("pods")
        if any(
            stateful_set["status"].get("observedGeneration") != stateful_set["metadata"]["generation"]
            for stateful_set in stateful_sets.values()
        ):
            return False
        expected = {
            f"{name}-{index}": stateful_set["status"]["updateRevision"]
            for name, stateful_set in stateful_sets.items()
            for index in range(stateful_set["spec"]["replicas"])
        }
        actual = {name: pod["metadata"]["labels"]["controller-revision-hash"] for name, pod in pods.items()}
        for name in actual.keys() & expected.keys():
            if actual[name] != expected[name]:
                self._control_plane.call("DELETE", f"pods/{name}", self.namespace)
        return actual == expected
