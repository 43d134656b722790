"""A wrapper for pyarrow's Flight client, which makes the calls that docs/flight.md describes."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
from pyarrow import flight

from harness import Node

CALL_TIMEOUT = 120


def build_descriptor(entry: Any) -> flight.FlightDescriptor:
    return flight.FlightDescriptor.for_command(json.dumps(entry))


class FlightClient:
    """`tls` holds keyword arguments for `flight.connect`, for both the coordinator and the workers."""

    def __init__(self, node: Node, token: str | None = None, **tls: bytes) -> None:
        headers = [(b"authorization", f"Bearer {token}".encode())] if token else []
        self.options = flight.FlightCallOptions(timeout=CALL_TIMEOUT, headers=headers)
        self._tls = tls
        self.coordinator = flight.connect(f"{'grpc+tls' if tls else 'grpc'}://127.0.0.1:{node.port}", **tls)

    def get_flight_info(self, entry: Any) -> flight.FlightInfo:
        return self.coordinator.get_flight_info(build_descriptor(entry), self.options)

    def open_stream(self, endpoint: flight.FlightEndpoint) -> flight.FlightStreamReader:
        return flight.connect(endpoint.locations[0], **self._tls).do_get(endpoint.ticket, self.options)

    def fetch(self, endpoints: Sequence[flight.FlightEndpoint], threads: int = 16) -> pa.Table:
        with ThreadPoolExecutor(threads) as pool:
            return pa.concat_tables(pool.map(lambda endpoint: self.open_stream(endpoint).read_all(), endpoints))

    def read(self, entry: Any) -> pa.Table:
        return self.fetch(self.get_flight_info(entry).endpoints)

    def begin_write(
        self, entry: Any, schema: pa.Schema
    ) -> tuple[flight.FlightStreamWriter, flight.FlightMetadataReader]:
        writer, reader = self.coordinator.do_put(build_descriptor(entry), schema, self.options)
        return writer, reader

    def write(self, entry: Any, table: pa.Table, rows_per_batch: int | None = None) -> Any:
        """Writes `table`, and returns the run's report."""
        writer, reader = self.begin_write(entry, table.schema)
        with writer:
            writer.write_table(table, rows_per_batch)
            writer.write_metadata(b"done")
            writer.done_writing()
            response = reader.read()
        return json.loads(response.to_pybytes())
