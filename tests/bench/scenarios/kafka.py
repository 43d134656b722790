import json
from functools import partial

from bench.benchmark_case import BenchmarkCase
from bench.environment import BenchmarkEnvironment
from bench.kafka.cached_topic import CachedTopic, TopicPrefix
from bench.kafka.producer import PARTITIONS
from bench.kafka.tables import Tables
from bench.loads import TAILRACE_VARIANTS, select_tools
from bench.locations import Location
from bench.peers import install, launch
from bench.results import Results
from bench.runner import Runner
from harness import Result
from harness.resource_usage import Command

_LOAD_PATHS = {"text": "segments", "copy": "copy"}


def benchmark_kafka(runner: Runner) -> None:
    """A topic of JSON events into raw and typed tables, versus Spark and a Python consumer."""
    first, *others = runner.options.aggregates
    results = _compare_loaders(runner, first, [*TAILRACE_VARIANTS, "python", "spark"])
    for peer, factor in (("spark", 10), ("python", 2)):
        runner.check_at_least(
            factor, f"kafka: events a second, as a multiple of those of {peer}", results.get_speedup("run", peer)
        )
    for count in others:
        _compare_loaders(runner, count, ["run", "submit"])


def _compare_loaders(runner: Runner, aggregate_count: int, tools: list[str]) -> Results:
    environment, options = runner.environment, runner.options
    topic = CachedTopic(environment.kafka, aggregate_count, options.events, options.shares["spark"])
    cases = []
    for tool in select_tools(runner, tools, environment.warehouse):
        prefix = topic.spark_events if tool == "spark" else topic.all_events
        load = _TopicLoad(environment, topic, prefix)
        cases.append(BenchmarkCase(tool, partial(load.prepare, tool), load.check, rows=sum(prefix.end_offsets)))
    title = f"{options.events:,} events of {topic.event_bytes} bytes, {PARTITIONS} partitions"
    broker = Location(kind="Kafka", name="bus", url=environment.kafka.url, server=environment.kafka.process)
    results = runner.compare(f"{title}, {aggregate_count} aggregates", broker, environment.warehouse, cases)
    runner.check_below(
        300, f"kafka, {aggregate_count} aggregates: peak memory in MB", results.get_median("run", "peak_mb")
    )
    return results


class _TopicLoad:
    """Loads `prefix` of `topic` repeatedly into empty tables."""

    def __init__(self, environment: BenchmarkEnvironment, topic: CachedTopic, prefix: TopicPrefix) -> None:
        self._environment = environment
        self._topic = topic
        self._prefix = prefix

    def prepare(self, tool: str) -> Command:
        environment = self._environment
        self._tables = Tables(environment.warehouse, self._topic.name, self._topic.aggregates)
        self._tables.create()
        job = self._tables.job
        if tool in _LOAD_PATHS:
            keys = {"load_path": _LOAD_PATHS[tool]}
            job = job | {"raw": {"into": job["raw"], **keys}, "tables": [entry | keys for entry in job["tables"]]}
        if tool == "baseline":
            return environment.build_baseline_command(job, "--json")
        if tool in TAILRACE_VARIANTS:
            return environment.build_tailrace_command("submit" if tool == "submit" else "run", job, "--json")
        addresses = {"brokers": environment.kafka.address, "url": environment.warehouse.url}
        task = environment.directory / "task.json"
        task.write_text(json.dumps({"job": job, "ends": self._prefix.end_offsets, **addresses}))
        if tool == "spark":
            return launch.build_spark_command("kafka/spark_loader.py", task)
        return launch.build_python_command("bench.kafka.python_loader", task, install.ORJSON)

    def check(self, result: Result) -> None:
        result.expect()
        digests = self._tables.compute_digests()
        # Tables that equal those of a verified load need no comparison with the producer's slower checksums.
        if digests != self._prefix.verified_digests:
            self._tables.check(self._prefix.checksums)
            self._prefix.verified_digests = digests
            self._topic.save_metadata()
        self._tables.check_analyzed(self._prefix.checksums)
        self._tables.drop()
