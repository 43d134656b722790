"""A capture's position, lag and retained log."""

import re

from playwright.sync_api import Locator, Page, expect

from harness import Cluster, Schema
from integrations.status_page.locators import locate_section, locate_table


def locate_field(section: Locator, name: str) -> Locator:
    return section.locator(f'dt:text-is("{name}") + dd')


def test_a_followed_capture_shows_its_position_lag_and_retained_log(
    page: Page, capture_source: Schema, cluster: Cluster, postgres_target: Schema
) -> None:
    capture_source.execute("create table orders (id int primary key); create table paused (id int primary key)")
    name, into = capture_source.schema, postgres_target.qualify_table("orders")
    job = {"source": "captured", "capture": "log", "slot": name, "commit_interval": "200ms"}
    job_with_tables = job | {"tables": [{"from": capture_source.qualify_table("*")}]}
    cluster.submit(job_with_tables).expect()
    cluster.start_submit(job_with_tables, "--follow", "--table=orders", "--run-id=followed")
    page.goto(f"{cluster.url}#run=followed")
    section = locate_section(page, "Capture lag")
    position = locate_field(section, "Position")

    expect(position).to_have_text(re.compile(r"^[0-9A-F]+/[0-9A-F]+$"))
    expect(section).to_contain_text(f"Capture {name}, run followed")
    expect(locate_field(locate_section(page, "Selected run"), "Capture")).to_have_text(f"{name} · followed")
    expect(locate_section(page, "Kafka lag")).to_be_hidden()
    expect(locate_field(section, "Lag")).to_have_text(re.compile(r"B · .* s$"))
    first_position = position.inner_text()
    # The source retains this WAL for the table that the run excludes.
    capture_source.execute("insert into paused select generate_series(1, 20000); insert into orders values (1), (2)")
    expect(locate_field(section, "Retained log")).to_have_text(re.compile(r"^\d+\.\d MiB$"))
    expect(position).not_to_have_text(first_position)
    expect(locate_table(page, into)).to_contain_text(re.compile("running.*2 rows"))

    cluster.call("cancel", "followed").expect()
    expect(locate_field(section, "Lag when the run ended")).to_be_visible()
    expect(position).to_have_text(cluster.get_status("followed")["capture"]["position"])

    # A real lag cannot be held at a known value.
    overview = page.request.get(f"{cluster.url}/status.json?run=followed").json()
    overview["run"]["capture"] |= {"lag_bytes": 1536, "lag_seconds": 75.2, "retained_bytes": 0}
    page.route("**/status.json*", lambda route: route.fulfill(json=overview))
    page.reload()
    expect(locate_field(section, "Lag when the run ended")).to_have_text("1.5 KiB · 1 min 15 s")
    expect(locate_field(section, "Retained log")).to_have_text("0 B")
