"""The README, the changelog and docs/, parsed."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
# A page's name is its path under docs/ without the suffix, such as "guides/train".
PAGES = {"README": ROOT / "README.md", "CHANGELOG": ROOT / "CHANGELOG.md"} | {
    path.relative_to(DOCS).with_suffix("").as_posix(): path for path in sorted(DOCS.rglob("*.md"))
}


@dataclass(frozen=True)
class Block:
    page: str
    line: int  # of its opening fence, from 1
    language: str
    text: str


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(PAGES[page].read_text())


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def blocks(page):
    code = [token for token in _tokens(page) if token.type in ("fence", "code_block")]
    return [Block(page, token.map[0] + 1, token.info, token.content) for token in code]


def code_spans(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    return [
        token.attrs.get("href") or token.attrs["src"] for token in _inline(page) if token.type in ("link_open", "image")
    ]


def anchors(page):
    """The anchors of the page's headings, as GitHub spells them."""
    tokens = _tokens(page)
    titles = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def table_rows(page):
    """Each row of each table, as its cells by their headings."""
    rows = []
    for token in _tokens(page):
        if token.type == "tr_open":
            cells = []
        elif token.type == "inline" and token.level == 4:
            cells.append(token.content)
        elif token.type == "thead_close":
            headings = rows.pop()
        elif token.type == "tr_close":
            rows.append(cells)
        elif token.type == "table_close":
            yield from (dict(zip(headings, row, strict=True)) for row in rows)
            rows = []


def shell_lines(text):
    return text.replace("\\\n", "").splitlines()


def words(line):
    return shlex.split(line, comments=True)
