"""Reads the request fields whose values are JSON text."""

import json
from collections.abc import Mapping
from typing import Any

from rolltap._wire.errors import converting, invalid

_MAX_JSON_MAP_CHARACTERS = 1 << 20


def read_json_map(values: Mapping[str, str], field: str) -> dict[str, Any]:
    if sum(len(name) + len(value) for name, value in values.items()) > _MAX_JSON_MAP_CHARACTERS:
        raise invalid(field, f"they take more than {_MAX_JSON_MAP_CHARACTERS} characters")
    return {name: read_json(value, f"{field}[{name}]") for name, value in values.items()}


def read_json(text: str, field: str) -> Any:
    with converting(field):
        try:
            return json.loads(text)
        except json.JSONDecodeError as fault:
            raise invalid(field, f"must be JSON text ({fault})") from None
