"""The parser for replies that are a series of messages, such as gpt-oss's."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from rolltap.router.parsing.formats.kinds import ChannelFormat, Part
from rolltap.router.parsing.reader import Reading
from rolltap.router.parsing.stream import StreamParser, TextBuffer

_WORD = re.compile(r"[\w.=\-]*")


class ChannelParser(StreamParser):
    """Text with no header is content. So is a call that is malformed, or that no tools were offered for."""

    def __init__(
        self, form: ChannelFormat, tools: Sequence[Mapping[str, Any]] = (), *, inside: Part | None = None
    ) -> None:
        """`inside` is the part whose header the prompt has already written."""
        super().__init__(tools, self._read(inside))
        self._form = form
        self._parses_calls = bool(tools)

    def _read(self, inside: Part | None) -> Reading[None]:
        reader, form = self._reader, self._form
        if inside:
            self.in_reasoning = inside is Part.REASONING
            yield from self._read_body(self._reasoning if self.in_reasoning else self._content)
        while not (yield from reader.at_end()):
            self.in_reasoning = None
            header = yield from self._read_header()
            route = form.route(header) if header.endswith(form.bodies) else None
            if route is not None:
                self.in_reasoning = True  # a header is no part of the answer, whatever its body is
                yield from reader.at_end()
            self.in_reasoning = route is Part.REASONING
            if route is None:
                yield from self._read_body(self._content, "" if self._is_cut_off(header) else header)
            elif isinstance(route, Part):
                yield from self._read_body(self._reasoning if route is Part.REASONING else self._content)
            elif not self._parses_calls:
                yield from self._read_body(self._content, header)
            elif calls := (yield from self._try_calls(partial(form.read_calls, route))):
                self._send(calls)
                yield from reader.space()
                yield from self._read_body(self._content)
            else:
                yield from self._read_body(self._content, header + reader.record())

    def _read_header(self) -> Reading[str]:
        """Reads through the marker that opens a body, or for as long as the text may be a header."""
        reader, form = self._reader, self._form
        reader.start_record()
        yield from reader.space()
        yield from reader.accept(form.start)
        yield from reader.space()
        yield from reader.run(_WORD)
        yield from reader.space()
        if (yield from reader.accept(*form.inner)):
            yield from reader.until([*form.bodies, form.closer], lambda _: None)
        yield from reader.accept(*form.bodies)
        return reader.record()

    def _is_cut_off(self, header: str) -> bool:
        """Whether the reply ended within a header, which then has markers, and at most a word after each."""
        words = re.split("|".join(map(re.escape, self._form.markers)), header)
        return self._reader.ran_out and len(words) > 1 and all(len(word.split()) <= 1 for word in words)

    def _read_body(self, buffer: TextBuffer, start: str = "") -> Reading[None]:
        """Writes `start` and the rest of the message, on a new line if the buffer has had text."""
        separator = "\n" if buffer.has_text else ""

        def write(text: str) -> None:
            nonlocal separator
            if text:
                buffer.write_all(separator + text)
                separator = ""

        write(start)
        yield from self._reader.until([self._form.closer], write)
        yield from self._reader.accept(self._form.closer)
