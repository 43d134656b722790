"""Random values of every logical type that both ends have arrive unchanged."""

from random import Random

import pytest

from conformance import arrow
from conformance.adapters.postgres import Tables
from conformance.pair import ConnectorPair, assert_same_rows
from conformance.protocols import LogicalType
from conformance.values import generate_table
from harness import Cluster, Schema, Tailrace
from harness.flight import FlightClient

ROW_COUNT = 400
parametrize_seeds = pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 7))]
)


@parametrize_seeds
def test_values_arrive_unchanged(pair: ConnectorPair, tailrace: Tailrace, schema: str, seed: int) -> None:
    columns, rows = generate_table(
        Random(seed), set(pair.source.logical_types) & set(pair.sink.logical_types), ROW_COUNT
    )
    pair.source.create(schema, columns)
    pair.source.insert(schema, columns, rows)
    tailrace.connections |= pair.build_connections()
    split_keys = {} if seed % 2 else {"split_rows": ROW_COUNT // 4}

    assert tailrace.run(pair.build_job(schema, schema, columns, **split_keys)).expect().table["rows"] == ROW_COUNT

    pair.assert_rows(schema, columns, rows)


@parametrize_seeds
def test_values_pass_through_flight_unchanged(cluster: Cluster, greenplum_target: Schema, seed: int) -> None:
    """Flight is not in the registry, since its other end is a client that no job can name."""
    columns, rows = generate_table(Random(seed), set(LogicalType), ROW_COUNT)
    client, tables = FlightClient(cluster.wait_for_leader()), Tables(greenplum_target, load_path="native")
    split_keys = {} if seed % 2 else {"split_rows": ROW_COUNT // 4, "split_by": "id"}

    client.write(
        {"target": "dwh", **tables.build_write_options("copied")},
        arrow.build_arrow_table(columns, rows),
        ROW_COUNT // 3,
    )
    arrow_table = client.read({"source": "dwh", "from": greenplum_target.qualify_table("copied"), **split_keys})

    assert_same_rows(tables.fetch_rows("copied", columns), rows, columns)
    assert_same_rows(arrow.extract_rows(arrow_table, columns), rows, columns)
