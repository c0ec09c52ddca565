"""Bodies, errors and event streams."""

import functools
import logging
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any, ClassVar, TypeAlias, TypeVar

import grpc
import orjson
import pydantic
from aiohttp import web

from rolltap._wire.channels import MAX_REQUEST_BYTES, MIB
from rolltap._wire.errors import RolltapError, error, invalid, to_status
from rolltap.serving.rpc.size_limits import check_json_parts

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound="Strict")
Json: TypeAlias = dict[str, Any]
Handler: TypeAlias = Callable[[web.Request], Awaitable[web.StreamResponse]]
# The body that a route's clients expect for a failure and its status.
ErrorShape: TypeAlias = Callable[[RolltapError, int], Json]

_Code = grpc.StatusCode
_STATUS_BY_CODE = {
    _Code.INVALID_ARGUMENT: 400,
    _Code.UNAUTHENTICATED: 401,
    _Code.PERMISSION_DENIED: 403,
    _Code.NOT_FOUND: 404,
    _Code.FAILED_PRECONDITION: 409,
    _Code.ABORTED: 409,
    _Code.RESOURCE_EXHAUSTED: 429,
    _Code.UNAVAILABLE: 503,
    _Code.DEADLINE_EXCEEDED: 504,
}
_STATUS_BY_REASON = {"HISTORY_DIVERGED": 400, "TOO_LARGE": 413, "WORKER_LOST": 502, "BAD_WORKER_REPLY": 502}


def _fail_fast(schema: Any) -> None:
    """Stops every list at its first bad item. pydantic would keep an error for each of millions."""
    if isinstance(schema, dict) and schema.get("type") == "list":
        schema["fail_fast"] = True
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        _fail_fast(inner)


class Strict(pydantic.BaseModel):
    """No value is coerced. A subclass may allow extra fields, if it passes them on."""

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
    """An empty body is {}."""
    try:
        if (http.content_length or 0) > MAX_REQUEST_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, http.content_length or 0)
        check_json_parts(text := await http.read(), "body")
        body = orjson.loads(text.strip() or b"{}")
        orjson.dumps(body)  # its limit on nesting is well within Python's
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
        # After the field's name, a location may name the member of a union that was tried.
        field = ".".join(filter(None, [path, *map(str, first["loc"][:1])])) or "body"
        if first["type"] == "extra_forbidden":
            raise unknown_field(".".join(filter(None, [path, *map(str, first["loc"])]))) from None
        raise invalid(field, first["msg"]) from None


def unknown_field(field: str) -> RolltapError:
    return error("UNKNOWN_FIELD", f"unknown field {field}", field=field)


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    """orjson writes -inf as null, so put something else in its place first."""
    return web.Response(body=orjson.dumps(body), status=status, headers=headers, content_type="application/json")


def message_of(failure: RolltapError) -> str:
    """Cut to length, as over gRPC."""
    return str(to_status(failure).message)


def openai_error(failure: RolltapError, status: int) -> Json:
    return _typed_error(failure, status, param=failure.field, code=failure.reason)


def sglang_error(failure: RolltapError, status: int) -> Json:
    return _typed_error(failure, status, code=status)


def miles_error(failure: RolltapError, status: int) -> Json:
    return {"error": message_of(failure)}


def error_response(raised: Exception, shape: ErrorShape) -> web.Response:
    failure, status = _explain(raised)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    if failure.retry_after is not None:
        headers["Retry-After"] = str(math.ceil(failure.retry_after))
    return json_response(shape(failure, status), status, headers)


def errors_as(shape: ErrorShape) -> Callable[[Handler], Handler]:
    """Under a session, every route's callers were written for Miles, so they get its shape."""

    def decorate(handler: Handler) -> Handler:
        @functools.wraps(handler)
        async def handle(http: web.Request) -> web.StreamResponse:
            try:
                return await handler(http)
            except Exception as raised:
                return error_response(raised, miles_error if "session" in http.match_info else shape)

        return handle

    return decorate


async def send_events(
    http: web.Request, events: AsyncGenerator[list[Json], None], shape: ErrorShape, *, named: bool = False
) -> web.StreamResponse:
    """Server-sent events. Each list is one write. A failure before the first keeps its HTTP status.

    A later failure is a last event. With `named`, an event's "type" is its name, and no [DONE] follows.
    """

    def encode(batch: list[Json]) -> bytes:
        names = (f"event: {event['type']}\n".encode() if named else b"" for event in batch)
        return b"".join(b"%bdata: %b\n\n" % (name, orjson.dumps(e)) for name, e in zip(names, batch, strict=True))

    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    )
    async with aclosing(events):
        first = encode(await anext(events, []))
        with suppress(ConnectionError):  # the caller has gone, and closing the events cancels its rollouts
            await response.prepare(http)
            await response.write(first)
            try:
                async for batch in events:
                    await response.write(encode(batch))
            except ConnectionError:
                raise
            except Exception as raised:
                await response.write(encode([shape(*_explain(raised))]))
            await response.write_eof(b"" if named else b"data: [DONE]\n\n")
    return response


def _typed_error(failure: RolltapError, status: int, **details: object) -> Json:
    kind = "invalid_request_error" if status < 500 and status != 429 else "server_error"
    return {"error": {"message": message_of(failure), "type": kind, **details}}


def _explain(raised: Exception) -> tuple[RolltapError, int]:
    if not isinstance(raised, RolltapError):
        log.error("an HTTP request failed", exc_info=raised)
        raised = error("INTERNAL", f"the request failed with {type(raised).__name__}; see the router's log")
    return raised, _STATUS_BY_REASON.get(raised.reason) or _STATUS_BY_CODE.get(raised.code, 500)
