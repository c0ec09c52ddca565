"""The default chat family's reply parser, which serves both streamed and unstreamed replies."""

from collections.abc import Mapping, Sequence
from typing import Any

from rolltap.router.parsing.formats import REASONING_FORMATS, TOOL_FORMATS
from rolltap.router.parsing.formats.kinds import Call, ReasoningFormat, ToolFormat
from rolltap.router.parsing.reader import Reading
from rolltap.router.parsing.stream import StreamParser, TextBuffer


class ReplyParser(StreamParser):
    """Parses a reply that is reasoning, and then content with calls in it.

    `tools` are OpenAI-style; without any, no calls are parsed. `prompt` is the end of the rendered prompt.
    Without `calls_end_reasoning`, a call inside reasoning stays reasoning, since no grammar has applied to it.
    """

    def __init__(
        self,
        reasoning_format: str,
        tool_format: str,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        prompt: str = "",
        template_kwargs: Mapping[str, Any] = {},
        calls_end_reasoning: bool = True,
    ) -> None:
        super().__init__(tools, self._read(REASONING_FORMATS[reasoning_format], prompt.rstrip(), template_kwargs))
        self._tool_format = TOOL_FORMATS[tool_format] if tools else None
        self._calls_end_reasoning = calls_end_reasoning

    def _read(self, reasoning: ReasoningFormat | None, prompt: str, kwargs: Mapping[str, Any]) -> Reading[None]:
        if reasoning:
            yield from self._read_reasoning(reasoning, prompt, kwargs)
        self.in_reasoning = False
        if self._tool_format and self._tool_format.opener:
            yield from self._read_content_and_calls(self._tool_format)
            return
        if self._tool_format:
            yield from self._read_leading_calls(self._tool_format)
        self._content.keep_space()
        yield from self._reader.until((), self._content.write_all)

    def _read_reasoning(self, form: ReasoningFormat, prompt: str, kwargs: Mapping[str, Any]) -> Reading[None]:
        reader = self._reader
        space = yield from reader.space()
        opened = (yield from reader.accept(form.opener)) or prompt.endswith(form.opener)
        if not (opened or (form.starts_inside and not prompt.endswith(form.closer))):
            self._content.write(space)
            return

        self.in_reasoning = True
        may_be_content = form.may_be_content(kwargs)
        thought = TextBuffer() if may_be_content else self._reasoning
        yield from reader.space()
        if (ending := (yield from self._read_thought(form.closer, thought))) is None:
            thought.keep_space()
            if opened or not may_be_content:
                self.open_marker = form.closer
        self.in_reasoning = False
        if may_be_content:
            answered = bool(ending) or not (yield from reader.at_end())
            (self._reasoning if answered else self._content).write_all(thought.take())
        if isinstance(ending, str):
            self._content.write(ending)
        elif ending:
            yield from self._send_amid_content(ending)

    def _read_thought(self, closer: str, thought: TextBuffer) -> Reading[list[Call] | str | None]:
        """Reads through the end of reasoning, or returns None if it has none.

        Returns the calls that ended it, or else the content that was read on the way.
        """
        reader, tools = self._reader, self._tool_format if self._calls_end_reasoning else None
        ends = [closer, tools.opener] if tools and tools.opener else [closer]
        while marker := (yield from reader.until(ends, thought.write)):
            yield from reader.accept(marker)
            if marker == closer:
                yield from reader.space()
                return ""
            assert tools
            if calls := (yield from self._try_calls(tools.read_calls)):
                return calls
            before, closed, after = (marker + reader.record()).partition(closer)
            if reader.ran_out and not closed:  # a call that was cut off
                return before
            thought.write(before)
            if closed:
                return (after + (yield from reader.space())).lstrip()
        return None

    def _read_content_and_calls(self, form: ToolFormat) -> Reading[None]:
        reader, content = self._reader, self._content
        while (yield from reader.until([form.opener], content.write)):
            yield from reader.accept(form.opener)
            if calls := (yield from self._try_calls(form.read_calls)):
                yield from self._send_amid_content(calls)
            else:
                content.write(form.opener + reader.record())
        content.keep_space()

    def _read_leading_calls(self, form: ToolFormat) -> Reading[None]:
        while calls := (yield from self._try_calls(form.read_calls)):
            yield from self._send_amid_content(calls)
        self._content.write(self._reader.record())

    def _send_amid_content(self, calls: Sequence[Call]) -> Reading[None]:
        self._send(calls)
        self._content.drop_space()
        space = yield from self._reader.space()
        if self._content.has_text and not (yield from self._reader.at_end()):
            self._content.write(space)  # this space separates the content before and after the call
