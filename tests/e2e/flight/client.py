"""Helpers for tests that use pyarrow's Flight client as docs/flight.md does."""

import json
from dataclasses import dataclass

import pyarrow as pa
from pyarrow import flight

from harness import Cluster, Node, Schema
from harness.flight import FlightClient

# pyarrow raises other classes for some of gRPC's codes.
FLIGHT_ERRORS = (flight.FlightError, pa.ArrowException)


@dataclass(frozen=True)
class Scenario:
    cluster: Cluster
    client: FlightClient
    database: Schema


def get_run_id(endpoint: flight.FlightEndpoint) -> str:
    return str(json.loads(endpoint.ticket.ticket)["run_id"])


def find_worker(cluster: Cluster, endpoint: flight.FlightEndpoint) -> Node:
    port = int(endpoint.locations[0].uri.decode().rpartition(":")[2])
    (worker,) = (worker for worker in cluster.workers if worker.port == port)
    return worker


def build_numbered_table(row_count: int, note: str = "заказ") -> pa.Table:
    """Builds a table with ids from 1 to `row_count`."""
    return pa.table({"id": range(1, row_count + 1), "note": [f"{note} {n}" for n in range(1, row_count + 1)]})


def get_sorted_ids(table: pa.Table) -> list[int]:
    return sorted(table["id"].to_pylist())


def assert_rows(target: Schema, name: str, table: pa.Table) -> None:
    actual = target.fetch_rows(f"select {', '.join(table.column_names)} from {name} order by id")
    assert actual == [tuple(row.values()) for row in table.sort_by("id").to_pylist()]
