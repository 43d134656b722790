"""A pyarrow Flight client that writes a Parquet file's rows from memory, or reads a table into Arrow files."""

import json
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
from pyarrow import flight, parquet

from bench.peers.task import Task, measure_rate


def write_table(client: flight.FlightClient, task: Task) -> None:
    rows = parquet.read_table(task.source.path)
    entry = {"target": task.target.connection, "into": task.target.name, "mode": "replace"}
    with measure_rate(task.rows):
        writer, reader = client.do_put(flight.FlightDescriptor.for_command(json.dumps(entry)), rows.schema)
        writer.write_table(rows)
        writer.write_metadata(b"done")
        writer.done_writing()
        reader.read()
        writer.close()


def read_table(client: flight.FlightClient, task: Task) -> None:
    def save_endpoint(index: int, endpoint: flight.FlightEndpoint) -> None:
        rows = flight.connect(endpoint.locations[0]).do_get(endpoint.ticket).to_reader()
        with pa.ipc.new_file(str(task.target.path / f"{index}.arrow"), rows.schema) as file:
            for batch in rows:
                file.write_batch(batch)

    task.target.path.mkdir()
    entry = {"source": task.source.connection, "from": task.source.name}
    with measure_rate(task.rows), ThreadPoolExecutor() as pool:
        endpoints = client.get_flight_info(flight.FlightDescriptor.for_command(json.dumps(entry))).endpoints
        list(pool.map(save_endpoint, range(len(endpoints)), endpoints))


def main() -> None:
    task = Task.read()
    client = flight.connect(str(task.cluster).replace("http://", "grpc://"))
    (write_table if task.source.kind == "files" else read_table)(client, task)


if __name__ == "__main__":
    main()
