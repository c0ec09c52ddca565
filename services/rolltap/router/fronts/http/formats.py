"""Reads the objects with which OpenAI's and Anthropic's APIs ask for structured output."""

from typing import Any, Literal

import pydantic

from rolltap._wire.errors import invalid
from rolltap.router.fronts.http.bodies import Json, Strict, parse
from rolltap.router.grammar.constraint import Constraint, any_object, schema_constraint


class _Schema(Strict):
    """The schema is enforced whatever `strict` says. The model sees neither it nor its name or description."""

    schema_: Json | None = pydantic.Field(None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _Format(_Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None  # chat completions nest these fields, and the other APIs do not


def read_format(given: Any, field: str) -> Constraint | None:
    if given is None:
        return None
    if not isinstance(given, dict):
        raise invalid(field, "must be an object")
    form = parse(_Format, given, field)
    if (schema := (form.json_schema or form).schema_) is None:
        if form.type == "json_schema":
            raise invalid(field, 'the type "json_schema" needs a schema')
        return any_object(field) if form.type == "json_object" else None
    if form.type == "text":
        raise invalid(field, 'a schema needs the type "json_schema"')
    return schema_constraint(schema, field)
