"""A temporary certificate authority."""

import ssl
import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness.ports import HOST


@dataclass(frozen=True)
class KeyPair:
    certificate: Path
    key: Path


class Certificates:
    """A CA in `directory`, a `server` pair for localhost and 127.0.0.1, and a `client` pair named "client".

    A second instance in another directory is an unrelated authority, for tests of what must be refused.
    """

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self._authority = self._create(
            "ca", f"Tailrace test CA {directory.name}", ["basicConstraints=critical,CA:TRUE", "keyUsage=keyCertSign"]
        )
        self.ca = self._authority.certificate
        self.server = self.issue("server", hosts=f"DNS:localhost,IP:{HOST}")
        self.client = self.issue("client")

    def issue(self, name: str, hosts: str | None = None) -> KeyPair:
        """Issues a key pair with the common name `name`. `hosts` is a subjectAltName, such as "DNS:localhost"."""
        # etcd connects to itself with its server certificate, so each pair allows server and client authentication.
        extensions = ["basicConstraints=critical,CA:FALSE", "extendedKeyUsage=serverAuth,clientAuth"]
        extensions += [f"subjectAltName={hosts}"] if hosts else []
        return self._create(name, name, extensions, self._authority)

    def _create(self, stem: str, name: str, extensions: list[str], signer: KeyPair | None = None) -> KeyPair:
        pair = KeyPair(self._directory / f"{stem}.crt", self._directory / f"{stem}.key")
        command: list[str | Path] = ["openssl", "req", "-x509", "-config", "/dev/null", "-days", "7", "-nodes"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-subj", f"/CN={name}"]
        command += ["-keyout", pair.key, "-out", pair.certificate]
        command += [part for extension in extensions for part in ("-addext", extension)]
        command += ["-CA", signer.certificate, "-CAkey", signer.key] if signer else []
        completed = subprocess.run(command, capture_output=True, text=True, timeout=30)
        if completed.returncode != 0:
            raise RuntimeError(f"openssl could not issue {name}: {completed.stderr}")
        return pair

    def create_client_context(self) -> ssl.SSLContext:
        """Returns a context that trusts only this CA and presents the `client` pair."""
        context = ssl.create_default_context(cafile=self.ca)
        context.load_cert_chain(self.client.certificate, self.client.key)
        return context
