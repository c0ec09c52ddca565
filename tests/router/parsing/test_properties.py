import json
from itertools import pairwise, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolltap.router.chat.families.default import DefaultFamily
from rolltap.router.parsing import markers, reader
from tests.router.parsing.replies import coder, hermes, parse, tool

TAGS = [*sorted(DefaultFamily.markers), "<function=f>", "</function>", "<parameter=x>", "</parameter>", '{"name": "f"}']
WHOLE = st.sampled_from([*TAGS, hermes('{"x": "a\\"</tool_call>"}'), coder(x=1)])
PART = st.builds(lambda text, cut: text[:cut] if cut > 0 else text[cut:], WHOLE, st.integers(-40, 40))
TEXTS = st.lists(WHOLE | PART | st.text(' \n"\\{}<>a1釜', max_size=3), max_size=12).map("".join)


@settings(max_examples=5 * settings().max_examples)
@given(
    text=TEXTS,
    cuts=st.lists(st.integers(0, 200)),
    prompt=st.sampled_from(["", "<think>\n", "<think></think>"]),
    thinking=st.booleans(),
)
def test_deltas_add_up_to_the_parse_of_the_whole_text(text, cuts, prompt, thinking):
    chunks = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    options = {"tools": [tool(x={"type": "integer"})], "prompt": prompt}
    options["template_kwargs"] = {"enable_thinking": thinking}
    for formats in product(("none", "qwen3", "deepseek_r1", "nemotron_v3"), ("none", "hermes", "qwen3_coder")):
        reasoning, content, calls = whole = parse([text], *formats, **options)
        assert parse(chunks, *formats, **options) == whole
        assert parse(text, *formats, **options) == whole
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)
        if not calls:  # nothing is lost but the reasoning's markers and their whitespace
            assert content == text or formats[0] != "none"
            assert words(reasoning) + words(content) == words(text) or "think>" in text


@given(
    thought=st.text("ab \n{}釜").map("a{}b".format),
    answer=st.text("ab \n{}釜").map("c{}d".format),
    numbers=st.lists(st.integers(), max_size=3),
    cuts=st.lists(st.integers(0, 200)),
)
def test_a_well_formed_reply_gives_its_reasoning_content_and_calls(thought, answer, numbers, cuts):
    writers = {"hermes": lambda number: hermes(f'{{"x": {number}}}'), "qwen3_coder": lambda number: coder(x=number)}
    expected = thought, answer, [("f", f'{{"x": {number}}}') for number in numbers]
    for reasoning, (form, write) in product(("qwen3", "deepseek_r1", "nemotron_v3"), writers.items()):
        text = "\n".join([f"<think>\n{thought}\n</think>\n\n{answer}", *map(write, numbers)])
        chunks = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
        assert parse(chunks, reasoning, form, tools=[tool(x={"type": "integer"})]) == expected


def words(text):
    return "".join(text.split())


@pytest.fixture
def work(monkeypatch):
    """Counts the characters that the reader copies and the scanner searches."""
    counts = []

    def count(owner, method, size):
        original = getattr(owner, method)
        monkeypatch.setattr(
            owner, method, lambda self, *args: counts.append(size(self, *args)) or original(self, *args)
        )

    count(reader.Reader, "_take", lambda self, _: len(self._unread))
    count(reader.Reader, "record", lambda self: sum(map(len, self._record)))
    count(markers.MarkerScanner, "feed", lambda self, text: len(self._held) + len(text))
    return counts


@pytest.mark.parametrize(
    ("form", "start", "unit", "end"),
    [
        ("hermes", "", hermes(), ""),
        ("hermes", "", "<tool_call>", ""),
        ("hermes", "", '<tool_call>{"', ""),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"x": "', "</tool_call>\\n", '"}}</tool_call>'),
        ("hermes", "a", " \n", "</think>"),
        ("qwen3_coder", "", coder(x=1), ""),
        ("olmo3", "<function_calls>f(x=[", "'a\\n', ", "])</function_calls>"),
        ("mistral", "[TOOL_CALLS]f[ARGS]{", '"x": [1], ', '"y": 1}'),
        ("qwen3_coder", "", "<tool_call><function=f><parameter=x>", ""),
        ("qwen3_coder", "<tool_call><function=f>", "<parameter=x>1</parameter>", "</function></tool_call>"),
    ],
)
@pytest.mark.parametrize("cut", [lambda text: [text], list], ids=["whole", "by character"])
def test_work_is_linear(work, form, start, unit, end, cut):
    def measure(characters):
        work.clear()
        parse(cut(start + unit * (characters // len(unit)) + end), "deepseek_r1", form)
        return sum(work)

    assert 0 < measure(20_000) < 5 * measure(5_000)


def test_thousands_of_calls_in_one_chunk():
    text = "\n".join(hermes(f'{{"x": {number}}}') for number in range(3000))
    assert parse([text], "qwen3", "hermes") == ("", "", [("f", f'{{"x": {number}}}') for number in range(3000)])
