"""Opens a report in Chromium."""

import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright

DESKTOP, PHONE = 1280, 375


@contextlib.contextmanager
def opened(path, width=DESKTOP):
    """Yields the page, and fails if it logged anything or asked for anything but itself."""
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium,
            args=["--disable-gpu", "--disable-quic", "--disable-background-networking"],
            timeout=120_000,
        )
        page = browser.new_page(viewport={"width": width, "height": 800})
        events = []
        page.on("request", lambda request: events.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, events.append)
        page.goto(path.as_uri(), timeout=120_000)
        yield page
        assert events == [path.as_uri()]
        browser.close()
