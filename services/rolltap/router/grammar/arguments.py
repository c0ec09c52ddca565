"""The grammar of a tool's arguments, from its schema: as JSON, or in a format that marks up each argument."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rolltap._wire.errors import RolltapError, unsupported
from rolltap.router.grammar.nodes import Bare, Json, Maybe, Node, Regex, Text, chain, one_of, one_or_more
from rolltap.router.grammar.schema_parts import alternatives, as_list

MAX_ARGUMENTS = 256  # of a tool whose arguments are marked up; its grammar may grow with their square

_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = rf"(?:[1-9][0-9]{{3}}-(?:{_DAY})|(?:[1-9][0-9](?:0[48]|[2468][048]|[13579][26])|2000)-02-29)"
_TIME = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]{1,9})?(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"[A-Za-z0-9]+(?:[.-][A-Za-z0-9]+)*"
# The string formats that are enforced in bare text. Each pattern has the usual spellings, and not every valid one.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P(?:[0-9]+[YMWD]|(?:[0-9]+D)?T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S))",
    "uuid": r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_+-]+(?:\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "uri": r"[a-z][a-z0-9+.-]*:[!#-;=?-Z_a-z~]+",
}
# Keywords that tie a tool's arguments to each other, or a string to a second schema. Marked-up arguments lack them.
_JOINT = ("allOf", "not", "if", "dependentRequired", "dependentSchemas", "minProperties", "maxProperties")
_ANY_KEY = Regex(r"[A-Za-z_][A-Za-z0-9_]{0,63}")


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Mapping[str, Any]
    strict: bool  # whether a keyword that cannot be enforced is refused; otherwise it is ignored
    field: str

    def as_json(self) -> Node:
        closed = {"additionalProperties": False} if "properties" in self.schema else {}
        return Json({"type": "object", **closed, **self.schema}, lenient=not self.strict)

    def refusal(self, what: str) -> RolltapError:
        return unsupported(self.field, f"{what} cannot be enforced in this model's format for calls")


@dataclass(frozen=True)
class Markup:
    """How a format writes one argument: `before(key, is_text)`, its value, and a closer."""

    before: Callable[[Node, bool], Node]
    closer: str = ""  # after a JSON value
    text_closer: str | None = None  # after a string that stands bare; None if strings are JSON too
    excluded: tuple[str, ...] = ()  # what would end a bare string for the format's parser
    separator: Node = ""
    key: re.Pattern[str] = re.compile(r'[^\s<>"]+(?: [^\s<>"]+)*')  # the keys that the format's parser reads back

    def arguments(self, tool: Tool) -> Node:
        forms = [*alternatives([tool.schema], tool.schema)]
        if tool.strict and (joint := [keyword for each in forms for keyword in _JOINT if keyword in each]):
            raise tool.refusal(joint[0])
        objects = [each for each in forms if isinstance(each.get("properties"), Mapping)]
        if objects:
            return one_of(self._listed(tool, each) for each in objects)
        values = next((each["additionalProperties"] for each in forms if "additionalProperties" in each), False)
        return Maybe(one_or_more(self._argument(tool, _ANY_KEY, values), self.separator)) if values else ""

    def _listed(self, tool: Tool, schema: Mapping[str, Any]) -> Node:
        """The required arguments, and any of the others, in the schema's order."""
        required = [key for key in as_list(schema.get("required")) if isinstance(key, str)]
        properties = {**schema["properties"], **{key: {} for key in required if key not in schema["properties"]}}
        if len(properties) > MAX_ARGUMENTS:
            raise tool.refusal(f"more than {MAX_ARGUMENTS} parameters")
        for key in properties:
            if not self.key.fullmatch(key):
                raise tool.refusal(f"the parameter name {key!r}")
        arguments = [(self._argument(tool, Text(key), value), key in required) for key, value in properties.items()]
        later = [
            chain(self.separator, each) if needed else Maybe(chain(self.separator, each)) for each, needed in arguments
        ]
        if self.separator == "":
            return chain(*later)
        # The first argument has no separator, and any up to the first required one may be the first.
        firsts = next((place for place, (_, needed) in enumerate(arguments, 1) if needed), len(arguments))
        lists = [chain(arguments[place][0], *later[place + 1 :]) for place in range(firsts)]
        return one_of(lists) if required else Maybe(one_of(lists)) if lists else ""

    def _argument(self, tool: Tool, key: Node, schema: Any) -> Node:
        schema = schema if isinstance(schema, Mapping) else {}
        leaves = [each for each in alternatives([schema], tool.schema) if not each.keys() & {"anyOf", "oneOf", "$ref"}]
        if self.text_closer is None or not any(map(_may_be_string, leaves)):
            return self._json(tool, key, schema)
        if tool.strict and any("allOf" in each or "not" in each for each in leaves):
            raise tool.refusal("allOf or not on a string")
        options = [chain(self.before(key, True), text) for each in leaves for text in self._strings(tool, each)]
        others = [other for each in leaves if (other := _without_strings(each)) is not None]
        return one_of([*options, *([self._json(tool, key, {"anyOf": others})] if others else [])])

    def _json(self, tool: Tool, key: Node, schema: Mapping[str, Any]) -> Node:
        """The value's schema may refer to the tool's definitions, so they go along."""
        names = ("$defs", "definitions") if "$ref" in repr(schema) else ()
        shared = {name: tool.schema[name] for name in names if name in tool.schema}
        return chain(self.before(key, False), Json({**shared, **schema}, lenient=not tool.strict), self.closer)

    def _strings(self, tool: Tool, schema: Mapping[str, Any]) -> Iterator[Node]:
        closer = self.text_closer or ""
        if (listed := _listed_values(schema)) is not None:
            yield from (chain(Text(value), closer) for value in listed if isinstance(value, str))
        elif _may_be_string(schema):
            yield Bare(closer, self.excluded, tuple(_patterns(tool, schema)))


def _patterns(tool: Tool, schema: Mapping[str, Any]) -> Iterator[str]:
    if isinstance(pattern := schema.get("pattern"), str):
        # A schema's pattern may match anywhere in the string, unless it is anchored.
        start, end = "" if pattern.startswith("^") else ".*", "" if pattern.endswith("$") else ".*"
        yield pattern if "|" in pattern else start + pattern + end
    if "minLength" in schema or "maxLength" in schema:
        yield rf"[\s\S]{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"
    if (name := str(schema.get("format", ""))) in _FORMATS:
        yield _FORMATS[name]
    elif name and tool.strict:
        raise tool.refusal(f"the format {name!r}")


def _listed_values(schema: Mapping[str, Any]) -> list[object] | None:
    return [schema["const"]] if "const" in schema else as_list(schema["enum"]) if "enum" in schema else None


def _may_be_string(schema: Mapping[str, Any]) -> bool:
    if (listed := _listed_values(schema)) is not None:
        return any(isinstance(value, str) for value in listed)
    return "string" in as_list(schema.get("type", "string" if "allOf" not in schema else None))


def _without_strings(schema: Mapping[str, Any]) -> Mapping[str, Any] | None:
    if (listed := _listed_values(schema)) is not None:
        return {"enum": others} if (others := [value for value in listed if not isinstance(value, str)]) else None
    if "type" not in schema:
        return None if "allOf" in schema else {**schema, "type": ["number", "boolean", "null", "array", "object"]}
    return (
        {**schema, "type": types} if (types := [name for name in as_list(schema["type"]) if name != "string"]) else None
    )
