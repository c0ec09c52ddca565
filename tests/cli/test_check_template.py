"""`rolltap check-template` passes real templates, and fails those that a session cannot follow."""

import subprocess
import sys

import pytest

from rolltap.cli.commands.check_template import check_template
from rolltap.router.chat.families.registry import load_family
from rolltap.router.chat.template_check import TemplateCheck
from rolltap.serving.process.startup import StartupError
from tests.router.family_replies import KIMI, MINIMAX
from tests.support.models import SMOLLM2, tiny_tokenizer
from tests.support.templates import family_tokenizer, marked_tokenizer, template_path

TURN = "<|im_start|>{{ m.role }}%s\n{{ m.content }}<|im_end|>"
NUMBERED = "{% for m in messages %}" + TURN % " {{ loop.index }}" + "{% endfor %}"
COUNTED = "{{ messages | length }} turns{% for m in messages %}" + TURN % "" + "{% endfor %}"


@pytest.mark.parametrize("family", ["qwen3", "nemotron_3_nano", "glm4moe", "olmo3_instruct", "gptoss", "gemma4_v5"])
def test_real_templates_pass(family):
    results = TemplateCheck(load_family(marked_tokenizer(template_path(family).read_text()))).results()
    assert {result.verdict for result in results} == {"ok"}


@pytest.mark.parametrize(
    ("family", "flags", "check"),
    [("gptoss", {"reasoning_parser": "none"}, 0), ("glm4moe", {"tool_parser": "hermes"}, 1)],
)
def test_replies_that_the_parser_misreads_fail(family, flags, check):
    loaded = load_family(marked_tokenizer(template_path(family).read_text()), **flags)
    result = TemplateCheck(loaded).round_trips()[check]
    assert (result.verdict, "is read as" in result.reason) == ("FAILED", True)


@pytest.mark.parametrize("source", [MINIMAX, KIMI], ids=["MiniMax", "Kimi"])
def test_tool_sessions_pass_on_templates_that_trl_lacks(source):
    results = TemplateCheck(load_family(marked_tokenizer(source))).results()
    assert {result.verdict for result in results} == {"ok"}, results


def test_minimax_is_not_called_safe_if_its_calls_are_not_parsed():
    check = TemplateCheck(load_family(marked_tokenizer(MINIMAX), tool_parser="none"))
    assert [result.check for result in check.results() if result.verdict == "FAILED"] == ["parsing calls"]


def test_what_is_merely_different_is_a_note():
    assert TemplateCheck(load_family(family_tokenizer("deepseekv3"))).notes() == [
        "The template strips earlier reasoning. A session keeps it.",
        "The template has no place for a system message after a reply. A session refuses one.",
        "Sessions with tools will not work, because the router refuses a request that has tools.",
    ]
    results = TemplateCheck(load_family(family_tokenizer("phi3"))).results()
    assert [result.verdict for result in results] == ["ok", *["skipped"] * 3, *["ok"] * 4, "refused"]
    assert "leaves out a tool message" in results[1].reason


def test_a_template_that_rewrites_its_start_fails():
    result = TemplateCheck(load_family(tiny_tokenizer(), COUNTED)).results()[0]
    assert result.verdict == "FAILED"
    assert "rewrites the start" in result.reason


def test_a_safe_model(capsys):
    check_template(SMOLLM2)
    printed = " ".join(capsys.readouterr().out.split())
    assert "tool parser none end of turn <|im_end|> (2) user follow-up ok" in printed
    assert printed.endswith("Sessions are safe on this template.")


def test_a_template_that_numbers_its_turns_exits_with_1(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "numbered").write_text(NUMBERED)
    command = [
        sys.executable,
        "-m",
        "rolltap.cli",
        "check-template",
        tmp_path,
        "--chat-template",
        tmp_path / "numbered",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (1, "")
    assert "user 4\\n" in done.stdout.partition("where the template writes")[0]
    assert "user 6\\n" in done.stdout.partition("where the template writes")[2]
    assert done.stdout.endswith("Sessions are not safe on this template.\n")


def test_no_model_or_no_template_is_one_line(tmp_path):
    with pytest.raises(StartupError, match=r"^cannot load .*no such folder\): give the Hugging Face name.*$"):
        check_template(str(tmp_path / "missing"))
    tiny_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"has no chat template: give one with --chat-template$"):
        check_template(str(tmp_path))
