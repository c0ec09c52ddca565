"""Fetches the UI's pages without a browser, and reads their HTML."""

from contextlib import contextmanager
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import httpx2

from rolltap.web.app import serve
from rolltap.web.config import UiConfig
from tests.support.services import in_process


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self._tree = TreeBuilder()
        self.feed(html)
        self.root = self._tree.close()

    def handle_starttag(self, tag, attributes):
        self._tree.start(tag, dict(attributes))
        if tag in ("meta", "link", "input"):
            self._tree.end(tag)

    def handle_endtag(self, tag):
        self._tree.end(tag)

    def handle_data(self, data):
        self._tree.data(data)

    def texts(self, path):
        return [text_of(node) for node in self.root.iterfind(f".//{path}")]

    def link(self, name):
        """The address of the first link that has this text or label."""
        return next(a.get("href") for a in self.root.iter("a") if name in (text_of(a), a.get("aria-label")))

    def column(self, heading):
        headings = [text_of(th.find("a") if th.find("a") is not None else th) for th in self.root.iter("th")]
        return [text_of(row[headings.index(heading)]) for row in self.root.iterfind(".//tbody/tr")]


def text_of(node):
    return " ".join("".join(node.itertext()).split())


class Visitor(httpx2.Client):
    def page(self, path, status=200, **parameters):
        response = self.get(path, params=parameters or None, follow_redirects=True)
        assert response.status_code == status, response.text
        return Page(response.text)

    def problem(self, path, status, **parameters):
        return self.page(path, status, **parameters).texts("main")[0]


@contextmanager
def visiting(telemetry, verify=False, **settings):
    """Starts a UI in this process, and yields a visitor of it."""
    with in_process(serve(UiConfig(telemetry, port=0, **settings))) as server:
        url = f"{'https' if verify else 'http'}://{server.address}"
        with Visitor(base_url=url, trust_env=False, timeout=120, verify=verify) as visitor:
            visitor.url, visitor.server = url, server
            yield visitor
