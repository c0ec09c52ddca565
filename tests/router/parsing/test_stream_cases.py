"""The cases in stream_cases.json are model-written."""

import json
from pathlib import Path

import pytest

from tests.router.parsing.replies import before_stop, chunkings, parse

CASES = json.loads(Path(__file__).with_name("stream_cases.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case_whole_by_character_and_at_every_split(case):
    kwargs = dict(case["options"])
    stop, tools = kwargs.pop("stop", ()), kwargs.pop("tools", ())
    formats = case["reasoning_format"], case["tool_format"]
    for chunks in chunkings(case["output"]):
        reasoning, content, calls = parse(before_stop(chunks, stop), *formats, tools=tools, template_kwargs=kwargs)
        calls = [{"name": name, "arguments": json.loads(arguments)} for name, arguments in calls]
        result = {"reasoning": reasoning.strip(), "content": content.strip(), "tool_calls": calls}
        assert json.dumps(result) == json.dumps(case["expect"]), chunks  # as text, where true is not 1


@pytest.mark.parametrize(
    ("text", "formats", "stop", "reasoning", "content"),
    [
        ("\n<¦think>a</th¦ink>b", ("qwen3", "none"), [], "a", "b"),
        ("a¦</think>¦b", ("deepseek_r1", "none"), [], "a", "b"),
        ('<tool_call>¦{"name":"f",', ("none", "hermes"), [], "", '<tool_call>{"name":"f",'),
        ("x@¦#y", ("none", "none"), ["@#"], "", "x"),
        ("a</think>", ("deepseek_r1", "none"), ["ZZZZ"], "a", ""),
    ],
)
def test_faults_of_similar_systems(text, formats, stop, reasoning, content):
    assert parse(before_stop(text.split("¦"), stop), *formats) == (reasoning, content, [])
