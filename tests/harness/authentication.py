"""Helpers for clusters that require a token or TLS certificates."""

from pathlib import Path

from harness import Certificates, Cluster, KeyPair, wait_until

TOKEN = "token-5f1c9a7e0b3d4c62"


def build_tls_arguments(pair: KeyPair) -> list[str | Path]:
    return ["--tls-cert", pair.certificate, "--tls-key", pair.key]


def build_ca_env(authority: Certificates) -> dict[str, str]:
    return {"TAILRACE_TLS_CA": str(authority.ca)}


def build_client_certificate_env(pair: KeyPair) -> dict[str, str]:
    return {"TAILRACE_TLS_CERT": str(pair.certificate), "TAILRACE_TLS_KEY": str(pair.key)}


class AuthenticatedCluster(Cluster):
    """Checks readiness with a client command, since the metrics endpoint also requires the token."""

    def wait_ready(self, timeout: float = 30) -> None:
        def have_all_workers_joined() -> bool:
            result = self.call("workers", "--json", timeout=timeout)
            return result.code == 0 and len(result.report) == len(self.workers)

        wait_until(have_all_workers_joined, "every worker to join", timeout, interval=0.1)
