"""Translates between the engines' options for constrained output. The common form is vLLM's `structured_outputs`."""

import re
from typing import Any

import orjson

from rolltap._wire.errors import invalid, unsupported

# The key of `structured_outputs` that each single option stands for.
_KEYS = {
    **{"json_schema": "json", "regex": "regex", "ebnf": "grammar", "structural_tag": "structural_tag"},
    **{f"guided_{key}": key for key in ("json", "regex", "choice", "grammar", "whitespace_pattern")},
}
_SGLANG_NAMES = {"json": "json_schema", "regex": "regex", "grammar": "ebnf", "structural_tag": "structural_tag"}
_REGEX_SYNTAX = re.compile(r"[\\.^$*+?()\[\]{}|]")

NAMES = frozenset({*_KEYS, "structured_outputs"})


def structured_outputs(name: str, value: Any, field: str) -> dict[str, Any]:
    """The common form of the option `name`, without the keys that ask for nothing."""
    given = value if name == "structured_outputs" else {_KEYS[name]: value}
    if not isinstance(given, dict):
        raise invalid(field, "must be a JSON object")
    return {key: each for key, each in given.items() if each is not None and each is not False and each != ""}


def for_sglang(key: str, value: Any, field: str) -> tuple[str, str]:
    """SGLang's name and value for one key of `structured_outputs`."""
    if key == "json_object":
        return "json_schema", '{"type": "object"}'
    if key == "choice":
        if not (isinstance(value, list) and value and all(isinstance(choice, str) for choice in value)):
            raise invalid(field, "the choices must be a list of one or more strings")
        return "regex", "({})".format("|".join(_REGEX_SYNTAX.sub(r"\\\g<0>", choice) for choice in value))
    if key not in _SGLANG_NAMES:
        raise unsupported(field, f"SGLang has no option for {key}")
    return _SGLANG_NAMES[key], as_text(key, value, field)


def as_text(key: str, value: Any, field: str) -> str:
    """Both engines take a schema or a structural tag as JSON text."""
    if isinstance(value, dict) and key in ("json", "structural_tag"):
        return orjson.dumps(value).decode()
    if not isinstance(value, str):
        raise invalid(field, "must be a string")
    return value
