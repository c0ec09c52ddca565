"""The manual's links, flags and defaults, against the tree and the commands."""

import re

import pytest
import typer

from rolltap.cli.main import app
from tests.docs.examples import CANNOT_RUN, runnable
from tests.docs.pages import PAGES, anchors, blocks, code_spans, links, shell_lines, table_rows

FLAG = re.compile(r"(?<![\w-])--[a-z]+(?:-[a-z]+)*(?![\w-])")
COMMANDS = {
    name: {flag: option for option in command.params for flag in option.opts if flag.startswith("--")}
    for name, command in typer.main.get_command(app).commands.items()
}
FLAGS = {flag for flags in COMMANDS.values() for flag in flags} | {"--help"}

# Flags of other programs, which these pages name without the program.
FOREIGN = {
    "miles": {"--sglang-router-ip", "--sglang-router-port", "--use-session-server"},
    "security": {"--api-key"},
    "sglang": {
        "--enable-deterministic-inference",
        "--enable-return-indexer-topk",
        "--enable-return-routed-experts",
        "--incremental-streaming-output",
        "--model-path",
        "--preferred-sampling-params",
    },
    "vllm": {
        "--enable-prompt-tokens-details",
        "--enable-return-routed-experts",
        "--enable-scale-out",
        "--logprobs-mode",
        "--max-logprobs",
        "--return-sampling-mask",
    },
}


def broken_links(page):
    for link in links(page):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = PAGES[page].parent / name if name else PAGES[page]
            if not target.exists() or (anchor and anchor not in anchors(target.stem)):
                yield link


def unknown_flags(page):
    lines = [line for block in blocks(page) if block.language == "sh" for line in shell_lines(block.text)]
    for text in lines + code_spans(page):
        if call := re.match(r"(?:\w+=\S+ +)*rolltap ([a-z][a-z-]*)([^|]*)", text):
            yield from (f"{call[1]} {flag}" for flag in FLAG.findall(call[2]) if flag not in COMMANDS[call[1]])
        elif text.startswith("--"):
            yield from set(FLAG.findall(text)) - FLAGS - FOREIGN.get(page, set())


def wrong_defaults(page):
    """Of the numbers in tables that have the columns Flag and Default."""
    for row in table_rows(page):
        flags, number = FLAG.findall(row.get("Flag", "")), re.match(r"[\d,.]+(?= |$)", row.get("Default", ""))
        if len(flags) == 1 and number:
            defaults = [options[flags[0]].default for options in COMMANDS.values() if flags[0] in options]
            if float(number[0].replace(",", "")) not in [float(each) for each in defaults if each is not None]:
                yield flags[0]


@pytest.mark.parametrize("faults", [broken_links, unknown_flags, wrong_defaults])
def test_no_page_has(faults):
    assert [(page, fault) for page in PAGES for fault in faults(page)] == []


def test_the_readme_links_to_every_page():
    assert {f"docs/{page}.md" for page in PAGES if page != "README"} - set(links("README")) == set()


def test_every_flag_is_documented():
    text = "".join(path.read_text() for path in PAGES.values())
    assert FLAGS - set(FLAG.findall(text)) == set()


def test_every_block_is_run_or_listed():
    assert [block for page in PAGES for block in runnable(page) if block.language not in ("python", "sh")] == []
    listed = [entry for entries in CANNOT_RUN.values() for entry in entries]
    assert [(page, mark) for page, mark in listed if not any(mark in block.text for block in blocks(page))] == []
