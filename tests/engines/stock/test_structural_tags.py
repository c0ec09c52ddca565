"""The xgrammar that each engine ships compiles the grammar of every family's reply."""

import json
import subprocess

import pytest

from rolltap.router.chat.conversation import Conversation, ToolChoice
from rolltap.router.engines.options.structural_tags import engine_option
from rolltap.router.grammar.nodes import Json
from rolltap.router.grammar.phases import Grammar
from rolltap.v1.chat_pb2 import Message
from tests.engines.processes import environment, needs, program
from tests.router.chat.test_reply_grammars import FAMILIES, HARD, TOOLS, load

COMPILE = """
import json, sys, xgrammar
tags = json.load(sys.stdin)
print(len([xgrammar.Grammar.from_structural_tag(json.dumps(tag)) for tag in tags]))
"""


def structural_tags(name):
    _, family, vocabulary, _ = load(name)
    for content, choice in ((None, {"required": True}), (None, {"parallel": False}), (Json(HARD), {})):
        messages = [Message(role="user", content="Hi")]
        conversation = Conversation(messages, TOOLS, FAMILIES[name].variables, tool_choice=ToolChoice(**choice))
        first = family.phases(conversation, content, family.template.render(conversation))
        for phase in Grammar(first, "tools", vocabulary).phases:
            if phase.node is not None and (tag := engine_option(phase.node).get("structural_tag")):
                yield tag


@pytest.mark.parametrize("engine", [pytest.param(name, marks=needs(name)) for name in ("vllm", "sglang")])
def test_xgrammar_compiles_each_familys_grammar(engine):
    tags = [tag for name in FAMILIES for tag in structural_tags(name)]
    command = [program(engine, "python"), "-c", COMPILE]
    printed = subprocess.check_output(command, input=json.dumps(tags), text=True, env=environment(engine))
    assert int(printed.splitlines()[-1]) == len(tags) > 3 * len(FAMILIES)
