"""Runs the system's Chromium headless."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

_OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextlib.contextmanager
def open_browser_page(**page_options):
    """Yield a Playwright page. On exit, fail if a script on the page raised an uncaught error."""
    executable_path = shutil.which("chromium")
    assert executable_path, "chromium is not on PATH: scripts/test installs it"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path, args=_OFFLINE_FLAGS)
        page, script_errors = browser.new_page(**page_options), []
        page.on("pageerror", lambda error: script_errors.append(error))
        yield page
        browser.close()
    assert not script_errors
