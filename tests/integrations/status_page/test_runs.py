"""Runs, their tables, throughput and workers."""

import re
from urllib.parse import urlencode

from playwright.sync_api import Page, expect

from harness import Cluster, Schema, quote
from integrations.status_page.locators import locate_section, locate_table, locate_tables, lock_table

MARKUP = "<img src=x onerror=alert(1)>"


def test_run_updates_preserve_selection_focus_and_scroll_position(
    page: Page, cluster: Cluster, source: Schema, postgres_target: Schema
) -> None:
    target = postgres_target
    source.execute("create table done as select generate_series(1, 1234) id; create table held as select 1 id")
    target.execute("create table held (id int)")
    job = {"tables": [{"from": source.qualify_table(name)} for name in ("done", "held", "missing")]}
    with lock_table(target, "held"):
        run = cluster.start_submit(job, "--run-id", "nightly")
        page.goto(cluster.url)
        done, held, missing = (locate_table(page, target.qualify_table(name)) for name in ("done", "held", "missing"))
        expect(done).to_contain_text(re.compile("succeeded.*1,234"))
        expect(held).to_contain_text(re.compile("waiting for a lock.*held by pid"))
        expect(locate_tables(page)).to_contain_text(["missing", "held", "done"])
        expect(locate_section(page, "Runs").get_by_role("link")).to_contain_text(re.compile("nightly.*running.*1,23"))
        workers = locate_section(page, "Workers")
        expect(workers.get_by_role("listitem")).to_contain_text(["worker-1", "worker-2"])

        workers.get_by_text("worker-2").click()
        page.get_by_label("Filter tables").focus()
        page.set_viewport_size({"width": 400, "height": 300})
        # This row will move up, past the one that is waiting.
        done.get_by_text(target.qualify_table("done"), exact=True).evaluate(
            "name => getSelection().selectAllChildren(name)"
        )
        done.evaluate("row => row.scrollIntoView()")

    failed = run.wait_for_result().expect(1).report["tables"][2]
    expect(locate_tables(page)).to_contain_text(["missing", "done", re.compile("held.*succeeded")])
    expect(missing).to_contain_text(f"error: {failed['error']}")
    expect(held).not_to_contain_text("waiting")
    expect(locate_section(page, "Selected run")).to_contain_text("1 failed · 2 succeeded")
    assert page.evaluate("getSelection().toString()") == target.qualify_table("done")
    assert page.evaluate("scrollY") > 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    expect(page.get_by_label("Filter tables")).to_be_focused()
    expect(workers.get_by_text("Idle").filter(visible=True)).to_have_count(1)

    chart = locate_section(page, "Throughput").get_by_role("img")
    expect(chart).to_have_accessible_name(re.compile(r"[1-9][\d,]* at the peak"))
    expect(chart).to_contain_text(re.compile(r"rows/s.*\d\d:\d\d"))


def test_names_are_escaped_and_the_url_fragment_selects_the_run(
    page: Page, cluster: Cluster, source: Schema, postgres_target: Schema
) -> None:
    run_id, name = f"ночь #1 &run=%41+\"'{MARKUP}", f"Счёт{MARKUP}"
    source.execute(f"create table {quote(name)} as select 1 id")
    cluster.add_worker("--name", MARKUP)
    failing = {
        "query": f"select '{MARKUP}'::text::int id",
        "into": postgres_target.qualify_table("bad"),
        "mode": "append",
    }
    report = (
        cluster.submit({"tables": [{"from": source.qualify_table("*")}, failing]}, "--run-id", run_id).expect(1).report
    )
    (loaded,) = (entry["into"] for entry in report["tables"] if name in entry["into"])
    cluster.submit({"tables": [failing]}, "--run-id", "later").expect(1)

    page.goto(cluster.url)
    title = locate_section(page, "Selected run").get_by_role("heading", level=3)
    expect(title).to_have_text("later")
    locate_section(page, "Runs").get_by_text(run_id).click()
    expect(title).to_have_text(run_id)
    page.reload()
    expect(title).to_have_text(run_id)
    expect(locate_table(page, loaded)).to_contain_text("succeeded")
    expect(locate_tables(page).first).to_contain_text(re.compile(f"error: .*{re.escape(MARKUP)}"))
    expect(locate_section(page, "Workers")).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)

    page.goto(f"{cluster.url}/#{urlencode({'run': MARKUP})}")
    expect(locate_section(page, "Selected run")).to_contain_text(f"There is no run {MARKUP}")
    expect(locate_tables(page)).to_have_count(0)
    page.go_back()
    expect(title).to_have_text(run_id)


def test_the_table_list_is_truncated_and_the_filter_searches_all_tables(
    page: Page, cluster: Cluster, source: Schema, postgres_target: Schema
) -> None:
    source.execute("create table present as select 1 id")
    names = ["present", *(f"missing_{number}" for number in range(210))]
    cluster.submit({"tables": [{"from": source.qualify_table(name)} for name in names]}).expect(1)

    page.goto(cluster.url)
    run = locate_section(page, "Selected run")
    expect(run).to_contain_text("The first 200 of 211 tables")
    expect(locate_tables(page)).to_have_count(200)
    expect(run).not_to_contain_text("present")
    page.get_by_label("Filter tables").fill("Succeeded")
    expect(locate_tables(page)).to_contain_text(["present"])
    expect(run).to_contain_text("1 matching among 211 tables")
    page.get_by_label("Filter tables").fill("failed missing_209")
    expect(locate_tables(page)).to_have_text([re.compile("missing_209")])
