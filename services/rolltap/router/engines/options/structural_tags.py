"""Writes one phase of a grammar as an option of a stock server, which applies it with its own grammar library.

A lone schema, regex or list of choices has an option that any such library takes. The rest needs a structural tag of
xgrammar, which is the default in both engines.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from rolltap.router.grammar.nodes import Bare, Chain, Json, Maybe, Node, OneOf, Regex, Text

_MAX_WHITESPACE = 16


class UnenforcedError(Exception):
    """xgrammar would ignore this part of a schema."""


def engine_option(node: Node) -> dict[str, Any]:
    match node:
        case Regex(pattern):
            return {"regex": pattern}
        case Json():
            return {"json_schema": _schema(node)}
        case OneOf(options) if choices := [each.text for each in options if isinstance(each, Text)]:
            if len(choices) == len(options):
                return {"guided_choice": choices}
    return {"structural_tag": {"type": "structural_tag", "format": _format(node)}}


def _format(node: Node) -> dict[str, Any]:
    match node:
        case str(text) | Text(text):
            return {"type": "const_string", "value": text}
        case Regex(pattern):
            return {"type": "regex", "pattern": pattern}
        case Json():
            return {"type": "json_schema", "json_schema": _schema(node), "max_whitespace_cnt": _MAX_WHITESPACE}
        case Chain(parts):
            return {"type": "sequence", "elements": [*map(_format, parts or [""])]}
        case OneOf(options):
            return {"type": "or", "elements": [*map(_format, options)]}
        case Maybe(part, repeats):
            return {"type": "star" if repeats else "optional", "content": _format(part)}
    assert isinstance(node, Bare)
    if len(node.patterns) > 1:
        raise UnenforcedError("more than one of a string's pattern, format and length")
    content = _format(Regex(node.patterns[0])) if node.patterns else {"type": "any_text", "excludes": node.excluded}
    return {"type": "tag", "begin": "", "content": content, "end": node.closer}


def _schema(node: Json) -> Mapping[str, Any]:
    if not node.lenient and (keyword := next(_ignored(node.schema), None)):
        raise UnenforcedError(keyword)
    return node.schema


def _ignored(schema: Any) -> Iterator[str]:
    """Yields the keywords that llguidance enforces and xgrammar 0.2 does not, or not in this combination."""
    if isinstance(schema, list):
        yield from (keyword for each in schema for keyword in _ignored(each))
    if not isinstance(schema, Mapping):
        return
    yield from (name for name in ("multipleOf", "patternProperties", "propertyNames") if name in schema)
    if len(schema.get("allOf", ())) > 1:
        yield "allOf"
    if schema.keys() & {"pattern", "format"} and schema.keys() & {"minLength", "maxLength"}:
        yield "a length beside a pattern or format"
    for name in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
        yield from _ignored(schema.get(name))
    for name in ("properties", "$defs", "definitions"):
        if isinstance(named := schema.get(name), Mapping):
            yield from _ignored([*named.values()])
