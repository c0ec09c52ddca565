"""A request's constraint, and how each of the ways to ask for one is read."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from rolltap._wire.errors import converting, invalid
from rolltap.router.grammar.nodes import Json, Node, Regex, Text, one_of
from rolltap.v1 import generation_pb2

MAX_CHARACTERS = 1 << 20
_MAX_DEPTH = 100  # of a schema's JSON; llguidance's reader stops at 128


class Constraint(NamedTuple):
    node: Node
    field: str  # the request's field that asked for it, for errors
    digest: str  # the same for equal constraints


def from_message(message: generation_pb2.Constraint) -> Constraint | None:
    readers = {"json_schema": schema_constraint, "regex": regex_constraint, "choices": choice_constraint}
    given = [(field.name, [*value] if field.name == "choices" else value) for field, value in message.ListFields()]
    return only(*(readers[name](value, f"constraint.{name}") for name, value in given))


def only(*constraints: Constraint | None) -> Constraint | None:
    given = [each for each in constraints if each]
    if len(given) > 1:
        raise invalid(given[1].field, f"{given[0].field} constrains the text already; set only one of them")
    return given[0] if given else None


def schema_constraint(schema: Any, field: str) -> Constraint:
    """`schema` is a JSON Schema, or its JSON text."""
    with converting(field):
        value = json.loads(_bounded(schema, field)) if isinstance(schema, str) else schema
        if not isinstance(value, Mapping):
            raise ValueError("must be a JSON Schema, which is an object")
        check_depth(value, field)
        return _constraint(Json(value), value, field)


def any_object(field: str) -> Constraint:
    return schema_constraint({"type": "object"}, field)


def regex_constraint(pattern: Any, field: str) -> Constraint:
    if not (isinstance(pattern, str) and pattern):
        raise invalid(field, "must be a regular expression, as a string that is not empty")
    return _constraint(Regex(pattern), pattern, field)


def choice_constraint(choices: Any, field: str) -> Constraint:
    if not (isinstance(choices, list) and choices and all(isinstance(choice, str) for choice in choices)):
        raise invalid(field, "the choices must be a list of one or more strings")
    return _constraint(one_of(map(Text, choices)), choices, field)


def check_depth(schema: Any, field: str) -> None:
    level = [schema]
    for _ in range(_MAX_DEPTH):
        containers = (each.values() if isinstance(each, Mapping) else each for each in level)
        if not (level := [item for each in containers for item in each if isinstance(item, Mapping | list)]):
            return
    raise invalid(field, f"the schema is nested more than {_MAX_DEPTH} deep")


def _constraint(node: Node, source: Any, field: str) -> Constraint:
    with converting(field):
        text = _bounded(json.dumps(source, ensure_ascii=False, allow_nan=False), field)
        return Constraint(node, field, hashlib.sha256(text.encode()).hexdigest())


def _bounded(text: str, field: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise invalid(field, f"has {len(text)} characters; the most is {MAX_CHARACTERS}")
    return text
