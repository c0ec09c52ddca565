import pytest

from rolltap.router.parsing import ReplyParser
from tests.router.parsing.replies import coder, hermes, parse_every_way, plain, tool

OPENED, CLOSED = "assistant\n<think>\n", "assistant\n<think></think>"
OFF, FORCE = {"enable_thinking": False}, {"force_nonempty_content": True}


@pytest.mark.parametrize(
    ("form", "prompt", "text", "reasoning", "content"),
    [
        ("qwen3", "", " \n<think>\n a \n b\n</think>\n\nc \n", "a \n b", "c \n"),
        ("qwen3", "", "  a <think>b</think>", "", "  a <think>b</think>"),
        ("qwen3", "", " <thi", "", " <thi"),
        ("qwen3", "", " \n", "", " \n"),
        ("qwen3", OPENED, "a</think>b", "a", "b"),
        ("qwen3", OPENED, "<think>a \n", "a \n", ""),
        ("qwen3", CLOSED, "a</think>b", "", "a</think>b"),
        ("nemotron_v3", CLOSED, "a</think>b", "", "a</think>b"),
        ("deepseek_r1", CLOSED, "a", "", "a"),
        ("qwen3", OPENED, "No <tool_call> is needed.\n</think>\n\nb", "No <tool_call> is needed.", "b"),
        ("qwen3", OPENED, 'a <tool_call>{"</think>b', 'a <tool_call>{"', "b"),
        ("deepseek_r1", "", "<think><think>a", "<think>a", ""),
        ("none", OPENED, " a</think> b ", "", " a</think> b "),
    ],
)
@pytest.mark.parametrize("tool_format", ["none", "hermes"])
def test_exact_split(form, tool_format, prompt, text, reasoning, content):
    assert parse_every_way(text, form, tool_format, prompt=prompt) == (reasoning, content, [])


def test_a_call_ends_reasoning_only_when_tools_are_on_offer():
    text = "a\n" + hermes()
    assert parse_every_way(text, "deepseek_r1", "hermes") == ("a", "", [("f", "{}")])
    assert parse_every_way(text, "deepseek_r1", "hermes", tools=[]) == (text, "", [])
    assert parse_every_way(text, "deepseek_r1", "none") == (text, "", [])


def test_text_streams_at_once_but_for_what_may_frame_or_begin_a_marker():
    parser = ReplyParser("qwen3", "hermes", tools=[tool()])
    chunks = ["<think>a", " </thi", "s", "\n</think>\n", "b", " <tool_", "call> is", " it"]
    sent = [("a", ""), ("", ""), (" </this", ""), ("", ""), ("", "b"), ("", ""), ("", " <tool_call> is"), ("", " it")]
    assert [plain(parser.feed(chunk))[:2] for chunk in chunks] == sent
    assert not parser.finish()


@pytest.mark.parametrize("kwargs", [OFF, FORCE])
def test_nemotron_sends_nothing_until_it_knows_whether_an_answer_follows(kwargs):
    answered, unanswered = (ReplyParser("nemotron_v3", "none", template_kwargs=kwargs) for _ in range(2))
    assert not answered.feed("a</think>\n") and not unanswered.feed("a</think>\n")
    assert plain(answered.feed("b")) == ("a", "b", [])
    assert plain(unanswered.finish()) == ("", "a", [])


def test_text_before_a_call_is_content_if_the_prompt_closed_reasoning():
    result = parse_every_way("a\n" + coder(), "nemotron_v3", "qwen3_coder", prompt=CLOSED, template_kwargs=OFF)
    assert result == ("", "a", [("f", "{}")])


def test_nemotron_takes_a_call_as_an_answer():
    result = parse_every_way("a</think>" + coder(), "nemotron_v3", "qwen3_coder", template_kwargs=FORCE)
    assert result == ("a", "", [("f", "{}")])


@pytest.mark.parametrize(
    ("form", "prompt", "kwargs", "text", "marker"),
    [
        ("qwen3", "", {}, "<think>a", "</think>"),
        ("qwen3", OPENED, {}, "", "</think>"),
        ("qwen3", OPENED, {}, "a</think>", ""),
        ("qwen3", OPENED, {}, "a<tool_call>{", ""),
        ("qwen3", "", {}, "a", ""),
        ("deepseek_r1", "", {}, "a</thi", "</think>"),
        ("deepseek_r1", CLOSED, {}, "a", ""),
        ("nemotron_v3", CLOSED, OFF, "a", ""),
        ("nemotron_v3", CLOSED, OFF, "<think>a", "</think>"),
        ("nemotron_v3", OPENED, FORCE, "a", "</think>"),
        ("none", OPENED, {}, "a", ""),
    ],
)
def test_open_marker(form, prompt, kwargs, text, marker):
    parser = ReplyParser(form, "hermes", tools=[tool()], prompt=prompt, template_kwargs=kwargs)
    parser.feed(text)
    parser.finish()
    assert parser.open_marker == marker
