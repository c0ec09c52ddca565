"""Writes into a query's text the parameters that a server would not take as they are.

A server accepts no HTTP parameter over 128 KiB, and ClickHouse 25.8 rounds about one float in a hundred wrongly there.
"""

import re
from typing import Any

from clickhouse_connect.driver.binding import bind_query
from clickhouse_connect.driver.client import Client

from rolltap._wire.channels import MIB
from rolltap._wire.errors import invalid
from rolltap.telemetry.clickhouse.statements import literal

# The most bytes of a query with its parameters written in. A MiB of one-digit numbers takes 9 MiB.
MAX_TEXT_BYTES = 32 * MIB
# What may stay as HTTP parameters. A server also limits their number, to 1,000, and the URL, to 1 MiB.
_MAX_SENT_BYTES, _MAX_SENT_COUNT = 64 * 1024, 500

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|`(?:[^`\\]|\\.)*+`"""
# Quoted text is matched too, so that a placeholder inside it is passed over. ClickHouse's spelling has no comments.
_PLACEHOLDER = re.compile(rf"{_QUOTED}|\{{(?P<name>\w+):(?P<type>(?:{_QUOTED}|[^}}'`])++)\}}", re.DOTALL)
_PLAIN_NAME = re.compile(r"\w+", re.ASCII)


def bound(client: Client, text: str, parameters: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the text and the parameters to send. `text` must be ClickHouse's own spelling of the query."""
    _check_placeholders(text, parameters)
    encoded = bind_query(text, parameters, client.server_tz)[1]
    values = {name: encoded[f"param_{name}"] for name in parameters if f"param_{name}" in encoded}
    places = [place for place in _PLACEHOLDER.finditer(text) if place["name"]]
    types = {place["name"]: place["type"].strip() for place in places}

    floats = (name for name, value in parameters.items() if "Float" in types[name] and _has_float(value))
    quoted, size = {name: _quote_each(parameters[name]) for name in floats}, 0
    for count, name in enumerate(sorted(values.keys() - quoted, key=lambda name: len(values[name])), 1):
        size += len(values[name].encode())
        if (size > _MAX_SENT_BYTES or count > _MAX_SENT_COUNT) and types[name] != "Identifier":
            quoted[name] = _quote(parameters[name], values[name])
    if len(text) + sum(len(quoted.get(place["name"], "")) for place in places) > MAX_TEXT_BYTES:
        problem = f"come to over {MAX_TEXT_BYTES} bytes where the query uses them; name a large one once, with WITH"
        raise invalid("parameters", problem)

    def written(place: re.Match[str]) -> str:
        return f"CAST({quoted[place['name']]}, {literal(place['type'])})" if place["name"] in quoted else place[0]

    return _PLACEHOLDER.sub(written, text), {name: value for name, value in parameters.items() if name not in quoted}


def _quote(value: Any, encoded: str) -> str:
    """A literal that CAST turns into the value. `encoded` is the driver's text for it, in which strings are escaped."""
    return "NULL" if value is None else literal(value if isinstance(value, str | bytes) else encoded)


def _has_float(value: Any) -> bool:
    return any(map(_has_float, value)) if isinstance(value, list) else isinstance(value, float)


def _quote_each(value: Any) -> str:
    """A literal with a string for each number. CAST reads those exactly, given `precise_float_parsing`."""
    return f"[{','.join(map(_quote_each, value))}]" if isinstance(value, list) else _quote(value, repr(value))


def _check_placeholders(text: str, parameters: dict[str, Any]) -> None:
    """Refuses a parameter that has no placeholder, because the driver would then paste values in with `%`."""
    for name in parameters:
        if not _PLAIN_NAME.fullmatch(name):
            raise invalid("parameters", f"{name!r} is not a name of letters, digits and _")
    placed = {place["name"] for place in _PLACEHOLDER.finditer(text)}
    try:
        is_bound = bool(bind_query(text, dict.fromkeys(parameters, ""))[1])
    except (KeyError, TypeError, ValueError):
        is_bound = False
    for name in parameters:
        if not is_bound or name not in placed:
            raise invalid("parameters", f"the query has no placeholder {{{name}:Type}}")
