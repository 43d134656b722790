"""Copies with Spark from JDBC or Parquet into JDBC or Parquet, with one partition per core.

The lowest keys are loaded first as the JIT warmup, and count as startup time.
"""

from typing import Any

from pyspark.sql import SparkSession  # type: ignore[import-not-found]

from bench.peers.spark_jdbc import Jdbc
from bench.peers.task import CORES, Task, measure_rate

_FETCH_BYTES = 4 << 20


def read_rows(spark: Any, task: Task, low: int, high: int) -> Any:
    if task.source.kind == "files":
        spark.conf.set("spark.sql.files.openCostInBytes", 0)
        rows = spark.read.parquet(str(task.source.path))
    else:
        source = Jdbc(spark, task.source.url)
        options = source.connection_properties | {"fetchsize": str(_FETCH_BYTES // task.row_bytes + 1)}
        rows = spark.read.jdbc(source.url, task.source.name, task.key, low, max(low, high), CORES, properties=options)
    return rows.where(f"{task.key} between {low} and {high}")


def write_rows(spark: Any, task: Task, rows: Any) -> None:
    if task.target.kind == "files":
        rows.write.parquet(str(task.target.path), "append")
    else:
        Jdbc(spark, task.target.url).write(task.target.name, rows)


def main() -> None:
    task, spark = Task.read(), SparkSession.builder.getOrCreate()
    (low, high), (warmup_high, warmup_row_count) = task.bounds, task.warmup_range
    write_rows(spark, task, read_rows(spark, task, low, warmup_high))
    with measure_rate(task.rows - warmup_row_count):
        write_rows(spark, task, read_rows(spark, task, warmup_high + 1, high))
        if task.target.kind != "files":
            Jdbc(spark, task.target.url).analyze([task.target.name])
    spark.stop()


if __name__ == "__main__":
    main()
