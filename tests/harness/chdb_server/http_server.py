"""A standalone program that implements ClickHouse's HTTP interface on chdb.

Its only argument is a JSON object with the parameters of `main`; `tls` configures a second port, for HTTPS. The working
directory must contain the engine's config.xml, and may contain a policy file.
"""

import base64
import json
import re
import ssl
import sys
import tempfile
import threading
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from socketserver import ThreadingMixIn
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from .engines import Engine, quote_literal, start_engine
from .policy import Policy

NON_SETTING_PARAMETERS = {"query", "database", "query_id", "wait_end_of_query", "buffer_size"}
STATUSES = {400: [6, 27, 33, 53, 62, 117], 403: [497, 516], 404: [46, 47, 50, 56, 60, 73, 81, 115], 501: [48]}
QUOTED = re.compile(r"""(['"`])(?:\\.|(?!\1).)*\1""", re.DOTALL)
INSERT = re.compile(r"(\s*INSERT\s.*)\s(FORMAT\s+\w+)\s*", re.DOTALL | re.IGNORECASE)


def read_body(request: BaseHTTPRequestHandler) -> bytes:
    def read_exactly(size: int) -> bytes:
        if len(data := request.rfile.read(size)) < size:
            raise EOFError
        return data

    if request.headers["Transfer-Encoding"] != "chunked":
        return read_exactly(int(request.headers["Content-Length"] or 0))
    chunks = []
    while line := request.rfile.readline():
        chunks.append(read_exactly(int(line, 16) + 2)[:-2])
        if not chunks[-1]:
            return b"".join(chunks)
    raise EOFError


class HttpServer(ThreadingMixIn, HTTPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, engine: Engine, login: str) -> None:
        super().__init__((host, port), Handler)
        self.engine = engine
        self.authorization = f"Basic {base64.b64encode(login.encode()).decode()}"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: HttpServer

    def handle(self) -> None:
        with suppress(OSError, EOFError):
            super().handle()

    def do_POST(self) -> None:
        body = read_body(self)
        try:
            status, headers, response_body = 200, {}, self._execute(dict(parse_qsl(urlsplit(self.path).query)), body)
        except RuntimeError as error:
            print(error, flush=True)
            code = int(match[1]) if (match := re.search(r"Code: (\d+)", str(error))) else 1001
            status = next((status for status, codes in STATUSES.items() if code in codes), 500)
            headers, response_body = {"X-ClickHouse-Exception-Code": str(code)}, f"{error}\n".encode()
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": str(len(response_body))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response_body)

    def _is_authenticated(self, policy: Policy) -> bool:
        """Follows ClickHouse's authenticateUserByHTTP: certificate authentication is opt-in and excludes a password."""
        if self.headers["X-ClickHouse-SSL-Certificate-Auth"] != "on":
            return self.headers["Authorization"] == self.server.authorization
        if self.headers["Authorization"] or self.headers["X-ClickHouse-Key"]:
            return False
        certificate: Any = self.connection.getpeercert() if isinstance(self.connection, ssl.SSLSocket) else None
        subject = dict(attribute for name in (certificate or {}).get("subject", ()) for attribute in name)
        return (self.headers["X-ClickHouse-User"], subject.get("commonName")) in policy.certificate_users.items()

    def _execute(self, parameters: dict[str, str], body: bytes) -> bytes:
        policy = Policy.read(Path.cwd())
        if not self._is_authenticated(policy):
            raise RuntimeError("Code: 516. DB::Exception: Authentication failed. (AUTHENTICATION_FAILED)")
        query = parameters.get("query") or body.decode()
        print(query, flush=True)
        if re.search(r";\s*\S", QUOTED.sub("", query)):
            raise RuntimeError("Code: 62. DB::Exception: Multi-statements are not allowed. (SYNTAX_ERROR)")
        settings = dict(policy.profile)
        if policy.max_table_size_to_drop is not None:
            settings |= self.server.engine.limit_drop_size(policy.max_table_size_to_drop)
        settings |= {name: value for name, value in parameters.items() if name not in NON_SETTING_PARAMETERS}
        run = partial(self.server.engine.run, parameters.get("database", "default"), settings)
        if not (insert := INSERT.fullmatch(parameters.get("query", ""))):
            return run(query)
        # The engine infers the compression from the file extension.
        suffix = f".{self.headers['Content-Encoding'] or 'rows'}"
        with tempfile.NamedTemporaryFile(dir=Path.cwd(), suffix=suffix) as rows:
            rows.write(body)
            rows.flush()
            return run(f"{insert[1]} FROM INFILE {quote_literal(rows.name)} {insert[2]}")


def main(packages: str, host: str, port: int, replica_port: int, login: str, tls: dict[str, Any] | None) -> None:
    engine = start_engine(Path(packages), (host, replica_port))
    if tls:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls["ca"])
        context.load_cert_chain(tls["certificate"], tls["key"])
        context.verify_mode = ssl.CERT_REQUIRED if tls["requires_certificate"] else ssl.CERT_NONE
        https_server = HttpServer(host, tls["port"], engine, login)
        https_server.socket = context.wrap_socket(https_server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=https_server.serve_forever, daemon=True).start()
    HttpServer(host, port, engine, login).serve_forever()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
