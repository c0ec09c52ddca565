import os
import shutil

import pytest

from rolltap.page.document import render


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("needs chromium on PATH; .ci/run installs it")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def view(browser, tmp_path):
    """Opens a page, given its data or its file. The test fails if the page logs an error or asks for anything."""
    problems = []
    with browser.new_context(viewport={"width": 1280, "height": 1400}) as context:

        def open_page(path):
            if isinstance(path, dict):
                (tmp_path / "page.html").write_text(render(path), encoding="utf-8")
                path = tmp_path / "page.html"
            page = context.new_page()
            page.on("pageerror", problems.append)
            page.on("console", lambda message: message.type == "error" and problems.append(message.text))
            page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
            page.goto(path.as_uri())
            return page

        yield open_page
    assert not problems
