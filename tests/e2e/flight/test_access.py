"""Flight requires the cluster's token and TLS, and the snippets in docs/flight.md run unmodified."""

import re
import sys

import pytest
from pyarrow import flight

from e2e.flight.client import build_numbered_table, get_sorted_ids
from harness import Certificates, Cluster, Etcd, Greenplum, Postgres, Process, Schema, Tailrace, allocate_port
from harness.authentication import (
    TOKEN,
    AuthenticatedCluster,
    build_ca_env,
    build_client_certificate_env,
    build_tls_arguments,
)
from harness.flight import FlightClient
from harness.jobs import build_entry
from harness.orders import create_large_orders, create_orders
from harness.tailrace import REPOSITORY


def test_the_documented_snippets_work_and_the_token_and_tls_are_required(
    tailrace: Tailrace, postgres: Postgres, greenplum: Greenplum, etcd: Etcd, certificates: Certificates, schema: str
) -> None:
    shop, dwh = postgres.create_database(schema), greenplum.create_database(schema)
    create_large_orders(shop)
    tailrace.connections |= {"shop": shop.url, "dwh": dwh.url}
    tailrace.env = build_ca_env(certificates) | {"TAILRACE_TOKEN": TOKEN}
    snippets = re.findall(r"^```python\n(.*?)^```", (REPOSITORY / "docs/flight.md").read_text(), re.M | re.S)
    tls = build_tls_arguments(certificates.server)

    with AuthenticatedCluster(tailrace, etcd=etcd, coordinator_args=tls, worker_args=tls, tls=certificates) as cluster:
        (leader,) = cluster.coordinators
        preamble = f"TOKEN, COORDINATOR = {TOKEN!r}, 'grpc+tls://127.0.0.1:{leader.port}'"
        script = "\n".join([preamble, *snippets, "assert report['tables'][0]['load_path'] == 'native', report"])
        roots = {"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(certificates.ca)}
        Process([sys.executable, "-c", script], tailrace.directory / "snippets.log", env=roots).run_to_success()
        assert dwh.compute_checksum("raw.orders_copy") == shop.compute_checksum("orders")

        ca_options, orders = {"tls_root_certs": certificates.ca.read_bytes()}, {"source": "shop", "from": "orders"}
        endpoints = FlightClient(leader, TOKEN, **ca_options).get_flight_info(orders).endpoints
        for unauthenticated_client in (
            FlightClient(leader, **ca_options),
            FlightClient(leader, TOKEN[:-1], **ca_options),
        ):
            with pytest.raises(flight.FlightUnauthenticatedError):
                unauthenticated_client.get_flight_info(orders)
            with pytest.raises(flight.FlightUnauthenticatedError):
                unauthenticated_client.fetch(endpoints)
            with pytest.raises(flight.FlightUnauthenticatedError):
                unauthenticated_client.write({"target": "dwh", "into": "raw.orders_copy"}, build_numbered_table(1))
        with pytest.raises(flight.FlightUnavailableError):
            FlightClient(leader, TOKEN).get_flight_info(orders)
        assert (
            FlightClient(leader, TOKEN, **ca_options).fetch(endpoints).num_rows
            == dwh.count_rows("raw.orders_copy")
            == 12_000
        )


@pytest.mark.slow
def test_client_certificates(
    tailrace: Tailrace, source: Schema, postgres_target: Schema, etcd: Etcd, certificates: Certificates
) -> None:
    create_orders(source, 10)
    tailrace.env = build_ca_env(certificates) | build_client_certificate_env(certificates.client)
    tls = [*build_tls_arguments(certificates.server), "--tls-client-ca", certificates.ca]
    ca_options = {"tls_root_certs": certificates.ca.read_bytes()}
    client_certificate_options = {"cert_chain": certificates.client.certificate.read_bytes()}
    client_certificate_options["private_key"] = certificates.client.key.read_bytes()

    with Cluster(tailrace, etcd=etcd, coordinator_args=tls, worker_args=tls, tls=certificates) as cluster:
        client = FlightClient(cluster.wait_for_leader(), **ca_options, **client_certificate_options)
        endpoints = client.get_flight_info({"source": "source", **build_entry(source)}).endpoints
        with pytest.raises(flight.FlightUnavailableError):
            FlightClient(cluster.wait_for_leader(), **ca_options).fetch(endpoints)
        client.write({"target": "dwh", "into": postgres_target.qualify_table("orders")}, client.fetch(endpoints))

    assert postgres_target.compute_checksum("orders") == source.compute_checksum("orders")


def test_only_the_leader_serves_requests_and_endpoints_use_advertised_addresses(
    tailrace: Tailrace, source: Schema, etcd: Etcd
) -> None:
    create_orders(source, 3)
    orders, address = {"source": "source", **build_entry(source)}, f"localhost:{allocate_port()}"

    with Cluster(tailrace, etcd=etcd, coordinators=2, workers=1, worker_args=["--advertise", address]) as cluster:
        leader = cluster.wait_for_leader()
        (follower,) = (FlightClient(node) for node in cluster.coordinators if node is not leader)
        with pytest.raises(flight.FlightUnavailableError):
            follower.get_flight_info(orders)
        with pytest.raises(flight.FlightUnavailableError):
            follower.write({"target": "source", "into": source.qualify_table("copy")}, build_numbered_table(1))

        (endpoint,) = FlightClient(leader).get_flight_info(orders).endpoints
        assert endpoint.locations[0].uri.decode().endswith(f"://{address}")
        direct_endpoint = flight.FlightEndpoint(endpoint.ticket, [f"grpc://127.0.0.1:{cluster.workers[0].port}"])
        assert get_sorted_ids(FlightClient(leader).fetch([direct_endpoint])) == [1, 2, 3]
