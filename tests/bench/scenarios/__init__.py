"""Each scenario is a function that generates its data, runs its comparisons and checks its goals."""

from collections.abc import Callable

from bench.runner import Runner
from bench.scenarios.capture import benchmark_capture, benchmark_capture_transaction
from bench.scenarios.capture_apply import benchmark_capture_apply
from bench.scenarios.capture_follow import benchmark_capture_follow
from bench.scenarios.clickhouse import benchmark_clickhouse
from bench.scenarios.files import benchmark_csv, benchmark_parquet_in, benchmark_parquet_out
from bench.scenarios.flight import benchmark_flight
from bench.scenarios.kafka import benchmark_kafka
from bench.scenarios.kafka_follow import benchmark_kafka_follow
from bench.scenarios.lineitem import benchmark_airflow, benchmark_lineitem, benchmark_postgres, benchmark_reload
from bench.scenarios.many_tables import benchmark_many_tables
from bench.scenarios.merge import benchmark_merge
from bench.scenarios.modes import benchmark_modes
from bench.scenarios.network import benchmark_network
from bench.scenarios.scale import benchmark_scale
from bench.scenarios.shapes import benchmark_shapes
from bench.scenarios.small import benchmark_small
from bench.scenarios.sql_sources import benchmark_greenplum_out, benchmark_jdbc, benchmark_mysql
from bench.scenarios.throttled import benchmark_throttled
from bench.scenarios.untuned import benchmark_untuned
from bench.scenarios.verify import benchmark_verify
from bench.scenarios.worker import benchmark_worker

Scenario = Callable[[Runner], None]

# These run at each size that --rows gives, and the others once.
PER_SIZE_SCENARIOS: list[Scenario] = [
    *(benchmark_lineitem, benchmark_reload, benchmark_postgres, benchmark_modes, benchmark_airflow),
    *(
        benchmark_mysql,
        benchmark_jdbc,
        benchmark_greenplum_out,
        benchmark_csv,
        benchmark_parquet_in,
        benchmark_parquet_out,
        benchmark_clickhouse,
        benchmark_flight,
    ),
]
_SINGLE_SIZE_SCENARIOS: list[Scenario] = [
    benchmark_small,
    benchmark_shapes,
    benchmark_untuned,
    benchmark_throttled,
    benchmark_scale,
    benchmark_worker,
    benchmark_network,
    benchmark_many_tables,
    benchmark_merge,
    benchmark_verify,
    benchmark_kafka,
    benchmark_kafka_follow,
    benchmark_capture,
    benchmark_capture_transaction,
    benchmark_capture_apply,
    benchmark_capture_follow,
]

SCENARIOS = {
    scenario.__name__.removeprefix("benchmark_").replace("_", "-"): scenario
    for scenario in PER_SIZE_SCENARIOS + _SINGLE_SIZE_SCENARIOS
}
