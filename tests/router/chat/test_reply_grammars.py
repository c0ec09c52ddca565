"""Each family's grammar, applied as a worker applies it, against the family's parser and the jsonschema package."""

import json
from functools import cache

import jsonschema
import numpy as np
import pytest

from rolltap._wire.chunks import Delta
from rolltap._wire.errors import RolltapError
from rolltap.router.chat.conversation import Conversation, ToolChoice
from rolltap.router.chat.families.registry import load_family
from rolltap.router.grammar.nodes import Json
from rolltap.router.grammar.phases import Grammar
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.v1.chat_pb2 import Message
from rolltap.v1.worker_pb2 import ModelInfo
from rolltap.worker.backends.shared.sampling.grammars import GrammarCursor, GrammarOptions, TokenTable
from tests.router.family_replies import ADD, ARGUMENTS, REPLIES, Reply, trl
from tests.support.models import spell, tiny_tokenizer
from tests.support.templates import marked_tokenizer, template_names

_ATEM = '<atem:parameter name="a">2</atem:parameter>\n<atem:parameter name="unit">kg</atem:parameter>\n'


def first_with(text):
    return next(source for source in map(trl, template_names()) if text in source)


FAMILIES = {
    **REPLIES,
    "LFM2": Reply(
        trl("lfm2_2_5"),
        '<|tool_call_start|>[add(a=2, unit="kg")]<|tool_call_end|>',
        "<|im_end|>",
        "",
        reasoning="",
    ),
    "Muse": Reply(
        first_with("<atem:function_calls>"),
        " to=self<|message|>Use add.<|eom|><|start|>assistant to=add<|message|>"
        f'<atem:function_calls>\n<atem:invoke name="add">\n{_ATEM}</atem:invoke>\n</atem:function_calls>',
        "<|eot|>",
        "",
    ),
    "Inkling": Reply(
        first_with("<|content_invoke_tool_json|>"),
        "<|content_thinking|>Use add.<|end_message|><|message_model|>add<|content_invoke_tool_json|>"
        '{"name":"add","args":{"a":2,"unit":"kg"}}<|end_message|>',
        "<|content_model_end_sampling|>",
        "",
    ),
}
SHORT = {"type": "string", "maxLength": 6}
HARD = {
    "type": "object",
    "$defs": {
        "Point": {"type": "object", "properties": {"x": SHORT}, "required": ["x"], "additionalProperties": False}
    },
    "properties": {
        "note": SHORT,
        "count": {"type": "integer", "minimum": 3, "maximum": 40},
        "mode": {"anyOf": [{"enum": ["none", "all"]}, {"type": "null"}]},
        "points": {"type": "array", "items": {"$ref": "#/$defs/Point"}, "maxItems": 2},
        "day": {"type": "string", "format": "date"},
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "exact": {"type": "boolean"},
    },
    "required": ["count", "points", "code"],
    "additionalProperties": False,
}


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters, **more}}


TOOLS = [tool("plot", HARD, strict=True), tool("plot_all", {"type": "object", "properties": {}})]


@cache
def load(name, markers_are_tokens=True):
    tokenizer = marked_tokenizer(FAMILIES[name].source) if markers_are_tokens else tiny_tokenizer()
    tokenizer.chat_template = FAMILIES[name].source
    table = TokenTable.of(tokenizer, ModelInfo(vocab_size=len(tokenizer), eos_token_ids=[tokenizer.eos_token_id]))
    return tokenizer, load_family(tokenizer), Vocabulary(tokenizer, len(tokenizer)), table


class Writer:
    """Writes one reply under its grammar."""

    def __init__(self, name, /, tools=(), content=None, markers_are_tokens=True, prefill=None, **choice):
        self.tokenizer, family, self.vocabulary, table = load(name, markers_are_tokens)
        hi, variables = [Message(role="user", content="Hi")], FAMILIES[name].variables
        messages = [*hi, Message(role="assistant", **prefill)] if prefill else hi
        conversation = Conversation(
            messages, tools, variables, continues=bool(prefill), tool_choice=ToolChoice(**choice)
        )
        prompt = family.template.render(conversation)
        grammar = Grammar(family.phases(conversation, content, prompt), "tools", self.vocabulary)
        self.ends = [*family.stop_token_ids, self.tokenizer.eos_token_id]
        self._cursor = GrammarCursor(GrammarOptions(grammar.message, self.ends), table)
        self._parser, self._shown = family.parser(conversation, prompt), family.shown_tokens
        self.tokens, self.free = [], []

    def allowed(self):
        bits = self._cursor.allowed(self.tokens)
        return bits if bits is None else np.unpackbits(bits, count=self.vocabulary.size, bitorder="little").nonzero()[0]

    def write(self, text):
        for token in spell(self.tokenizer, text):
            if (allowed := self.allowed()) is None:
                self.free.append(token)
            else:
                assert token in allowed, (
                    f"{self.tokenizer.decode([token])!r} after {self.tokenizer.decode(self.tokens)!r}"
                )
            self.tokens.append(token)
        return self

    def wander(self, seed):
        """Takes allowed tokens at random until the reply may end. It keeps any reasoning short."""
        random, spelling = np.random.default_rng(seed), self.vocabulary.spelling
        for _ in range(3000):
            if (allowed := self.allowed()) is None:
                self.write(f"Hm.{self.closer}")
                continue
            if self.ends[-1] in allowed and (random.random() < 0.5 or {*allowed} <= {*self.ends}):
                return self
            options = [token for token in allowed.tolist() if token not in self.ends]
            markers = [token for token in options if spelling(token) in self._shown]
            self.tokens.append(int(random.choice(markers if markers and random.random() < 0.3 else options)))
        raise AssertionError(self.tokenizer.decode(self.tokens))

    @property
    def closer(self):
        markers = ("</think>", "[/THINK]", "<channel|>", "<|eom|>", "<|end_message|>", "<|end|>")
        return next((each for each in markers if each in self.vocabulary.special_ids), "</think>")

    def parsed(self):
        text = self.vocabulary.decoder(self._shown).decode(self.tokens, last=True)
        return Delta.join([self._parser.feed(text), self._parser.finish()])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("choice", [{"required": True}, {"parallel": False}], ids=str)
def test_a_familys_own_call_is_allowed_and_its_reasoning_is_free(name, choice):
    case = FAMILIES[name]
    writer = Writer(name, [ADD], **choice).write(case.output + case.end)
    assert case.reasoning in writer.tokenizer.decode(writer.free)
    assert "kg" not in writer.tokenizer.decode(writer.free)


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_a_required_call_allows_is_a_call_of_the_tools_schema(name):
    schemas, seen = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}, set()
    for seed in range(12):
        parallel = bool(seed % 2)
        reply = Writer(name, TOOLS, required=True, parallel=parallel).wander(seed).parsed()
        assert (reply.content.strip(), min(len(reply.tool_calls), 1 if parallel else 2)) == ("", 1), seed
        for call in reply.tool_calls:
            checker = jsonschema.FormatChecker(["date"])
            jsonschema.validate(json.loads(call.arguments), schemas[call.name], format_checker=checker)
            seen |= {call.name, *json.loads(call.arguments)}
    assert seen >= {*schemas, *HARD["required"]}


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_a_schema_allows_is_content_of_that_schema(name):
    for seed in range(4):
        jsonschema.validate(json.loads(Writer(name, content=Json(HARD)).wander(seed).parsed().content), HARD)


@pytest.mark.parametrize("name", FAMILIES)
def test_beside_a_schema_the_model_may_still_call(name):
    case = FAMILIES[name]
    [call] = Writer(name, [ADD], Json(HARD)).write(case.output).parsed().tool_calls
    assert json.loads(call.arguments) == json.loads(ARGUMENTS)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_named_tool_is_called_once(name):
    for seed in range(3):
        reply = Writer(name, TOOLS, required=True, name="plot_all", parallel=False).wander(seed).parsed()
        assert [(call.name, call.arguments) for call in reply.tool_calls] == [("plot_all", "{}")]


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3.5", "gpt-oss"])
def test_a_constraint_holds_what_follows_a_prefill(name):
    digit = Json({"enum": [7]})
    writer = Writer(name, content=digit, prefill={"content": "It is "}).wander(0)
    assert (writer.free, writer.parsed().content) == ([], "7")
    reply = Writer(name, content=digit, prefill={"reasoning_content": "So"}).wander(0).parsed()
    # gpt-oss may write several messages of reasoning.
    assert ({*reply.reasoning_content.split("\n")}, reply.content) == ({"Hm."}, "7")


def test_without_parallel_calls_text_is_free_and_nothing_follows_the_call():
    writer = Writer("Qwen3", [ADD], parallel=False).write("<think>No <tool_call> yet.</think>I will add.")
    assert writer.free == writer.tokens
    writer.write(f'<tool_call>{{"name": "add", "arguments": {ARGUMENTS}}}</tool_call>')
    assert {writer.vocabulary.spelling(token) for token in writer.allowed() if token not in writer.ends} == {" ", "\n"}


def test_a_call_inside_reasoning_escapes_the_grammar_and_so_is_no_call():
    text = '<think><tool_call>{"name": "other", "arguments": {}}</tool_call>'
    assert not Writer("Qwen3", [ADD], required=True).write(text).parsed().tool_calls


def test_a_closer_of_several_tokens_cannot_run_on_into_the_answer():
    writer = Writer("Qwen3.5", content=Json({"type": "integer"}), markers_are_tokens=False).write("Hm </¦think")
    assert [writer.vocabulary.spelling(token) for token in writer.allowed()] == [">"]
    assert writer.write(">\n4").parsed().content == "4"


def test_a_marker_in_a_schema_stays_text():
    schema = {"properties": {"a": {"enum": ["<|im_start|>"]}}, "required": ["a"]}
    writer = Writer("Qwen3.5", [tool("f", schema)], required=True).write("</think>").wander(0)
    assert writer.vocabulary.special_ids["<|im_start|>"] not in writer.tokens
    assert writer.parsed().tool_calls[0].arguments == '{"a": "<|im_start|>"}'


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3.5"])
@pytest.mark.parametrize(
    ("value", "keyword"),
    [({"type": "array", "uniqueItems": True}, "uniqueItems"), ({"type": "string", "format": "path"}, "path")],
)
def test_what_cannot_be_enforced_is_refused_only_in_a_strict_tool(name, value, keyword):
    schema = {"type": "object", "properties": {"a": value}}
    Writer(name, [tool("f", schema)], required=True)
    with pytest.raises(RolltapError, match=keyword):
        Writer(name, [tool("f", schema, strict=True)], required=True)
