"""Reads and validates JSON request bodies, and writes JSON responses."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias, TypeVar

import orjson
import pydantic
from aiohttp import web

from rolltap._wire.channels import MAX_REQUEST_BYTES, MIB
from rolltap._wire.errors import RolltapError, error, invalid
from rolltap.serving.rpc.size_limits import check_json_parts

Model = TypeVar("Model", bound="Strict")
Json: TypeAlias = dict[str, Any]


def _fail_fast(schema: Any) -> None:
    """Makes validation stop at a list's first bad item.

    pydantic would otherwise keep an error for every bad item, and there may be millions.
    """
    if isinstance(schema, dict) and schema.get("type") == "list":
        schema["fail_fast"] = True
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        _fail_fast(inner)


class Strict(pydantic.BaseModel):
    """The base of request bodies. It coerces no value and refuses unknown fields.

    A subclass may allow unknown fields if it passes them on to the engine.
    """

    model_config = pydantic.ConfigDict(strict=True, extra="forbid")
    # The fields for which null is an error. For the other known fields, it is the same as leaving them out.
    never_null: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def takes_null(cls, name: str) -> bool:
        known = name in cls.model_fields or cls.model_config["extra"] == "allow"
        return known and name not in cls.never_null

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: pydantic.GetCoreSchemaHandler) -> Any:
        _fail_fast(schema := handler(source))
        return schema


async def read_body(http: web.Request, model: type[Model]) -> Model:
    """Reads and validates the request's JSON body. An empty body counts as {}."""
    try:
        if (http.content_length or 0) > MAX_REQUEST_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, http.content_length or 0)
        check_json_parts(text := await http.read(), "body")
        body = orjson.loads(text.strip() or b"{}")
        orjson.dumps(body)  # refuses deep nesting, well before Python's recursion limit is near
    except web.HTTPRequestEntityTooLarge:
        raise RolltapError(f"the body is over {MAX_REQUEST_BYTES // MIB} MiB", reason="TOO_LARGE") from None
    except (orjson.JSONDecodeError, orjson.JSONEncodeError, web.RequestPayloadError) as fault:
        raise invalid("body", f"must be JSON, nested under 255 deep ({fault})") from None
    if not isinstance(body, dict):
        raise invalid("body", "must be a JSON object")
    return parse(
        model, {name: value for name, value in body.items() if value is not None or not model.takes_null(name)}
    )


def parse(model: type[Model], value: Any, path: str = "") -> Model:
    try:
        return model.model_validate(value)
    except pydantic.ValidationError as failure:
        first = failure.errors(include_input=False)[0]
        # Only the location's first part is used, because later parts may name a union's member and not a field.
        field = ".".join(filter(None, [path, *map(str, first["loc"][:1])])) or "body"
        if first["type"] == "extra_forbidden":
            raise unknown_field(".".join(filter(None, [path, *map(str, first["loc"])]))) from None
        raise invalid(field, first["msg"]) from None


def unknown_field(field: str) -> RolltapError:
    return error("UNKNOWN_FIELD", f"unknown field {field}", field=field)


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    """Returns `body` as JSON. orjson writes -inf as null, so the caller must replace infinities first."""
    return web.Response(body=orjson.dumps(body), status=status, headers=headers, content_type="application/json")
