"""A randomly distributed table gets rows on every segment, although at most `gp_external_max_segs` read them."""

import pytest

from e2e.production.roles import create_role
from harness import Schema, Tailrace
from harness.assertions import assert_copied
from harness.jobs import Json, build_job
from harness.markers import direct_and_staged
from harness.orders import create_orders


@direct_and_staged
@pytest.mark.parametrize("optimizer", ["off", pytest.param("default", marks=pytest.mark.slow)])
def test_rows_land_on_segments_that_read_none(
    tailrace: Tailrace, source: Schema, greenplum_target: Schema, splitting: Json, optimizer: str
) -> None:
    create_orders(source)
    # A limit of 1 of 2 segments simulates the default limit of 64 on a larger cluster.
    settings = {"gp_external_max_segs": "1"} | ({"optimizer": "off"} if optimizer == "off" else {})
    tailrace.connections["dwh"] = create_role(greenplum_target, "loader", settings).url

    # The first load creates the table, and the second loads an existing one.
    for _ in range(2):
        tailrace.run(build_job(source, load_path="segments", distributed_by="random", **splitting)).expect()

        row_counts = greenplum_target.fetch_column("select count(*) from orders group by gp_segment_id")
        assert len(row_counts) == 2
        assert min(row_counts) > 400
        assert_copied(source, greenplum_target)
