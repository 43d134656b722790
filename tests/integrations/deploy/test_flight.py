"""The chart's pods serve Arrow Flight."""

import json
from urllib.parse import urlsplit

import pytest
from pyarrow import flight

from harness import Schema, allocate_port
from harness.ports import HOST
from integrations.deploy.nodes import Nodes
from integrations.deploy.test_running import build_job, build_urls, deploy_release


def connect_flight(nodes: Nodes, host: str, port: int) -> flight.FlightClient:
    """Connects as a pod would: `host` must be in the cluster's DNS and in the certificate."""
    hosts = (nodes.pods["etl-tailrace-coordinator-0"].container.root / "etc/hosts").read_text()
    (address,) = (line.split()[0] for line in hosts.splitlines() if host in line.split())
    nodes.network.forward_inbound((HOST, local_port := allocate_port()), lambda: (address, port))
    ca_certificate = nodes.release.read_secret("etl-tailrace-tls")["ca.crt"]
    return flight.connect(f"grpc+tls://{HOST}:{local_port}", tls_root_certs=ca_certificate, override_hostname=host)


@pytest.mark.slow
def test_a_table_is_read_from_the_workers_and_written_back(
    nodes: Nodes, source: Schema, postgres_target: Schema
) -> None:
    build_job(source)
    single_replica_values = {"coordinator": {"replicas": 1}, "etcd": {"replicas": 1}}
    deploy_release(
        nodes, {"connections": {"entries": build_urls(nodes, source, postgres_target)}, **single_replica_values}
    )
    token = nodes.release.read_secret("etl-tailrace-token")["token"]
    options = flight.FlightCallOptions(timeout=60, headers=[(b"authorization", b"Bearer " + token)])
    domain = f"etl-tailrace-coordinator.{nodes.release.namespace}.svc.cluster.local"
    leader = connect_flight(nodes, f"etl-tailrace-coordinator-0.{domain}", 7420)
    orders = flight.FlightDescriptor.for_command(json.dumps({"source": "shop", "from": source.qualify_table("orders")}))
    copy = flight.FlightDescriptor.for_command(
        json.dumps({"target": "dwh", "into": postgres_target.qualify_table("orders")})
    )

    (endpoint,) = leader.get_flight_info(orders, options).endpoints
    worker = urlsplit(endpoint.locations[0].uri.decode())
    table = connect_flight(nodes, worker.hostname, worker.port).do_get(endpoint.ticket, options).read_all()
    with leader.do_put(copy, table.schema, options)[0] as writer:
        writer.write_table(table)
        writer.write_metadata(b"done")

    assert postgres_target.compute_checksum("orders") == source.compute_checksum("orders")
