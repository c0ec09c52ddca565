"""Converts tool arguments to their schema's types, for formats that write every value as bare text."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from rolltap.router.parsing import exact_json

# Matched in any case: chat templates print earlier calls with Python's True and None, so models write those too.
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_TYPE_NAMES: Mapping[type, str] = {
    bool: "boolean",
    type(None): "null",
    exact_json.Number: "number",
    list: "array",
    dict: "object",
}


class ToolSchemas:
    """The parameter schemas of a request's tools. Any part of a schema with an unexpected shape is ignored."""

    def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
        self._parameters = {
            name: _get(tool, "function", "parameters")
            for tool in tools
            if isinstance(name := _get(tool, "function", "name"), str)
        }
        self._types: dict[tuple[str, str], set[str]] = {}

    def convert(self, tool: str, parameter: str, text: str) -> object:
        """Returns `text` parsed as JSON, if the parameter's schema allows that type. Otherwise returns the text."""
        if (tool, parameter) not in self._types:
            root = self._parameters.get(tool)
            self._types[tool, parameter] = _allowed_types(_get(root, "properties", parameter), root)
        types = self._types[tool, parameter]
        word = text.strip().lower()
        try:
            value = _CONSTANTS[word] if word in _CONSTANTS else exact_json.loads(text)
            exact_json.dumps(value, depth=1)
            fits = _TYPE_NAMES.get(type(value)) in types or ("integer" in types and _is_integer(value))
        except (ValueError, ArithmeticError):
            return text
        return value if fits else text


def _allowed_types(schema: object, root: object) -> set[str]:
    types: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        types.update(name for name in _as_list(schema.get("type")) if isinstance(name, str))
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _as_list(schema.get(keyword))
        if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
            pending.append(_get(root, *reference.split("/")[1:]))
    return types


def _is_integer(value: object) -> bool:
    return isinstance(value, exact_json.Number) and (number := Decimal(value.text)) == number.to_integral_value()


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _get(value: object, *path: str) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
