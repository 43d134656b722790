"""Runs a release's Pod objects as local processes, each on a node of its own, with the Services' names and ports."""

import http.client
import itertools
import random
import re
import shlex
import ssl
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from harness import Result, wait_until
from harness.network import GATEWAY, Network
from harness.ports import HOST
from integrations.deploy.container import Container
from integrations.deploy.control_plane import matches_selector
from integrations.deploy.release import Release

# The host name under which pods reach the host's loopback interface.
EXTERNAL_HOST = "outside.example.com"


def get_port(pod: Mapping[str, Any], name: str) -> int:
    (container,) = pod["spec"]["containers"]
    (number,) = (port["containerPort"] for port in container["ports"] if port["name"] == name)
    return int(number)


def expand_variables(text: str, env: Mapping[str, str]) -> str:
    """Expands $(NAME) as Kubernetes does: an unknown name is left unchanged."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: env.get(match[1], match[0]) if match[1] else "$", text)


class Pod:
    def __init__(self, manifest: Mapping[str, Any], container: Container, command: list[str]) -> None:
        self.manifest = manifest
        self.container = container
        self.process = container.start(command)


class Nodes:
    def __init__(self, release: Release, network: Network, directory: Path) -> None:
        self.release = release
        self.network = network
        self.pods: dict[str, Pod] = {}
        self._directory = directory
        self._subnet = f"127.{random.randint(1, 254)}.{random.randint(1, 254)}"

    def get_node_address(self, pod: str) -> str:
        """Returns a loopback address on the host, which Greenplum's segments can reach."""
        return f"{self._subnet}.{self.network.get_host(pod)[0].rpartition('.')[2]}"

    def rewrite_url(self, url: str, port: int) -> str:
        """Forwards `port` into the pod network, and returns `url` as the pods must use it."""
        self.network.forward_outbound(port)
        return url.replace(HOST, EXTERNAL_HOST)

    def sync(self) -> None:
        """Stops deleted pods, starts new and exited pods, and waits until all pass their probes."""
        manifests, services = self.release.list_resources("pods"), self.release.list_resources("services")
        for name, pod in list(self.pods.items()):
            is_gone = name not in manifests or manifests[name]["metadata"]["uid"] != pod.manifest["metadata"]["uid"]
            if is_gone and pod.process.is_running:
                pod.process.terminate(pod.manifest["spec"]["terminationGracePeriodSeconds"])
            if not pod.process.is_running:
                del self.pods[name]
        hosts = self._build_hosts_file(manifests, services)
        for name, manifest in manifests.items():
            if name not in self.pods:
                self.pods[name] = self._start(name, manifest, hosts)
        self._open_ports(manifests, services)
        for name, probe in itertools.product(self.pods, ["startupProbe", "readinessProbe", "livenessProbe"]):
            self._wait_for_probe(name, probe)

    def kill(self) -> None:
        for pod in self.pods.values():
            pod.process.kill()

    def run_notes_command(self, subcommand: str, stdin: str = "") -> Result:
        """Runs the `kubectl exec ... -- tailrace SUBCOMMAND` line that Helm printed."""
        (line,) = (line for line in self.release.notes.splitlines() if f"-- tailrace {subcommand}" in line)
        arguments = shlex.split(line.partition("<")[0])
        assert arguments[:5] == ["kubectl", "exec", "-i", "-n", self.release.namespace]
        return self.pods[arguments[5]].container.run(arguments[7:], stdin)

    def wait_for_workers(self) -> None:
        names = [name for name in self.pods if "-worker-" in name]
        wait_until(
            lambda: set(names) <= set(self.run_notes_command("workers").stdout.split()), "the workers to join", 90
        )

    def http_get(
        self, pod: str, port: str, path: str, tls: ssl.SSLContext | None, host: str = "", token: str = ""
    ) -> tuple[int, str]:
        address = self.network.get_host(pod)[0], get_port(self.pods[pod].manifest, port)
        with closing(http.client.HTTPConnection(*address)) as connection:
            tcp_socket = self.network.connect(address)
            connection.sock = tls.wrap_socket(tcp_socket, server_hostname=host or None) if tls else tcp_socket
            connection.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def _wait_for_probe(self, name: str, kind: str) -> None:
        probe = self.pods[name].manifest["spec"]["containers"][0][kind]["httpGet"]
        # A kubelet checks no certificate.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE

        def is_probe_passing() -> bool:
            try:
                return (
                    self.http_get(name, probe["port"], probe["path"], tls if probe["scheme"] == "HTTPS" else None)[0]
                    == 200
                )
            except OSError:
                return False

        self.pods[name].process.wait_for(is_probe_passing, f"the {kind} of {name}", 90)

    def _build_hosts_file(self, pods: Mapping[str, Any], services: Mapping[str, Any]) -> str:
        """Returns /etc/hosts text with the DNS records of headless Services while no pod is ready."""
        lines = [f"{HOST} localhost", f"{GATEWAY} {EXTERNAL_HOST}"]
        for (name, pod), (service, manifest) in itertools.product(pods.items(), services.items()):
            spec, domain = manifest["spec"], f"{service}.{self.release.namespace}.svc.cluster.local"
            is_published = spec["clusterIP"] == "None" and spec.get("publishNotReadyAddresses")
            if is_published and matches_selector({"matchLabels": spec["selector"]}, pod):
                pod_hostname = f"{pod['spec']['hostname']}.{domain}" if pod["spec"]["subdomain"] == service else ""
                lines.append(f"{self.network.get_host(name)[0]} {pod_hostname} {domain}")
        return "\n".join(lines) + "\n"

    def _open_ports(self, pods: Mapping[str, Any], services: Mapping[str, Any]) -> None:
        """Forwards host ports and node ports.

        A node port balances round-robin over the pods that its Service selects.
        """
        for name, pod in pods.items():
            for port in pod["spec"]["containers"][0]["ports"]:
                if "hostPort" in port:
                    pod_addresses = itertools.repeat((self.network.get_host(name)[0], port["containerPort"]))
                    self.network.forward_inbound(
                        (self.get_node_address(name), port["hostPort"]), pod_addresses.__next__
                    )
        for spec in (service["spec"] for service in services.values() if service["spec"]["type"] == "NodePort"):
            selected_pods = [
                name for name, pod in pods.items() if matches_selector({"matchLabels": spec["selector"]}, pod)
            ]
            for port, name in itertools.product(spec["ports"], selected_pods):
                backends = [
                    (self.network.get_host(pod_name)[0], get_port(pods[pod_name], port["targetPort"]))
                    for pod_name in selected_pods
                ]
                self.network.forward_inbound(
                    (self.get_node_address(name), port["nodePort"]), itertools.cycle(backends).__next__
                )

    def _start(self, name: str, manifest: Mapping[str, Any], hosts: str) -> Pod:
        (spec,), security = manifest["spec"]["containers"], manifest["spec"]["securityContext"]
        assert security["fsGroup"] == security["runAsGroup"]
        env = self._build_environment(name, spec)
        root = self._directory / f"{name}-{random.randbytes(3).hex()}"
        container = Container(root, self.network.get_host(name)[1], security["runAsUser"], security["runAsGroup"], env)
        container.add_file("/etc/hosts", hosts.encode())
        volumes = {volume["name"]: volume for volume in manifest["spec"]["volumes"]}
        for mount in spec["volumeMounts"]:
            volume, path = volumes[mount["name"]], mount["mountPath"]
            if secret := volume.get("secret"):
                for key, content in self.release.read_secret(secret["secretName"]).items():
                    container.add_file(f"{path}/{key}", content, secret["defaultMode"])
            elif config := volume.get("configMap"):
                for key, text in self.release.list_resources("configmaps")[config["name"]]["data"].items():
                    container.add_file(f"{path}/{key}", text.encode(), config["defaultMode"])
            else:
                claim = volume.get("persistentVolumeClaim", {}).get("claimName")
                container.add_volume(path, self._directory / (claim or manifest["metadata"]["uid"]))
        return Pod(
            manifest, container, [expand_variables(argument, env) for argument in spec["command"] + spec["args"]]
        )

    def _build_environment(self, name: str, spec: Mapping[str, Any]) -> dict[str, str]:
        fields = {"metadata.name": name, "status.podIP": self.network.get_host(name)[0]}
        fields["status.hostIP"] = self.get_node_address(name)
        env: dict[str, str] = {}
        for source in spec.get("envFrom", []):
            env |= {key: value.decode() for key, value in self.release.read_secret(source["secretRef"]["name"]).items()}
        for variable in spec["env"]:
            source = variable.get("valueFrom", {})
            if field := source.get("fieldRef"):
                env[variable["name"]] = fields[field["fieldPath"]]
            elif secret := source.get("secretKeyRef"):
                env[variable["name"]] = self.release.read_secret(secret["name"])[secret["key"]].decode()
            else:
                env[variable["name"]] = expand_variables(variable["value"], env)
        return env
