"""Runs Tailrace jobs from Apache Airflow.

Airflow imports this module during its own initialization, so the module must not import Airflow.
"""

from typing import Any


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-provider-tailrace",
        "name": "Tailrace",
        "description": "Runs Tailrace jobs on a cluster",
        "connection-types": [{"connection-type": "tailrace", "hook-class-name": "tailrace_airflow.hooks.TailraceHook"}],
    }
