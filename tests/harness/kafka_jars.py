"""Fetches Apache Kafka's jars from Maven."""

from pathlib import Path

from harness.maven import fetch_maven_jars


def fetch_kafka_jars(version: str) -> Path:
    """Returns the directory of the broker's jars and their dependencies."""
    return fetch_maven_jars(
        f"kafka-{version}", [f"org.apache.kafka:kafka_2.13:{version}", "org.slf4j:slf4j-simple:1.7.36"]
    )
