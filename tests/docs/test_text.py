"""The manual's links, flags and defaults, against the tree and the commands."""

import re
import subprocess

import pytest
import typer

from rolltap.cli.main import app
from tests.docs.examples import CANNOT_RUN, runnable
from tests.docs.pages import PAGES, ROOT, anchors, blocks, code_spans, links, shell_lines, table_rows

FLAG = re.compile(r"(?<![\w-])--[a-z]+(?:-[a-z]+)*(?![\w-])")
COMMANDS = {
    name: {flag: option for option in command.params for flag in option.opts if flag.startswith("--")}
    for name, command in typer.main.get_command(app).commands.items()
}
FLAGS = {flag for flags in COMMANDS.values() for flag in flags} | {"--help"}
PAGE_AT = {path.resolve(): page for page, path in PAGES.items()}

# Flags of other programs, which these pages name without the program.
FOREIGN = {
    "CHANGELOG": {"--logprobs-mode", "--preferred-sampling-params", "--served-model-name"},
    "guides/lora": {"--enable-lora", "--lora-target-modules", "--max-cpu-loras", "--max-host-loras", "--max-lora-rank"},
    "guides/update-weights": {"--served-model-name"},
    "reference/tested-setups": {"--logprobs-mode"},
    "guides/miles": {
        "--use-distributed-post",
        *("--sglang-router-ip", "--sglang-router-port", "--sglang-config", "--use-session-server"),
        *("--apply-chat-template-kwargs", "--custom-generate-function-path", "--rollout-top-p", "--admin-api-key"),
    },
    "guides/share-gpus": {
        *("--enable-sleep-mode", "--enable-memory-saver", "--enable-weights-cpu-backup", "--admin-api-key"),
    },
    "operate/security": {"--admin-api-key", "--api-key"},
    "operate/engines/sglang": {
        "--enable-lora",
        "--enable-memory-saver",
        "--enable-weights-cpu-backup",
        "--admin-api-key",
        "--api-key",
        "--enable-deterministic-inference",
        "--enable-return-indexer-topk",
        "--enable-return-routed-experts",
        "--incremental-streaming-output",
        "--model-path",
        "--preferred-sampling-params",
    },
    "operate/engines/vllm": {
        "--enable-lora",
        "--enable-sleep-mode",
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
            target = (PAGES[page].parent / name if name else PAGES[page]).resolve()
            if not target.exists() or (anchor and anchor not in anchors(PAGE_AT[target])):
                yield link


def unknown_flags(page):
    lines = [line for block in blocks(page) if block.language == "sh" for line in shell_lines(block.text)]
    for text in lines + code_spans(page):
        if call := re.match(r"(?:\w+=\S+ +)*rolltap ([a-z][a-z-]*)([^|]*)", text):
            yield from (f"{call[1]} {flag}" for flag in FLAG.findall(call[2]) if flag not in COMMANDS[call[1]])
        elif text.startswith("--"):
            yield from set(FLAG.findall(text)) - FLAGS - FOREIGN.get(page, set())


def wrong_defaults(page):
    """Checks the numbers in tables that have the columns Flag and Default."""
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
    assert {path.relative_to(ROOT).as_posix() for path in PAGES.values()} - set(links("README")) == {"README.md"}


def test_every_page_that_another_file_names_exists():
    # Generated stubs copy their comments from the protos.
    skipped = [":!*.md", ":!*.pb.go", ":!*_pb.ts"]
    search = ["git", "grep", "-IohE", r"docs/[a-z/-]+\.md", "--", *skipped]
    named = set(subprocess.check_output(search, cwd=ROOT, text=True).split())  # git fails if nothing matches
    assert {name for name in named if not (ROOT / name).exists()} == set()


def test_every_flag_is_documented():
    text = "".join(path.read_text() for page, path in PAGES.items() if page != "CHANGELOG")
    assert FLAGS - set(FLAG.findall(text)) == set()


def test_every_block_is_run_or_listed():
    assert [block for page in PAGES for block in runnable(page) if block.language not in ("python", "sh")] == []
    listed = [entry for entries in CANNOT_RUN.values() for entry in entries]
    assert [(page, mark) for page, mark in listed if not any(mark in block.text for block in blocks(page))] == []
