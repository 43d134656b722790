import os
import shutil
from collections.abc import Iterator

import pytest
from playwright.sync_api import Browser, Page, expect, sync_playwright

# Playwright disables the browser's updates, sync and metrics. These flags also disable DNS resolution.
OFFLINE_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# So that a test does not wait two seconds for each refresh.
FASTER_TIMERS = "{ const wait = setTimeout; window.setTimeout = (action, ms) => wait(action, ms / 5); }"


@pytest.fixture(scope="package")
def browser() -> Iterator[Browser]:
    """Not session-scoped, because Playwright keeps an event loop running in this thread."""
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not installed: put chromium in PATH, or set CHROMIUM")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE_ARGUMENTS)


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    """Fails the test if a script throws, or if the page breaks its own content security policy."""
    errors: list[str] = []
    with browser.new_context() as context:
        context.add_init_script(FASTER_TIMERS)
        new_page = context.new_page()
        new_page.on("pageerror", lambda error: errors.append(str(error)))
        new_page.on(
            "console", lambda line: errors.append(line.text) if "Content Security Policy" in line.text else None
        )
        yield new_page
    assert not errors
