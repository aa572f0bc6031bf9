"""Headless Chromium, from the path or from CHROMIUM."""

import os
import shutil
from contextlib import contextmanager

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
_FLAGS += ["--disable-component-update", "--disable-sync", "--no-first-run"]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "Install Chromium, or name it in CHROMIUM."
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=_FLAGS)


def texts(page, selector):
    return page.locator(selector).all_text_contents()
