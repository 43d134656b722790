"""The status page of a coordinator that is not the leader or does not respond."""

from playwright.sync_api import Page, expect

from harness import Cluster, Etcd, Tailrace
from integrations.status_page.locators import locate_section


def test_the_page_keeps_stale_data_and_retries(page: Page, tailrace: Tailrace, etcd: Etcd) -> None:
    with Cluster(tailrace, etcd=etcd, coordinators=2, workers=1) as cluster:
        first = cluster.wait_for_leader()
        (second,) = (node for node in cluster.coordinators if node is not first)
        alert, workers = page.get_by_role("alert"), locate_section(page, "Workers")
        page.goto(first.url)
        expect(workers).to_contain_text("worker-1")

        first.terminate()
        expect(alert).to_contain_text("does not answer")
        assert cluster.wait_for_leader() is second
        first.start()
        expect(alert).to_contain_text("this coordinator is not the leader. The data below is old.")
        expect(workers).to_contain_text("worker-1")

        cluster.add_worker()
        second.terminate()
        expect(workers).to_contain_text("worker-2")
        expect(alert).to_be_empty()
