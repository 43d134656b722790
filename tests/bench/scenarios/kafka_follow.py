import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from bench.benchmark_case import WrongResultError
from bench.ddl_counter import count_ddl
from bench.kafka.aggregates import Aggregate
from bench.kafka.producer import RAW, EventProducer
from bench.kafka.tables import Tables
from bench.kafka.visibility import VisibilityMonitor
from bench.relation_sizes import format_size_table, get_metadata_sizes, sum_kibibytes
from bench.results import format_markdown, format_number
from bench.runner import Runner
from harness import BackgroundCommand, resource_usage, wait_until

_COMMIT_INTERVAL = 5
_AGGREGATE_COUNT = 20
_POLL_INTERVAL = 0.1
# Not a multiple of the commit interval, so that the polls sample every phase of it.
_FULL_POLL_INTERVAL = 29


def benchmark_kafka_follow(runner: Runner) -> None:
    """`run --follow` under a steady stream: time until an event is visible, and the catalogue's growth."""
    environment, options, target = runner.environment, runner.options, runner.environment.warehouse
    if "run" not in options.contenders:
        return
    # The two smallest aggregates are sampled: one is appended, and one is merged without deletes, so that its newest
    # event stays visible.
    aggregates = [Aggregate(n, merged=n % 4 == 0, deletes=n % 8 == 0) for n in range(1, _AGGREGATE_COUNT + 1)]
    producer = EventProducer(environment.kafka, "followed", aggregates)
    tables = Tables(target, producer.topic.name, aggregates)
    print(f"\n## --follow at {options.rate:,} events a second for {options.seconds} s ({target})\n", flush=True)

    with count_ddl(target.database) as count_new_ddl, closing(VisibilityMonitor(tables, aggregates[-2:])) as visibility:
        producer.send(options.rate)
        run = environment.start_run(tables.job, "--follow")
        run.wait_for(lambda: set(tables.columns) <= set(tables.schema.list_tables()), "the tables to be created")
        initial_ddl_count, before = count_new_ddl(), get_metadata_sizes(target)
        started, cpu_before = time.time(), resource_usage.get_server_cpu_seconds(run.pid)
        rate = _produce_and_poll(run, producer, visibility, options.rate, options.seconds)
        _wait_for_catch_up(run, producer, tables, visibility)
        cores = (resource_usage.get_server_cpu_seconds(run.pid) - cpu_before) / (time.time() - started)
        ddl_count, after, peak = count_new_ddl(), get_metadata_sizes(target), resource_usage.get_peak_memory_mb(run.pid)
        run.interrupt()
        run.wait_for_result(600).expect()
        tables.check(producer.flush())
        latencies = visibility.compute_latencies(started)
    producer.topic.delete()

    median, p99 = (latencies[math.ceil(quantile * len(latencies)) - 1] for quantile in (0.5, 0.99))
    merged = sum(aggregate.merged for aggregate in aggregates)
    rows = [
        ["Figure", "Value"],
        ["Events, each in each of its tables once", f"{producer.count:,}, at {rate:,.0f} a second"],
        ["Tables", f"1 raw, {_AGGREGATE_COUNT - merged} appended, {merged} merged"],
        [
            f"Seconds until visible, of {len(latencies):,} events in the two smallest tables: median",
            format_number(median),
        ],
        ["The same: 99th percentile", format_number(p99)],
        ["The same: maximum", format_number(latencies[-1])],
        [
            f"Seconds behind of the slowest table, at worst, in {len(visibility.staleness)} looks at all of them",
            format_number(max(visibility.staleness, default=None)),
        ],
        ["DDL statements: until the tables exist, and afterwards", f"{initial_ddl_count}, {ddl_count}"],
        ["Loader: cores used, and peak MB", f"{format_number(cores)}, {format_number(peak)}"],
    ]
    print(format_markdown(rows), format_size_table(before, after), sep="\n\n", flush=True)
    runner.check_at_most(2 * _COMMIT_INTERVAL, "kafka-follow: seconds until 99% of events are visible", p99)
    runner.check_at_most(0, "kafka-follow: DDL statements once the tables exist", ddl_count)
    growth = sum_kibibytes(after["pg_catalog"]) - sum_kibibytes(before["pg_catalog"])
    runner.check_at_most(0, "kafka-follow: growth of the catalogue in KiB", growth)
    runner.check_below(300, "kafka-follow: peak memory in MB", peak)


def _produce_and_poll(
    run: BackgroundCommand, producer: EventProducer, visibility: VisibilityMonitor, rate: int, seconds: int
) -> float:
    """Sends events while polling the target, and returns the producer's actual rate."""
    stop_event = threading.Event()

    def produce() -> float:
        first, started = producer.count, time.monotonic()
        while producer.count - first < rate * seconds and not stop_event.wait(0.01):
            producer.send(int(rate * min(seconds, time.monotonic() - started)) - (producer.count - first))
        return (producer.count - first) / (time.monotonic() - started)

    def poll_all_tables() -> None:
        while not stop_event.wait(_FULL_POLL_INTERVAL):
            visibility.poll_all_tables()

    with ThreadPoolExecutor() as executor:
        producer_future, poll_future = executor.submit(produce), executor.submit(poll_all_tables)
        try:
            _poll_until(run, visibility, producer_future.done, "the producer to finish", 2 * seconds + 60)
        finally:
            stop_event.set()
    poll_future.result()
    return producer_future.result()


def _wait_for_catch_up(
    run: BackgroundCommand, producer: EventProducer, tables: Tables, visibility: VisibilityMonitor
) -> None:
    producer.flush()
    # Counting a large table concurrently with the last commits would delay them.
    quiet_until = time.monotonic() + 2 * _COMMIT_INTERVAL
    _poll_until(run, visibility, lambda: time.monotonic() > quiet_until, "the last commits", 60)
    _poll_until(run, visibility, lambda: tables.schema.count_rows(RAW) >= producer.count, "the last events", 600)


def _poll_until(
    run: BackgroundCommand, visibility: VisibilityMonitor, is_done: Callable[[], bool], description: str, timeout: float
) -> None:
    def poll() -> bool:
        visibility.poll_sampled_tables()
        return is_done()

    wait_until(lambda: not run.is_running or poll(), description, timeout, _POLL_INTERVAL)
    if not run.is_running:
        raise WrongResultError(f"the run exited unexpectedly: {run.wait_for_result()}")
