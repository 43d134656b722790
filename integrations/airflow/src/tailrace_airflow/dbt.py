"""An operator that builds dbt models by tag."""

import os
import re
import shlex
import subprocess
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tailrace_airflow.compat import AirflowException, AirflowFailException, AirflowSkipException, BaseOperator

MAX_ERROR_LINES = 30
# dbt cannot escape these characters in a selector, so a tag that contains them would select other models.
_SELECTOR_SYNTAX = re.compile(r"[\s,*?\[]|\+\d*$|^$")


class DbtBuildOperator(BaseOperator):
    """Runs `dbt build --select tag:...`, without a shell. The task is skipped if there are no tags.

    :param project_dir: the dbt project and working directory, relative to the DAG file's directory.
    :param tags: the tags to build.
    :param tags_from: the task id of a `TailraceResolveOperator`, whose XCom `tags` is added to `tags`.
    :param executable: the dbt executable, which may be in a separate virtual environment.
    :param arguments: additional command-line arguments, such as `["--profiles-dir", "."]`.
    :param env: variables to add to dbt's environment.
    """

    template_fields: Sequence[str] = ("project_dir", "arguments", "env")
    ui_color = "#ffd9cc"

    def __init__(
        self,
        *,
        project_dir: str | os.PathLike[str],
        tags: str | Sequence[str] = (),
        tags_from: str | None = None,
        executable: str | os.PathLike[str] = "dbt",
        arguments: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.project_dir = os.fspath(project_dir) if isinstance(project_dir, os.PathLike) else project_dir
        self.tags = [tags] if isinstance(tags, str) else tags
        self.tags_from = tags_from
        self.executable = executable
        self.arguments = arguments
        self.env = env
        self._process: subprocess.Popen[str] | None = None

    def execute(self, context: Any) -> None:
        command = [os.fspath(self.executable), "build", "--select", *self._build_selectors(context)]
        command += map(str, self.arguments)
        self.log.info("running %s", shlex.join(command))
        try:
            self._process = process = subprocess.Popen(
                command,
                cwd=Path(self.dag.folder, self.project_dir),
                env={
                    **os.environ,
                    "DBT_USE_COLORS": "false",
                    **{name: str(value) for name, value in (self.env or {}).items()},
                },
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise AirflowException(f"cannot start dbt: {error}") from None
        last_lines: deque[str] = deque(maxlen=MAX_ERROR_LINES)
        for line in map(str.rstrip, process.stdout or ()):
            self.log.info("%s", line)
            last_lines.append(line)
        if exit_code := process.wait():
            raise AirflowException("\n".join([f"dbt build exited with code {exit_code}", *last_lines]))

    def on_kill(self) -> None:
        if self._process:
            self._process.terminate()

    def _build_selectors(self, context: Any) -> list[str]:
        tags = set(self.tags)
        if self.tags_from:
            tags.update(context["ti"].xcom_pull(task_ids=self.tags_from, key="tags") or ())
        if not tags:
            raise AirflowSkipException("the job has no `tags`, so no dbt model is selected")
        for tag in sorted(tags):
            if _SELECTOR_SYNTAX.search(tag):
                raise AirflowFailException(
                    f"dbt cannot select the tag {tag!r}; it must not contain spaces, commas or wildcards, or end in +"
                )
        return [f"tag:{tag}" for tag in sorted(tags)]
