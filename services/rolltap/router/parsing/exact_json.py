"""Strict JSON whose numbers keep the digits that the model wrote."""

import json
from dataclasses import dataclass
from typing import NoReturn

MAX_DEPTH = 64


@dataclass(frozen=True, slots=True)
class Number:
    text: str


def loads(text: str) -> object:
    """Raises ValueError for anything that is not standard JSON."""
    try:
        return json.loads(text, parse_int=Number, parse_float=Number, parse_constant=_refuse)
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None


def dumps(value: object, depth: int = 0) -> str:
    """Writes a value that lies in `depth` containers. Raises ValueError for deep nesting and lone surrogates."""
    if isinstance(value, Number):
        return value.text
    if isinstance(value, dict | list) and depth >= MAX_DEPTH:
        raise ValueError("JSON is nested too deeply")
    if isinstance(value, dict):
        return "{" + ", ".join(f"{dumps(key)}: {dumps(item, depth + 1)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(dumps(item, depth + 1) for item in value) + "]"
    text = json.dumps(value, ensure_ascii=False)
    text.encode()  # raises for a lone surrogate
    return text


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
