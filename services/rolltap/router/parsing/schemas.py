"""Converts tool arguments to their schema's types, for formats that write every value as bare text."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from rolltap.router.grammar.schema_parts import alternatives, as_list, find
from rolltap.router.parsing import exact_json
from rolltap.router.parsing.literals import CONSTANTS, PYTHON

_TYPE_NAMES: Mapping[type, str] = {
    bool: "boolean",
    type(None): "null",
    exact_json.Number: "number",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


class _Allowed(NamedTuple):
    types: set[str]
    strings: set[str]  # those that an `enum` or a `const` lists


class ToolSchemas:
    """The parameter schemas of a request's tools. Any part of a schema with an unexpected shape is ignored."""

    def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
        self._parameters = {
            name: find(tool, "function", "parameters")
            for tool in tools
            if isinstance(name := find(tool, "function", "name"), str)
        }
        self._allowed: dict[tuple[str, str], _Allowed] = {}

    def convert(self, tool: str, parameter: str, text: str) -> object:
        """Returns the value that `text` spells, if the parameter's schema allows its type. Otherwise the text."""
        if (tool, parameter) not in self._allowed:
            self._allowed[tool, parameter] = _allowed(self._parameters.get(tool), parameter)
        types, strings = self._allowed[tool, parameter]
        if text in strings or types <= {"string"}:
            return text
        try:
            value = _spelled(text)
            exact_json.dumps(value, depth=1)
            fits = _TYPE_NAMES.get(type(value)) in types or ("integer" in types and _is_integer(value))
        except (ValueError, ArithmeticError):
            return text
        return value if fits else text


def _spelled(text: str) -> object:
    if (word := text.strip().lower()) in CONSTANTS:
        return CONSTANTS[word]
    try:
        return exact_json.loads(text)
    except ValueError:
        if not word.startswith(("[", "{")):
            raise
        return PYTHON.parse(text)


def _allowed(root: object, parameter: str) -> _Allowed:
    objects = list(alternatives([root], root))
    named = [schema for each in objects if (schema := find(each, "properties", parameter)) is not None]
    allowed = _Allowed(set(), set())
    for schema in alternatives(named or [each.get("additionalProperties") for each in objects], root):
        allowed.types.update(name for name in as_list(schema.get("type")) if isinstance(name, str))
        if schema.get("nullable") is True:
            allowed.types.add("null")
        for value in [schema["const"]] if "const" in schema else as_list(schema.get("enum", [])):
            if isinstance(value, str):
                allowed.strings.add(value)
            elif type(value) in _TYPE_NAMES:
                allowed.types.add(_TYPE_NAMES[type(value)])
    return allowed


def _is_integer(value: object) -> bool:
    return isinstance(value, exact_json.Number) and (number := Decimal(value.text)) == number.to_integral_value()
