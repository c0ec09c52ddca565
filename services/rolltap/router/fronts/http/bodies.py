"""Reads and validates JSON request bodies, and writes JSON responses."""

import asyncio
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar, TypeAlias, TypeVar

import orjson
import pydantic
from aiohttp import web

from rolltap._wire.channels import MAX_REQUEST_BYTES, MIB
from rolltap._wire.errors import RolltapError, error, invalid
from rolltap._wire.ids import new_id
from rolltap.router.fronts.http.token_lists import find_token_lists
from rolltap.serving.process.call_memory import call_account
from rolltap.serving.rpc.size_limits import check_json_parts, count_bytes

Model = TypeVar("Model", bound="Strict")
T = TypeVar("T")
Json: TypeAlias = dict[str, Any]

# Bodies over this size take turns on one thread, so that only one at a time has its parser's temporary objects.
_LARGE_BYTES = MIB
_PARSER = ThreadPoolExecutor(1, "bodies")
# A body's memory as a multiple of its size: until it is parsed, and from then on.
_PARSING_COPIES, _PARSED_COPIES = 5, 3
# A body of unknown size may grow to this before memory is reserved for the largest. A caller that takes over
# STALL_SECONDS to send this much counts as stalled.
_STEP_BYTES = 256 * 1024
_MAX_DEPTH = 255  # orjson's limit for writing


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
    # The field, if any, that holds prompts as `TokenList`s.
    token_field: ClassVar[str | None] = None

    @classmethod
    def takes_null(cls, name: str) -> bool:
        known = name in cls.model_fields or cls.model_config["extra"] == "allow"
        return known and name not in cls.never_null

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: pydantic.GetCoreSchemaHandler) -> Any:
        _fail_fast(schema := handler(source))
        return schema


async def read_body(http: web.Request, model: type[Model]) -> Model:
    """Reads and validates the request's JSON body, once the memory budget has room. An empty body counts as {}."""
    account, pieces = call_account.get(), await _receive(http)
    size = sum(map(len, pieces))
    body = await converted(partial(_validated, model, pieces))
    account.release(max(account.nbytes - _PARSED_COPIES * size, 0))
    return body


async def converted(convert: Callable[[], T]) -> T:
    """Runs work whose time grows with the request's body. If that holds much memory, the work runs on a thread."""
    if call_account.get().nbytes <= _PARSED_COPIES * _LARGE_BYTES:
        return convert()
    return await asyncio.get_running_loop().run_in_executor(_PARSER, convert)


async def _receive(http: web.Request) -> list[bytes]:
    account, pieces, size, noted = call_account.get(), [], 0, 0
    expected = http.content_length or 0
    _check_size(expected)
    await account.reserve(_PARSING_COPIES * expected)
    try:
        account.stalled_since = time.monotonic()
        async for piece in http.content.iter_any():
            pieces.append(piece)
            _check_size(size := size + len(piece))
            if size > max(expected, _STEP_BYTES):  # it is compressed, or came without a length
                account.stalled_since, expected = None, MAX_REQUEST_BYTES
                account.release(account.nbytes)
                await account.reserve(_PARSING_COPIES * expected)
            if account.stalled_since is None or size > noted + _STEP_BYTES:
                account.stalled_since, noted = time.monotonic(), size
    except web.RequestPayloadError as fault:
        raise _not_json(fault) from None
    finally:
        account.stalled_since = None
    return pieces


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise RolltapError(f"the body is over {MAX_REQUEST_BYTES // MIB} MiB", reason="TOO_LARGE")


def _validated(model: type[Model], pieces: list[bytes]) -> Model:
    text = b"".join(pieces)
    pieces.clear()
    body = (_with_token_arrays(text, model.token_field) if model.token_field else None) or _loads(text)
    return parse(
        model, {name: value for name, value in body.items() if value is not None or not model.takes_null(name)}
    )


def _with_token_arrays(text: bytes, name: str) -> Json | None:
    """Parses a large body whose field `name` holds token ids. Returns None for any other body."""
    if len(text) <= _LARGE_BYTES or not (found := find_token_lists(text, name)):
        return None
    (place, arrays), mark = found, new_id()
    body = _loads(b'%b"%b"%b' % (text[: place.start], mark.encode(), text[place.stop :]))
    return body | {name: arrays} if body.get(name) == mark else None


def _loads(text: bytes) -> Json:
    check_json_parts(text, "body")
    try:
        body = orjson.loads(text.strip() or b"{}")
        if count_bytes(text, b"[{") >= _MAX_DEPTH:
            orjson.dumps(body)  # refuses deep nesting, well before Python's recursion limit is near
    except (orjson.JSONDecodeError, orjson.JSONEncodeError) as fault:
        raise _not_json(fault) from None
    if not isinstance(body, dict):
        raise invalid("body", "must be a JSON object")
    return body


def _not_json(fault: Exception) -> RolltapError:
    return invalid("body", f"must be JSON, nested under {_MAX_DEPTH} deep ({fault})")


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
    """Returns a small `body` as JSON. For one that may be large, use `sending.send_json`."""
    return web.Response(body=orjson.dumps(body), status=status, headers=headers, content_type="application/json")
