"""A private network of namespaces on one bridge, connected to the host's loopback only by port forwarding."""

import ctypes
import os
import socket
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from harness import Process
from harness.ports import HOST
from harness.sockets import accept_connections, shutdown_socket, start_daemon_thread

GATEWAY = "10.244.0.1"
CLONE_NEWNET = 0x40000000
Address = tuple[str, int]


def can_create_namespaces() -> bool:
    return subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode == 0


class Network:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._cleanup = ExitStack()
        self._hosts: dict[str, tuple[str, Path]] = {}
        self._forwarded_addresses: set[Address] = set()

    def get_host(self, name: str) -> tuple[str, Path]:
        """Returns the address and namespace of the host `name`, and creates it on first use."""
        if name not in self._hosts:
            number = len(self._hosts) + 2
            address, namespace = f"{GATEWAY.rpartition('.')[0]}.{number}", self._create_namespace()
            peer = f"link add port{number} type veth peer name eth0 netns {namespace}"
            _run_ip(self._hub, peer, f"link set port{number} master hub up")
            _run_ip(namespace, "link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up")
            self._hosts[name] = address, namespace
        return self._hosts[name]

    def connect(self, address: Address) -> socket.socket:
        """Opens a connection to `address` from the gateway."""
        return self._hub_executor.submit(socket.create_connection, address, 30).result()

    def forward_outbound(self, port: int, gateway_port: int | None = None) -> None:
        """Forwards `gateway_port` on the gateway, by default equal to `port`, to `port` on the host's loopback."""
        if (address := (GATEWAY, gateway_port or port)) not in self._forwarded_addresses:
            listener = self._hub_executor.submit(socket.create_server, address).result()
            self._start_forwarding(listener, lambda: socket.create_connection((HOST, port)))

    def forward_inbound(self, loopback: Address, choose_address: Callable[[], Address]) -> None:
        """Forwards each connection to `loopback` to the address that `choose_address` returns."""
        if loopback not in self._forwarded_addresses:
            self._start_forwarding(socket.create_server(loopback), lambda: self.connect(choose_address()))

    def _create_namespace(self) -> Path:
        """Creates a namespace that is owned by a child process, so that it cannot outlive the test run."""
        holder = Process(["unshare", "--net", "sleep", "infinity"], self._directory / "namespaces.log")
        self._cleanup.callback(holder.kill)
        holder.start()
        path = Path(f"/proc/{holder.pid}/ns/net")
        holder.wait_for(lambda: os.readlink(path) != os.readlink("/proc/self/ns/net"), "a network namespace")
        return path

    def _start_forwarding(self, listener: socket.socket, connect_upstream: Callable[[], socket.socket]) -> None:
        def serve(client: socket.socket) -> None:
            with suppress(OSError), client, connect_upstream() as server:
                server.settimeout(None)
                requests = start_daemon_thread(lambda: _copy_stream(client, server))
                _copy_stream(server, client)
                requests.join()

        def accept() -> None:
            with listener:
                accept_connections(listener, serve)

        self._forwarded_addresses.add(listener.getsockname())
        self._cleanup.callback(listener.shutdown, socket.SHUT_RDWR)
        start_daemon_thread(accept)

    def __enter__(self) -> Network:
        self._hub = self._create_namespace()
        _run_ip(self._hub, "link add hub up type bridge", f"address add {GATEWAY}/24 dev hub")
        # A socket belongs to the namespace of the thread that made it.
        self._hub_executor = self._cleanup.enter_context(
            ThreadPoolExecutor(1, initializer=_enter_namespace, initargs=(self._hub,))
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()


def _run_ip(namespace: Path, *commands: str) -> None:
    command = ["nsenter", f"--net={namespace}", "ip", "-batch", "-"]
    subprocess.run(command, input="\n".join(commands), text=True, check=True, timeout=30)


def _enter_namespace(namespace: Path) -> None:
    with namespace.open() as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), "setns failed")


def _copy_stream(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            sink.sendall(data)
    shutdown_socket(sink, socket.SHUT_WR)
