"""JDBC drivers and their servers. Each function returns a directory of jars."""

from pathlib import Path

from harness.maven import fetch_maven_jars


def _fetch_jars(*artifacts: str, exclude_dependencies: bool = False) -> Path:
    _, name, version = artifacts[0].split(":")
    return fetch_maven_jars(f"jars-{name}-{version}", artifacts, exclude_dependencies=exclude_dependencies)


def fetch_h2() -> Path:
    return _fetch_jars("com.h2database:h2:2.5.252")


def fetch_postgresql_driver() -> Path:
    return _fetch_jars("org.postgresql:postgresql:42.7.15", exclude_dependencies=True)


def fetch_derby_driver() -> Path:
    return _fetch_jars("org.apache.derby:derbyclient:10.17.1.0")


def fetch_derby_server() -> Path:
    return _fetch_jars("org.apache.derby:derbynet:10.17.1.0")


def fetch_avatica_driver() -> Path:
    return _fetch_jars("org.apache.calcite.avatica:avatica-core:1.29.0")


def fetch_avatica_server() -> Path:
    return _fetch_jars("org.apache.calcite.avatica:avatica-server:1.29.0")


def fetch_phoenix_thin_driver() -> Path:
    return _fetch_jars("org.apache.phoenix:phoenix-queryserver-client:6.0.0", exclude_dependencies=True)


def fetch_phoenix_query_server() -> Path:
    return _fetch_jars(
        "org.apache.phoenix:phoenix-queryserver:6.0.0", "org.slf4j:slf4j-simple:1.7.36", exclude_dependencies=True
    )


def fetch_phoenix_and_hbase() -> Path:
    """Fetches the thick driver's jar, which also contains the server classes."""
    return _fetch_jars("org.apache.phoenix:phoenix-client-embedded-hbase-2.2:5.1.1", exclude_dependencies=True)
