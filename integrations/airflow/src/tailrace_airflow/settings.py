"""A cluster's addresses and credentials, parsed from an Airflow connection."""

import ipaddress
import json
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tailrace_airflow.errors import InvalidRequestError

DEFAULT_PORT = 7420
# Long enough for a leader election.
DEFAULT_CONNECT_TIMEOUT_SECONDS = 30
EXTRA_KEYS = ("token_file", "tls_ca", "tls_cert", "tls_key", "no_tls", "connect_timeout")


@dataclass(frozen=True)
class Address:
    authority: str
    is_tls: bool


@dataclass(frozen=True)
class Settings:
    addresses: tuple[Address, ...]
    connect_timeout: float
    token: str | None = field(repr=False)
    tls_ca: bytes | None = field(repr=False)
    tls_cert: bytes | None = field(repr=False)
    tls_key: bytes | None = field(repr=False)

    @classmethod
    def from_connection(cls, connection: Any) -> "Settings":
        try:
            return cls._parse_connection(connection)
        except (InvalidRequestError, OSError) as error:
            raise InvalidRequestError(f"the Airflow connection {connection.conn_id}: {error}") from None

    @classmethod
    def _parse_connection(cls, connection: Any) -> "Settings":
        extra = _parse_extra(connection.extra)
        ca, cert, key, token_file = (
            Path(str(extra[name])).read_bytes() if name in extra else None
            for name in ("tls_ca", "tls_cert", "tls_key", "token_file")
        )
        if (cert is None) != (key is None):
            raise InvalidRequestError("tls_cert and tls_key go together; set both or neither")
        token = (connection.password or None) if token_file is None else token_file.decode(errors="replace")
        if token is not None and not ((token := token.strip()) and token.isascii() and token.isprintable()):
            raise InvalidRequestError("the token must be one line of ASCII text")
        no_tls = parse_bool("no_tls", extra.get("no_tls"))
        has_tls_files = not (ca is None and cert is None)
        port = connection.port or DEFAULT_PORT
        hosts = (connection.host or "").split(",")
        addresses = tuple(_parse_address(host.strip(), port, no_tls, has_tls_files) for host in hosts)
        if ca is None and (system_ca_file := ssl.get_default_verify_paths().cafile):
            # By default gRPC uses its bundled root certificates, which lack any private CA.
            ca = Path(system_ca_file).read_bytes()
        connect_timeout = _parse_connect_timeout(extra.get("connect_timeout", DEFAULT_CONNECT_TIMEOUT_SECONDS))
        return cls(addresses, connect_timeout, token, ca, cert, key)


def parse_bool(name: str, value: object) -> bool:
    """Parses a boolean. Templates and connection URIs produce strings, and `bool("False")` would be true."""
    text = str(value).strip().lower()
    if text not in ("true", "yes", "1", "false", "no", "0", "none", ""):
        raise InvalidRequestError(f"{name} must be true or false, not {value!r}")
    return text in ("true", "yes", "1")


def _parse_extra(text: str | None) -> dict[str, Any]:
    try:
        extra = json.loads(text or "{}")
    except ValueError:
        extra = None
    if not isinstance(extra, dict):
        raise InvalidRequestError("`extra` must be a JSON object")
    if unknown_keys := sorted(set(extra) - set(EXTRA_KEYS)):
        raise InvalidRequestError(f'unknown extra "{unknown_keys[0]}"; use one of: {", ".join(EXTRA_KEYS)}')
    return {name: value for name, value in extra.items() if value not in (None, "")}


def _parse_connect_timeout(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise InvalidRequestError(f"connect_timeout must be a number of seconds, not {value!r}") from None


def _parse_address(text: str, default_port: int, no_tls: bool, has_tls_files: bool) -> Address:
    """Parses an address as `--coordinator` does.

    An address without a scheme uses TLS, unless no TLS file is set and either the host is loopback or `no_tls` is set.
    """
    invalid_host_error = InvalidRequestError(
        "`host` must list the coordinators, such as c1.example.com:7420,c2.example.com:7420"
    )
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        host = url.hostname
        port = url.port or default_port
    except ValueError:
        raise invalid_host_error from None
    if not host or "@" in url.netloc or url.scheme not in ("", "http", "https"):
        raise invalid_host_error
    allows_plaintext = no_tls or _is_loopback(host)
    if url.scheme == "http" and not allows_plaintext:
        raise InvalidRequestError(f"{text} is not encrypted; use https://, or allow it with the extra no_tls")
    is_tls = url.scheme == "https" if url.scheme else has_tls_files or not allows_plaintext
    return Address(f"[{host}]:{port}" if ":" in host else f"{host}:{port}", is_tls)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
