"""Loads with Spark's Kafka source, `from_json` and the JDBC writer. Prints events per second, excluding startup.

A small first batch is the JIT warmup. The remaining events are one batch. No offsets are saved, so Spark avoids the
checkpoint cost of a streaming query.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession, functions  # type: ignore[import-not-found]

from bench.peers.spark_jdbc import Jdbc
from bench.peers.task import measure_rate

_TYPES = {"text": "string", "timestamptz": "timestamp"}
_POSITION = ["_topic", "_partition", "_offset", "_timestamp", "_key"]


def read_events(spark: Any, task: dict[str, Any], start_offsets: list[int], end_offsets: list[int]) -> Any:
    job = task["job"]
    source = {
        "kafka.bootstrap.servers": task["brokers"],
        "kafka.isolation.level": "read_committed",
        "kafka.max.poll.records": 10_000,
        "subscribe": job["topic"],
        "startingOffsets": json.dumps({job["topic"]: dict(enumerate(start_offsets))}),
        "endingOffsets": json.dumps({job["topic"]: dict(enumerate(end_offsets))}),
    }
    messages = spark.read.format("kafka").options(**source).load()
    return messages.selectExpr(
        f"get_json_object(string(value), '$.{job['route_by']}') as aggregate",
        "string(value) as value",
        *(f"{name} as _{name}" for name in ("topic", "partition", "offset", "timestamp")),
        "string(key) as _key",
    )


def parse_events(events: Any, entry: dict[str, Any], payload: str) -> Any:
    fields: dict[str, Any] = {}
    for path, field_type in entry["columns"].items():
        parent, _, name = path.rpartition(".")
        (fields.setdefault(parent, {}) if parent else fields)[name] = _TYPES.get(field_type, field_type)
    parsed = events.where(events.aggregate == entry["from"]).select(
        functions.from_json("value", _build_struct_type({payload: fields})).alias("event"), *_POSITION
    )
    columns = [f"event.{payload}.{path} as {path.replace('.', '_')}" for path in entry["columns"]]
    return parsed.selectExpr(*columns, *_POSITION)


def _build_struct_type(fields: dict[str, Any]) -> str:
    members = (
        f"{name}: {_build_struct_type(field_type) if isinstance(field_type, dict) else field_type}"
        for name, field_type in fields.items()
    )
    return f"struct<{', '.join(members)}>"


def load_topic(spark: Any, task: dict[str, Any]) -> None:
    job, target, cores = task["job"], Jdbc(spark, task["url"]), spark.sparkContext.defaultParallelism
    write = target.write

    def load_batch(start_offsets: list[int], end_offsets: list[int]) -> None:
        # The topic is read once, and each table takes as many connections as there are cores.
        events = read_events(spark, task, start_offsets, end_offsets).coalesce(cores).persist()
        write(job["raw"], events)
        # Planning one table overlaps with writing another.
        with ThreadPoolExecutor(2) as pool:
            list(
                pool.map(lambda entry: write(entry["into"], parse_events(events, entry, job["payload"])), job["tables"])
            )
        events.unpersist()

    warmup_end_offsets = [end // 10 for end in task["ends"]]
    load_batch([0] * len(warmup_end_offsets), warmup_end_offsets)
    with measure_rate(sum(task["ends"]) - sum(warmup_end_offsets)):
        load_batch(warmup_end_offsets, task["ends"])
        target.analyze([job["raw"], *(entry["into"] for entry in job["tables"])])


def main() -> None:
    spark = SparkSession.builder.getOrCreate()
    load_topic(spark, json.loads(Path(sys.argv[1]).read_text()))
    spark.stop()


if __name__ == "__main__":
    main()
