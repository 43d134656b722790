"""HTTP client functions for a local server's endpoints."""

import http.client
import ssl

from harness.ports import HOST


def fetch_text(port: int, path: str, tls: ssl.SSLContext | None = None, timeout: float = 2) -> str | None:
    """Returns the response body, or None if the request fails or the status is not 200."""
    connection = (
        http.client.HTTPSConnection(HOST, port, timeout=timeout, context=tls)
        if tls
        else http.client.HTTPConnection(HOST, port, timeout=timeout)
    )
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.read().decode() if response.status == 200 else None
    except OSError, http.client.HTTPException:
        return None
    finally:
        connection.close()


def fetch_metrics(port: int, tls: ssl.SSLContext | None = None) -> dict[str, float]:
    """Returns Prometheus samples keyed by name and labels, or an empty dictionary if the request fails."""
    lines = (fetch_text(port, "/metrics", tls) or "").splitlines()
    samples = (line.rpartition(" ") for line in lines if line and not line.startswith("#"))
    return {name: float(value) for name, _, value in samples}
