"""Renders conversations with a model's chat template."""

import inspect
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from rolltap._wire.errors import RolltapError, converting, invalid, unsupported
from rolltap._wire.messages import to_json
from rolltap.router.chat.conversation import Conversation, Tools, arguments
from rolltap.router.chat.escaping import PromptTokenizer
from rolltap.serving.process.startup import StartupError
from rolltap.v1.chat_pb2 import Message

# A placeholder for a message's text, in renderings where only the template's own output matters.
PROBE = "QzProbe7fXv"
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": PROBE, "description": "A tool", "parameters": {"type": "object", "properties": {}}},
}
# How a template looks for a marker at one end of a message, as Qwen3's does for a tool's result in a user's message.
_END_TEST = re.compile(r"""\.(startswith|endswith)\(["']([^"']+)["']\)""")

# transformers passes only plain data to a template. To replace the clock, the date formats in the source are formatted
# ahead into `frozen_dates`, and a macro named `strftime_now` looks them up.
_DATE_FORMAT = re.compile(r"""["']([^"'\n]*%-?[a-zA-Z][^"'\n]*)["']""")
_FROZEN_CLOCK = (
    "{% set live_clock = strftime_now %}"
    "{% macro strftime_now(format) %}{{ frozen_dates.get(format) or live_clock(format) }}{% endmacro %}\n"
)


def new_mark() -> str:
    """Returns a placeholder for a message's text. It is random, so that no real message can contain it."""
    return f"Qz{secrets.token_hex(12)}"


def read_template(path: Path) -> str:
    try:
        data = path.read_bytes()
        source = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as failure:
        cause = getattr(failure, "strerror", "it is not UTF-8")
        raise StartupError(f"cannot read {path} ({cause}): give --chat-template a Jinja file") from None
    if "messages" not in source:
        raise StartupError(f"{path} never reads `messages`: give --chat-template a Jinja chat template")
    return source


def template_source(tokenizer: Any, override: str | None) -> str:
    """Returns `override`, or else the text of all the tokenizer's templates, which may be empty."""
    own = tokenizer.chat_template or ""
    return override or ("\n".join(own.values()) if isinstance(own, dict) else own)


class ChatTemplate:
    """Renders prompts, on any number of threads at once. A callable `strftime_now` variable replaces the clock."""

    def __init__(self, tokenizer: Any, source: str | None, markers: frozenset[str]) -> None:
        """`source` replaces the tokenizer's own template. `markers` are the chat family's, and are not escaped."""
        self._tokenizer = tokenizer
        self._override = source
        self.source = template_source(tokenizer, source)
        self.markers = markers
        self.tokens = PromptTokenizer(tokenizer.backend_tokenizer, self.source, markers)
        self.added_tokens: dict[int, str] = {
            key: added.content for key, added in tokenizer.added_tokens_decoder.items()
        }
        self.special_tokens = {added.content for added in tokenizer.added_tokens_decoder.values() if added.special}
        self.end_of_text: str = tokenizer.eos_token or ""
        self._end_tests = {test for test in _END_TEST.findall(self.source) if test[1] not in self.special_tokens}
        self._reads_thinking = "message.thinking" in self.source and "reasoning_content" not in self.source
        self._date_formats = set(_DATE_FORMAT.findall(self.source)) if "strftime_now" in self.source else set()
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*parameters, *tokenizer.special_tokens_map, "self", "messages", "conversations"}
        self.end_of_turn = self._find_end_of_turn() if self.source else None
        self._shows_tools = self._writes_probe_tool({})

    def ids_of(self, tokens: Collection[str]) -> frozenset[int]:
        """Returns the ids of those of `tokens` that are added tokens."""
        return frozenset(token_id for token_id, token in self.added_tokens.items() if token in tokens)

    def tokens_within(self, markers: Collection[str]) -> frozenset[str]:
        """Returns the special tokens that are one of `markers`, or a part of one."""
        return frozenset(token for token in self.special_tokens if any(token in marker for marker in markers))

    def shows_tools(self, variables: Mapping[str, Any]) -> bool:
        """False if the template is known to leave a request's tools out of the prompt."""
        return self._shows_tools or (bool(variables) and self._writes_probe_tool(variables))

    def render(self, conversation: Conversation) -> str:
        """Returns the prompt's text, escaped for `tokens.encode`."""
        return self.render_after(conversation, "", 0, 0)

    def render_after(self, conversation: Conversation, mark: str, start: int, first_index: int) -> str:
        """Returns the prompt's text after the last `mark`. Refuses if that text lacks a message from `start` on.

        Errors number the messages from `first_index`.
        """
        messages = self._prepare(conversation, first_index)

        def written(given: Sequence[dict[str, Any]]) -> str:
            if conversation.continues:
                text = self._render_unfinished(given, conversation, first_index)
            else:
                text = self._render(given, conversation)
            if mark not in text:
                raise unsupported("messages", "the chat template leaves out an assistant's reply")
            return text.rpartition(mark)[2] if mark else text

        text = written(messages)
        if (index := _find_dropped(messages, start, text, written)) is not None:
            fault = "leaves out or moves" if mark else "leaves out"
            problem = f"the chat template {fault} a {messages[index]['role']} message in this place"
            raise unsupported(f"messages[{first_index + index}].role", problem)
        return text

    def render_history(self, conversation: Conversation) -> str:
        """Renders the messages without a generation prompt, and without checking that every message appears."""
        return self._render(self._prepare(conversation, 0), conversation, generation_prompt=False)

    def _prepare(self, conversation: Conversation, first_index: int) -> list[dict[str, Any]]:
        if not self.source:
            raise unsupported("messages", "the model has no chat template; start the router with --chat-template")
        for name in self._reserved.intersection(conversation.variables):
            raise invalid(f"chat_template_kwargs[{name}]", "this name is reserved")
        numbered = enumerate(conversation.messages, first_index)
        with converting("messages"):
            return [self._escaped(self._as_dict(message, f"messages[{index}]")) for index, message in numbered]

    def _escaped(self, message: dict[str, Any]) -> dict[str, Any]:
        """A marker that the template looks for at one end of a user's text, and would find there, is not escaped."""
        escaped: dict[str, Any] = self.tokens.escape(message)
        if self._end_tests and message["role"] == "user":
            text = message["content"].strip()
            for test, marker in self._end_tests:
                if getattr(text, test)(marker):
                    escaped["content"] = escaped["content"].replace(self.tokens.escape(marker), marker)
        return escaped

    def _escaped_tools(self, tools: Sequence[Mapping[str, Any]]) -> Any:
        if not isinstance(tools, Tools):
            return self.tokens.escape(tools)
        if self.tokens not in tools.escaped:
            tools.escaped[self.tokens] = self.tokens.escape(tools)
        return tools.escaped[self.tokens]

    def _as_dict(self, message: Message, path: str) -> dict[str, Any]:
        role = "system" if message.role == "developer" and "developer" not in self.source else message.role
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": arguments(call, f"{path}.tool_calls[{index}]")},
            }
            for index, call in enumerate(message.tool_calls)
        ]
        optional = {name: getattr(message, name) for name in ("reasoning_content", "tool_call_id", "name")}
        # gpt-oss's template has its own name for reasoning, and refuses it beside both content and calls.
        if self._reads_thinking and not (message.content and calls):
            optional["thinking"] = message.reasoning_content
        present = {name: value for name, value in {**optional, "tool_calls": calls}.items() if value}
        return {"role": role, "content": message.content, **present}

    def _render_unfinished(
        self, messages: Sequence[dict[str, Any]], conversation: Conversation, first_index: int
    ) -> str:
        """Renders the messages up to the end of the last one's text, which is found by a mark behind it."""
        field = "reasoning_content" if conversation.continues_reasoning else "content"
        last, mark = messages[-1], new_mark()
        keys = {field, "thinking"} if conversation.continues_reasoning else {field}
        marked = last | {key: f"{last[key]}{mark} " for key in keys & last.keys()}
        whole = self._render([*messages[:-1], marked], conversation, generation_prompt=False)
        text, found, after = whole.rpartition(mark)
        if not found:
            path = f"messages[{first_index + len(messages) - 1}].{field}"
            raise unsupported(path, "the chat template leaves it out, so the reply cannot continue it")
        # A template that trims the space after the mark would have trimmed the message's own.
        return text if after.startswith(" ") else text.rstrip()

    def _render(
        self, messages: Sequence[dict[str, Any]], conversation: Conversation, *, generation_prompt: bool = True
    ) -> str:
        with converting("messages"):
            tools = self._escaped_tools(conversation.tools) or None
            source, variables = self._override, self.tokens.escape(conversation.variables)
        if callable(clock := variables.get("strftime_now")):
            del variables["strftime_now"]
            if self._date_formats:
                source = _FROZEN_CLOCK + self._tokenizer.get_chat_template(source, tools)
                variables["frozen_dates"] = {form: clock(form) for form in self._date_formats}

        def run(given: Iterable[dict[str, Any]]) -> str:
            text: str = self._tokenizer.apply_chat_template(
                list(given),
                tools=tools,
                chat_template=source,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **variables,
            )
            return text

        try:
            try:
                text = run(messages)
            except TypeError:
                text = run(map(_with_text_arguments, messages))  # DeepSeek's, for one, needs tool arguments as text
        except jinja2.TemplateSyntaxError:
            raise
        except Exception as failure:  # a template is a program, and may fail in any way
            raise invalid("messages", f"the chat template refused them: {failure}") from None
        with converting("messages"):
            text.encode()  # raises for a lone surrogate, which a JSON escape can produce
        return text

    def _writes_probe_tool(self, variables: Mapping[str, Any]) -> bool:
        try:
            return PROBE in self.render(Conversation([Message(role="user", content="Hello")], [_PROBE_TOOL], variables))
        except (RolltapError, jinja2.TemplateSyntaxError):  # rendering the real prompt reports the fault, if it has it
            return True

    def _find_end_of_turn(self) -> int | None:
        """Returns the added token that the template writes after an assistant's text, or None if there is none."""
        said = (("user", "Hello"), ("assistant", PROBE), ("user", "Go on"))
        try:
            text = self.render(Conversation([Message(role=role, content=content) for role, content in said]))
        except jinja2.TemplateSyntaxError as fault:
            problem = f"the chat template has an error on line {fault.lineno} ({fault.message})"
            raise StartupError(f"{problem}: mend it, or give another --chat-template") from None
        except RolltapError:  # the template refuses this conversation, perhaps for lack of a system message
            return None
        after = self.tokens.encode(text.partition(PROBE)[2].lstrip()).tolist()
        return after[0] if after and after[0] in self.added_tokens else None


def _find_dropped(
    messages: Sequence[dict[str, Any]], start: int, text: str, written: Callable[[Sequence[dict[str, Any]]], str]
) -> int | None:
    """Returns the index of the first message from `start` on that `text` lacks, or None.

    Some templates silently skip a role that they do not know, or a second system message.
    """
    contents = {
        index: content
        for index, message in enumerate(messages[start:], start)
        if message["role"] != "assistant" and (content := message["content"].strip())
    }
    place = 0
    for content in contents.values():
        found = text.find(content, place)
        if found < 0 or len(content) < len(PROBE):  # a short text may be there by chance
            break
        place = found + len(content)
    else:
        return None
    # A message was not found for certain, but the template may have trimmed, quoted or reordered it. Render again with
    # a numbered placeholder for each message, and see which placeholders appear.
    text = written([{**m, "content": f"{PROBE}{i}x"} if i in contents else m for i, m in enumerate(messages)])
    shown = {piece.partition("x")[0] for piece in text.split(PROBE)[1:]}
    return next((index for index in contents if str(index) not in shown), None)


def _with_text_arguments(message: dict[str, Any]) -> dict[str, Any]:
    calls = [
        {**call, "function": {**call["function"], "arguments": to_json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message
