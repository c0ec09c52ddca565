"""Builds replies and parses them."""

from rolltap._wire.chunks import Delta
from rolltap.router.parsing import ReplyParser
from rolltap.router.parsing.markers import MarkerScanner


def tool(**properties):
    return {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": properties}}}


def hermes(arguments="{}", name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def coder(name="f", **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def chunkings(text):
    return [[text], list(text), *([text[:at], text[at:]] for at in range(1, len(text)))]


def plain(delta):
    return delta.reasoning_content, delta.content, [(call.name, call.arguments) for call in delta.tool_calls]


def before_stop(chunks, stop):
    scanner = MarkerScanner(stop)
    for chunk in chunks:
        text, found, _ = scanner.feed(chunk)
        yield text
        if found:
            return
    yield scanner.flush()


def parse(chunks, reasoning="none", tool_format="none", **options):
    """(reasoning, content, [(name, arguments)]), with one tool on offer unless `tools` says otherwise."""
    parser = ReplyParser(reasoning, tool_format, **{"tools": [tool()], **options})
    return plain(Delta.join([*map(parser.feed, chunks), parser.finish()]))


def parse_every_way(text, *formats, **options):
    whole, *others = (parse(chunks, *formats, **options) for chunks in chunkings(text))
    assert all(other == whole for other in others)
    return whole
