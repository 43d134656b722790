"""Authentication for the status page."""

import base64
import http.client
from collections.abc import Iterator
from contextlib import closing

import grpc
import pytest
from playwright.sync_api import Browser, Page, expect

from harness import Cluster, Etcd, Node, Tailrace, wait_until
from harness.ports import HOST
from integrations.status_page.locators import locate_section

TOKEN = "token:5f1c9a7e0b3d4c62"
PATHS = ["/", "/status.css", "/status.js", "/status.json"]


def build_basic_authorization(password: str, user: str = "anyone") -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def get_http_status(node: Node, path: str, **headers: str) -> int:
    with closing(http.client.HTTPConnection(HOST, node.port, timeout=30)) as connection:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status


@pytest.fixture
def token_coordinator(tailrace: Tailrace, etcd: Etcd) -> Iterator[Node]:
    with Cluster(tailrace, etcd=etcd, coordinators=0, workers=0, env={"TAILRACE_TOKEN": TOKEN}) as cluster:
        node = cluster.add_coordinator()
        wait_until(lambda: get_http_status(node, "/status.json", Authorization=f"Bearer {TOKEN}") == 200, "a leader")
        yield node


def test_every_path_needs_the_token(token_coordinator: Node) -> None:
    for path in PATHS:
        assert get_http_status(token_coordinator, path) == 401
        for invalid_header in (
            "Bearer wrong",
            build_basic_authorization("wrong"),
            build_basic_authorization("", user=TOKEN),
            "Basic ???",
        ):
            assert get_http_status(token_coordinator, path, Authorization=invalid_header) == 401
        for valid_header in (
            f"Bearer {TOKEN}",
            build_basic_authorization(TOKEN),
            build_basic_authorization(TOKEN, user=""),
        ):
            assert get_http_status(token_coordinator, path, Authorization=valid_header, Host="tailrace.test") == 200


def test_a_browser_sends_the_token_as_its_password(browser: Browser, token_coordinator: Node) -> None:
    with browser.new_context(http_credentials={"username": "anyone", "password": TOKEN}) as context:
        page = context.new_page()
        page.goto(token_coordinator.url)
        expect(locate_section(page, "Runs")).to_contain_text("No runs yet")


def test_the_password_may_be_in_the_url(page: Page, token_coordinator: Node) -> None:
    page.goto(token_coordinator.url.replace("//", f"//anyone:{TOKEN.replace(':', '%3A')}@"))
    expect(locate_section(page, "Workers")).to_contain_text("No worker has joined")


def test_grpc_rejects_basic_authentication(token_coordinator: Node) -> None:
    with grpc.insecure_channel(f"{HOST}:{token_coordinator.port}", [("grpc.enable_http_proxy", 0)]) as channel:
        list_workers = channel.unary_unary("/tailrace.v2.Coordinator/ListWorkers")
        list_workers(b"", metadata=[("authorization", f"Bearer {TOKEN}")], timeout=30)
        with pytest.raises(grpc.RpcError) as error:
            list_workers(b"", metadata=[("authorization", build_basic_authorization(TOKEN))], timeout=30)
    assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_without_a_token_the_host_must_be_localhost_or_an_address(tailrace: Tailrace, etcd: Etcd) -> None:
    with Cluster(tailrace, etcd=etcd, workers=0) as cluster:
        node = cluster.wait_for_leader()
        for path in PATHS:
            for host in ("localhost", HOST, "[::1]"):
                assert get_http_status(node, path, Host=f"{host}:{node.port}") == 200
            for host in ("tailrace.test", "localhost.tailrace.test", f"{HOST}.tailrace.test"):
                assert get_http_status(node, path, Host=f"{host}:{node.port}") == 403
        # The caller controls the content type, so it must not bypass the host check.
        assert (
            get_http_status(node, "/status.json", **{"Host": "tailrace.test", "Content-Type": "application/grpc"})
            == 403
        )
