"""Locators by role and visible text, and a table lock that blocks a load while the page is inspected."""

from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Locator, Page

from harness import Schema


def locate_section(page: Page, name: str) -> Locator:
    return page.get_by_role("region", name=name, exact=True)


def locate_tables(page: Page) -> Locator:
    """Each table's row together with its messages."""
    return locate_section(page, "Selected run").locator("tbody")


def locate_table(page: Page, into: str) -> Locator:
    return locate_tables(page).filter(has=page.get_by_text(into, exact=True))


@contextmanager
def lock_table(target: Schema, name: str) -> Iterator[None]:
    with target.connect(autocommit=False) as connection:
        connection.execute(f"lock table {name} in access exclusive mode")
        yield
