"""dlt on its fast path: ConnectorX's Arrow batches, then CSV files, which are loaded by COPY."""

import tempfile
from typing import Any

import dlt  # type: ignore[import-not-found]
from dlt.sources.sql_database import sql_table  # type: ignore[import-not-found]
from sqlalchemy import text  # type: ignore[import-not-found]

from bench.peers.task import Task, measure_rate


def build_select_query(task: Task) -> Any:
    """Casts jsonb to text, because ConnectorX would parse it and convert its numbers to floats."""
    columns = (f"{name}::text" if column_type == "jsonb" else name for name, column_type in task.types.items())
    return text(f"select {', '.join(columns)} from {task.source.name}")


def main() -> None:
    task = Task.read()
    source_schema, _, source_table = task.source.name.partition(".")
    schema, _, table = task.target.name.partition(".")
    source, target = (endpoint.url.replace("postgres://", "postgresql://") for endpoint in (task.source, task.target))
    with tempfile.TemporaryDirectory(dir=".") as temporary_directory, measure_rate(task.rows):
        rows = sql_table(
            source,
            source_table,
            source_schema,
            backend="connectorx",
            backend_kwargs={"return_type": "arrow_stream"},
            query_adapter_callback=lambda query, table: build_select_query(task),
            reflection_level="full_with_precision",
        )
        destination = dlt.destinations.postgres(target, create_indexes=False)
        pipeline = dlt.pipeline(table, temporary_directory, destination=destination, dataset_name=schema)
        pipeline.run(rows, table_name=table, write_disposition="append", loader_file_format="csv")
        with pipeline.sql_client() as client:
            client.execute_sql(f"analyze {task.target.name}")


if __name__ == "__main__":
    main()
