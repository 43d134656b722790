"""Tests each named connection as Airflow's Test button does, with its URI in an environment variable."""

import json
import os
import sys
from pathlib import Path

from airflow.models.connection import Connection

result_file, *names = sys.argv[1:]
connections = {name: Connection.get_connection_from_secrets(name) for name in names}
os.environ |= {f"AIRFLOW_CONN_{name.upper()}": connection.get_uri() for name, connection in connections.items()}
Path(result_file).write_text(
    json.dumps({name: connection.test_connection() for name, connection in connections.items()})
)
