"""A temporary single-member etcd."""

import base64
import json
import shutil
import subprocess
from collections.abc import Sequence

from harness import endpoints
from harness.certificates import Certificates
from harness.ports import HOST, allocate_port
from harness.process import Process, build_environment
from harness.server import ProcessServer

# The shortest lease that etcd grants with its default election timeout.
MIN_LEASE_SECONDS = 2


class Etcd(ProcessServer):
    """With `password`, clients must log in as "root". `client_certificates` requires a certificate from `tls`."""

    def __init__(
        self,
        *,
        tls: Certificates | None = None,
        client_certificates: bool = False,
        password: str | None = None,
        args: Sequence[str] = (),
    ) -> None:
        if client_certificates and not tls:
            raise ValueError("`client_certificates` requires `tls`")
        super().__init__()
        self.port = allocate_port()
        self.url = f"{'https' if tls else 'http'}://{HOST}:{self.port}"
        self.password = password
        self._tls = tls
        self._context = tls.create_client_context() if tls else None
        self._data = self.directory / "data"
        peer = f"http://{HOST}:{allocate_port()}"
        command = ["etcd", "--name=harness", f"--data-dir={self._data}", f"--initial-cluster=harness={peer}"]
        command += [f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"]
        command += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
        if tls:
            command += [f"--cert-file={tls.server.certificate}", f"--key-file={tls.server.key}"]
        if tls and client_certificates:
            command += ["--client-cert-auth", f"--trusted-ca-file={tls.ca}"]
        self.process = Process([*command, *args], self.directory / "etcd.log")

    def _set_up(self) -> None:
        self.start()
        if self.password:
            self._run_command("user", "add", f"root:{self.password}")
            self._run_command("user", "grant-role", "root", "root")
            self._run_command("auth", "enable")

    def start(self) -> None:
        self.process.start()
        self.process.wait_for(lambda: self.get_metrics().get("etcd_server_has_leader"), "etcd to elect a leader")

    def wipe(self) -> None:
        """Deletes all data, and restarts at the same address."""
        self.kill()
        shutil.rmtree(self._data)
        self._set_up()

    def get_metrics(self) -> dict[str, float]:
        return endpoints.fetch_metrics(self.port, self._context)

    def run_etcdctl(self, *arguments: str) -> str:
        """Runs etcdctl with full privileges, and returns its output."""
        return self._run_command(*([f"--user=root:{self.password}"] if self.password else []), *arguments)

    def read_keys(self, prefix: str = "") -> dict[str, bytes]:
        response = json.loads(self.run_etcdctl("get", "--prefix", "--write-out=json", prefix))
        return {
            base64.b64decode(pair["key"]).decode(errors="replace"): base64.b64decode(pair.get("value", ""))
            for pair in response.get("kvs", [])
        }

    def _run_command(self, *arguments: str) -> str:
        command = ["etcdctl", f"--endpoints={self.url}", *arguments]
        if tls := self._tls:
            command += [f"--cacert={tls.ca}", f"--cert={tls.client.certificate}", f"--key={tls.client.key}"]
        completed = subprocess.run(
            command, env=build_environment({"ETCDCTL_API": "3"}), capture_output=True, text=True, timeout=60
        )
        if completed.returncode != 0:
            raise RuntimeError(f"etcdctl failed: {completed.stderr}")
        return completed.stdout
