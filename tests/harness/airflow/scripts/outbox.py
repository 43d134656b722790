"""An e-mail backend that keeps each message in a file."""

import os
import time
from pathlib import Path


def send(to: str | list[str], subject: str, html_content: str, *_: object, **__: object) -> None:
    directory = Path(os.environ["AIRFLOW_HOME"], "outbox")
    directory.mkdir(exist_ok=True)
    (directory / f"{to if isinstance(to, str) else to[0]}-{time.time_ns()}").write_text(html_content)
