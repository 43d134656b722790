"""A load that records the server, login and transport that a source URL resolves to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from harness import Result, Schema, Tailrace

_SESSION_QUERY = """
    select current_user::text as login, current_database()::text as database, current_setting('port')::int as port,
        case when inet_client_addr() is null then 'socket' when ssl then 'tls' else 'tcp' end as transport
    from pg_stat_ssl where pid = pg_backend_pid()
"""


class Session(NamedTuple):
    login: str
    database: str
    port: int
    transport: str


@dataclass(frozen=True)
class SessionProbe:
    """Loads one row that describes the source's session. `home` is the command's HOME."""

    tailrace: Tailrace
    target: Schema
    home: Path

    @property
    def job(self) -> dict[str, Any]:
        return {"tables": [{"query": _SESSION_QUERY, "into": self.target.qualify_table("session"), "mode": "replace"}]}

    def run(self, url: str, **variables: str) -> Result:
        self.tailrace.connections["source"] = url
        return self.tailrace.run(self.job, env=variables)

    def connect(self, url: str, **variables: str) -> Session:
        self.run(url, **variables).expect()
        return self.read_session()

    def read_session(self) -> Session:
        (row,) = self.target.fetch_rows("select login, database, port, transport from session")
        return Session(*row)

    def write_password_file(self, text: str, name: str = ".pgpass", mode: int = 0o600) -> str:
        file = self.home / name
        file.write_text(text)
        file.chmod(mode)
        return str(file)
