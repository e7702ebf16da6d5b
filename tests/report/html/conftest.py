import os

import pytest

from layersim.report.html import render_page
from scripts.report_screenshot import browser_command
from tests.report.html.browser import Browser


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    command = browser_command(tmp_path_factory.mktemp("profile"))
    if command is None:
        (pytest.fail if os.environ.get("LAYERSIM_REQUIRE_BROWSER") else pytest.skip)("there is no chromium on PATH")
    with Browser(command) as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Every page that a test shows must also stay silent and ask for nothing."""
    path = tmp_path / "page.html"

    def open_page(answer, width=1200):
        path.write_text(render_page(answer), encoding="utf-8")
        browser.open(path, width)
        return browser

    yield open_page
    assert browser.console == []
    assert browser.requests == [path.as_uri()]
