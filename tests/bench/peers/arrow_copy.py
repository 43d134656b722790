"""Reads with ConnectorX or pyarrow, and writes with ADBC or pyarrow.

Each thread streams one partition over its own connections.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import connectorx  # type: ignore[import-not-found]
import pyarrow as pa
from adbc_driver_postgresql import dbapi  # type: ignore[import-not-found]
from pyarrow import parquet

from bench.peers.task import Task, measure_rate

_BATCH_BYTES = 8 << 20
# ADBC has one binary encoding per Arrow type, so these types are selected in the target column's binary format.
_BINARY_EXPRESSIONS = {"uuid": "uuid_send({0}) as {0}", "jsonb": "chr(1) || {0}::text as {0}"}
_ARROW_TYPES = {"smallint": pa.int16(), "integer": pa.int32(), "real": pa.float32(), "date": pa.date32()}


def read_database(task: Task, partition: int) -> pa.RecordBatchReader:
    low, high = task.bounds
    start, end = (low + (high + 1 - low) * index // task.partition_count for index in (partition, partition + 1))
    columns = ", ".join(
        _BINARY_EXPRESSIONS.get(column_type, "{0}").format(name) for name, column_type in task.types.items()
    )
    query = f"select {columns} from {task.source.name} where {task.key} >= {start} and {task.key} < {end}"
    batch_size = _BATCH_BYTES // task.row_bytes + 1
    stream = connectorx.read_sql(task.source.url, query, return_type="arrow_stream", batch_size=batch_size)
    # ConnectorX reads every decimal as (38,10), which is slower to send and larger to store.
    exact_types = {
        name: pa.decimal128(*map(int, column_type[8:-1].split(",")))
        for name, column_type in task.types.items()
        if "," in column_type
    }
    exact_types |= {
        name: _ARROW_TYPES[column_type] for name, column_type in task.types.items() if column_type in _ARROW_TYPES
    }
    return stream.cast(pa.schema((field.name, exact_types.get(field.name, field.type)) for field in stream.schema))


def read_parquet(task: Task, partition: int) -> pa.RecordBatchReader:
    file = parquet.ParquetFile(task.source.path)
    batches = file.iter_batches(
        row_groups=range(partition, file.num_row_groups, task.partition_count), use_threads=False
    )
    return pa.RecordBatchReader.from_batches(file.schema_arrow, batches)


def write_table(task: Task, rows: pa.RecordBatchReader) -> None:
    schema, _, table = task.target.name.partition(".")
    with dbapi.connect(task.target.url, autocommit=True) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest(table, rows, mode="append", db_schema_name=schema)


def write_file(task: Task, partition: int, rows: pa.RecordBatchReader) -> None:
    task.target.path.mkdir(exist_ok=True)
    writer = parquet.ParquetWriter if task.format == "parquet" else pa.ipc.new_file
    with writer(str(task.target.path / f"{partition}.{task.format}"), rows.schema) as file:
        for batch in rows:
            file.write_batch(batch)


def copy_partition(task: Task, partition: int) -> None:
    rows = (read_parquet if task.source.kind == "files" else read_database)(task, partition)
    if task.target.kind == "files":
        write_file(task, partition, rows)
    else:
        write_table(task, rows)


def main() -> None:
    task = Task.read()
    with measure_rate(task.rows), ThreadPoolExecutor(task.partition_count) as pool:
        list(pool.map(partial(copy_partition, task), range(task.partition_count)))
        if task.target.kind != "files":
            with dbapi.connect(task.target.url, autocommit=True) as connection, connection.cursor() as cursor:
                cursor.execute(f"analyze {task.target.name}")


if __name__ == "__main__":
    main()
