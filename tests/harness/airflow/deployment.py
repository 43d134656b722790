"""A temporary Airflow, of any version, with its metadata in PostgreSQL."""

import json
import os
import signal
import subprocess
import textwrap
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness import Database, Process, allocate_port, wait_until
from harness.ports import HOST
from harness.process import build_environment
from harness.virtual_environments import create_airflow_environment

SCRIPTS = Path(__file__).parent / "scripts"
TIMEOUT = 240
PRELUDE = """\
from datetime import datetime, timedelta
from pathlib import Path

from airflow import DAG

from tailrace_airflow.dags import job_dag
from tailrace_airflow.operators import TailraceOperator

HERE = Path(__file__).parent
START = datetime(2024, 2, 29)
ONCE = {{"start_date": START, "{schedule}": "@once"}}
"""


class Airflow:
    """`version` is "newest" or "2.3.3". `with` creates the metadata in `database`, which must be empty.

    Until `start` is called, nothing is scheduled.
    """

    def __init__(self, version: str, home: Path, database: Database) -> None:
        self.is_airflow_2 = version == "2.3.3"
        self.bin = create_airflow_environment(version) / "bin"
        self.home = home
        self.dags = home / "dags"
        self.database = database
        self.services: dict[str, Process] = {}
        self._port = allocate_port()
        driver = "psycopg2" if self.is_airflow_2 else "psycopg"
        settings = {
            "CORE__EXECUTOR": "LocalExecutor",
            "CORE__PARALLELISM": "2",
            "CORE__LOAD_EXAMPLES": "false",
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "CORE__FERNET_KEY": "",
            "CORE__HOSTNAME_CALLABLE": "socket.gethostname",
            "CORE__DAGBAG_IMPORT_TIMEOUT": "120",
            "CORE__EXECUTION_API_SERVER_URL": f"http://{HOST}:{self._port}/execution/",
            # On a loaded machine, the API server can take longer than the default 5 seconds to answer.
            "WORKERS__EXECUTION_API_TIMEOUT": "60",
            "DATABASE__SQL_ALCHEMY_CONN": database.url.replace("postgres://", f"postgresql+{driver}://"),
            "DATABASE__LOAD_DEFAULT_CONNECTIONS": "false",
            "API_AUTH__JWT_SECRET": uuid.uuid4().hex * 2,
            "EMAIL__EMAIL_BACKEND": "outbox.send",
            "SCHEDULER__JOB_HEARTBEAT_SEC": "1",
            "SCHEDULER__TRIGGER_TIMEOUT_CHECK_INTERVAL": "1",
            "SCHEDULER__DAG_DIR_LIST_INTERVAL" if self.is_airflow_2 else "DAG_PROCESSOR__REFRESH_INTERVAL": "1",
            "DAG_PROCESSOR__BUNDLE_REFRESH_CHECK_INTERVAL": "1",
            "SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.5",
            "SCHEDULER__SCHEDULE_AFTER_TASK_EXECUTION": "false",
            "WORKERS__MIN_HEARTBEAT_INTERVAL": "1",
            "USAGE_DATA_COLLECTION__ENABLED": "false",
        }
        self.env = {f"AIRFLOW__{name}": value for name, value in settings.items()} | {
            "AIRFLOW_HOME": str(home),
            "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(SCRIPTS),
            "DO_NOT_TRACK": "1",
        }

    def start(self, *names: str) -> None:
        """Starts the services in `names`, or by default all that are not running."""
        commands = {"scheduler": ["--skip-serve-logs"], "triggerer": [] if self.is_airflow_2 else ["--skip-serve-logs"]}
        if not self.is_airflow_2:
            api = ["--host", HOST, "--port", str(self._port), "--apps", "execution"]
            commands = {"api-server": api, "dag-processor": [], **commands}
        for name in names or commands:
            if name not in self.services:
                command = [str(self.bin / "airflow"), name, *commands[name]]
                log = self.home / f"{name}.log"
                self.services[name] = Process(command, log, env=self.env, kill_signal=signal.SIGTERM)
                self.services[name].start()

    def stop(self, name: str) -> None:
        service = self.services.pop(name)
        service.kill()
        # Also kill the service's children, which share its process group.
        with suppress(ProcessLookupError):
            os.killpg(service.pid, signal.SIGKILL)

    def call(self, program: str, *arguments: str | Path) -> str:
        """Runs `program` from Airflow's virtual environment, outside the checkout. Returns its stdout and stderr."""
        completed = subprocess.run(
            [self.bin / program, *arguments],
            cwd=self.home,
            env=build_environment(self.env),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT,
        )
        assert completed.returncode == 0, completed.stdout[-6000:]
        return completed.stdout

    def run_script(self, name: str, *arguments: str | Path) -> Any:
        """Runs scripts/NAME.py, and returns the JSON that it writes to the file in its first argument."""
        result_file = self.home / f"{uuid.uuid4().hex}.json"
        self.call("python", SCRIPTS / f"{name}.py", result_file, *arguments)
        return json.loads(result_file.read_text())

    def add_connection(self, name: str, host: str, password: str | None = None, **extra: object) -> None:
        self.database.execute("delete from connection where conn_id = %s", [name])
        self.database.execute(
            "insert into connection (conn_id, conn_type, host, password, extra, is_encrypted, is_extra_encrypted)"
            " values (%s, 'tailrace', %s, %s, %s, false, false)",
            [name, host, password, json.dumps(extra, default=str)],
        )

    def add_job(self, name: str, **keys: object) -> Path:
        """Writes NAME.yaml to the DAG directory. `source` defaults to "source" and `target` to "dwh"."""
        file = self.dags / f"{name}.yaml"
        file.write_text(json.dumps({"source": "source", "target": "dwh", **keys}, ensure_ascii=False, indent=2))
        return file

    def render_dag_file(self, code: str) -> str:
        """Returns `PRELUDE` followed by `code`, which may use the names that it defines."""
        return PRELUDE.format(schedule="schedule_interval" if self.is_airflow_2 else "schedule") + textwrap.dedent(code)

    def add_dags(self, name: str, code: str) -> None:
        (temporary_file := self.home / "draft").write_text(self.render_dag_file(code))
        temporary_file.replace(self.dags / f"{name}.py")

    def wait_for[T](self, condition: Callable[[], T | None], description: str) -> T:
        def check_condition() -> T | None:
            assert not (errors := self.database.fetch_column("select stacktrace from import_error")), errors[0]
            return condition()

        try:
            return wait_until(check_condition, description, TIMEOUT, interval=0.3)
        except TimeoutError as error:
            logs = [f"--- {name}\n{service.get_log_tail(5)}" for name, service in self.services.items()]
            raise TimeoutError("\n".join([str(error), *logs])) from None

    def __enter__(self) -> Airflow:
        self.dags.mkdir()
        self.call("airflow", "db", "upgrade" if self.is_airflow_2 else "migrate")
        return self

    def __exit__(self, *_: object) -> None:
        for service in self.services.values():
            service.send_signal(signal.SIGTERM)
        for name in list(self.services):
            self.stop(name)
