"""Lag and unrouted messages."""

import re

from playwright.sync_api import Page, expect

from harness import Cluster, Message, Schema, Topic
from integrations.status_page.locators import locate_section, locate_table, lock_table

AGGREGATE = "<script>alert(1)</script>"


def build_person_messages(partition: int, count: int) -> list[Message]:
    return [Message({"type": "Person"}, partition=partition)] * count


def test_lag_is_shown_for_each_partition_until_the_load_catches_up(
    page: Page, cluster: Cluster, topic: Topic, postgres_target: Schema
) -> None:
    into = postgres_target.qualify_table("people")
    job = {"source": "bus", "topic": topic.name, "route_by": "type", "commit_interval": "200ms"}
    topic.produce([*build_person_messages(0, 2), Message({"type": AGGREGATE}, partition=1)])
    cluster.start_submit(job | {"tables": [{"from": "Person", "into": into}]}, "--follow")
    page.goto(cluster.url)
    lag = locate_section(page, "Kafka lag")

    def expect_partitions(*rows: tuple[int, int, int, int]) -> None:
        """Each row is a partition, its offset, its end offset and its lag."""
        cells = lag.locator("tbody").locator("th, td:not(:has(progress))")
        expect(cells).to_have_text([f"{value:,}" for row in rows for value in row])

    expect_partitions((0, 2, 2, 0), (1, 1, 1, 0))
    expect(lag).to_contain_text(topic.name)
    expect(locate_section(page, "Selected run")).to_contain_text(f"{AGGREGATE}: 1")
    with lock_table(postgres_target, "people"):
        topic.produce([*build_person_messages(0, 1200), *build_person_messages(1, 30)])
        expect_partitions((0, 2, 1202, 1200), (1, 1, 31, 30))
        expect(lag).to_contain_text("1,230 to load")
    expect_partitions((0, 1202, 1202, 0), (1, 31, 31, 0))
    expect(locate_table(page, into)).to_contain_text(re.compile("running.*1,232"))
