"""The default chat family's reply parser, which serves both streamed and unstreamed replies."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from rolltap._wire.chunks import Delta
from rolltap.router.parsing.formats import REASONING_FORMATS, TOOL_FORMATS
from rolltap.router.parsing.formats.kinds import ReasoningFormat, ToolFormat
from rolltap.router.parsing.reader import Reader, Reading
from rolltap.router.parsing.schemas import ToolSchemas
from rolltap.v1.chat_pb2 import ToolCall

# The reader gets at most this many characters at a time, because each of its steps may copy all its unread text.
_PIECE = 512


class _Channel:
    """Buffers reasoning or content for the next delta.

    Trailing whitespace is held back, because it may only frame a marker that follows, and is then dropped.
    """

    def __init__(self) -> None:
        self.has_text = False
        self._ready: list[str] = []
        self._space: list[str] = []

    def write(self, text: str) -> None:
        if words := text.rstrip():
            self.keep_space()
            self._ready.append(words)
            self.has_text = True
        self._space.append(text[len(words) :])

    def write_all(self, text: str) -> None:
        self.write(text)
        self.keep_space()

    def keep_space(self) -> None:
        self._ready += self._space
        self.drop_space()

    def drop_space(self) -> None:
        self._space.clear()

    def take(self) -> str:
        ready, self._ready = self._ready, []
        return "".join(ready)


class ReplyParser:
    """Turns one reply's text into deltas that are never taken back. Their sum does not depend on how the text is cut.

    `tools` are OpenAI-style; without any, no calls are parsed. `prompt` is the end of the rendered prompt.
    After `finish`, `open_marker` is the marker that would close what the reply left open, or "".
    """

    def __init__(
        self,
        reasoning_format: str,
        tool_format: str,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        prompt: str = "",
        template_kwargs: Mapping[str, Any] = {},
    ) -> None:
        self.open_marker = ""
        self._tool_format = TOOL_FORMATS[tool_format] if tools else None
        self._schemas = ToolSchemas(tools)
        self._reader = Reader()
        self._reasoning, self._content = _Channel(), _Channel()
        self._calls: list[ToolCall] = []
        self._steps = self._read(REASONING_FORMATS[reasoning_format], prompt.rstrip(), template_kwargs)

    def feed(self, text: str) -> Delta:
        """Returns the part of the reply that no later text can change."""
        for start in range(0, len(text), _PIECE):
            self._reader.add(text[start : start + _PIECE])
            next(self._steps)
        return self._delta()

    def finish(self) -> Delta:
        """Returns the text that the parser was still holding back."""
        self._reader.end()
        next(self._steps, None)
        return self._delta()

    def _delta(self) -> Delta:
        calls, self._calls = self._calls, []
        return Delta(self._reasoning.take(), self._content.take(), calls)

    def _read(self, reasoning: ReasoningFormat | None, prompt: str, kwargs: Mapping[str, Any]) -> Reading[None]:
        if reasoning:
            yield from self._read_reasoning(reasoning, prompt, kwargs)
        if self._tool_format:
            yield from self._read_content_and_calls(self._tool_format)
        else:
            self._content.keep_space()
            yield from self._reader.until((), self._content.write_all)

    def _read_reasoning(self, form: ReasoningFormat, prompt: str, kwargs: Mapping[str, Any]) -> Reading[None]:
        reader = self._reader
        space = yield from reader.space()
        opened = (yield from reader.accept(form.opener)) or prompt.endswith(form.opener)
        if not (opened or form.starts_inside):
            self._content.write(space)
            return

        may_be_content = form.may_be_content(kwargs)
        thought = _Channel() if may_be_content else self._reasoning
        ends = [form.closer, self._tool_format.opener] if self._tool_format else [form.closer]
        yield from reader.space()
        if (yield from reader.until(ends, thought.write)):
            yield from reader.accept(form.closer)
            yield from reader.space()
        else:
            thought.keep_space()
            if opened or not (may_be_content or prompt.endswith(form.closer)):
                self.open_marker = form.closer
        if may_be_content:
            channel = self._content if (yield from reader.at_end()) else self._reasoning
            channel.write_all(thought.take())

    def _read_content_and_calls(self, form: ToolFormat) -> Reading[None]:
        reader, content = self._reader, self._content
        while (yield from reader.until([form.opener], content.write)):
            yield from reader.accept(form.opener)
            reader.start_record()
            call = yield from form.read_call(reader, self._schemas)
            if call is None:
                content.write(form.opener + reader.record())
                continue
            self._calls.append(ToolCall(id=f"call_{secrets.token_hex(12)}", name=call.name, arguments=call.arguments))
            content.drop_space()
            space = yield from reader.space()
            if content.has_text and not (yield from reader.at_end()):
                content.write(space)  # this space separates the content before and after the call
        content.keep_space()
