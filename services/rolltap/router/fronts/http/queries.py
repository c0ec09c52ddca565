"""Reads the options that a route takes in its query string."""

from typing import TypeVar, get_origin

import pydantic
from aiohttp import web

from rolltap._wire.errors import invalid
from rolltap.router.fronts.http.bodies import Strict, parse, read_body


class Query(Strict):
    """A query's values are all text, so these are coerced. Unknown names are still refused."""

    model_config = pydantic.ConfigDict(strict=False)


class _AnyBody(Strict):
    model_config = pydantic.ConfigDict(extra="allow")


Options = TypeVar("Options", bound=Query)


async def read_query(http: web.Request, model: type[Options]) -> Options:
    """A name that is repeated fills a list. Some clients send the same options as a JSON body, which counts too."""
    given = dict((await read_body(http, _AnyBody)).model_extra or {})
    for name in set(http.query):
        values, field = http.query.getall(name), model.model_fields.get(name)
        is_list = field is not None and get_origin(field.annotation) is list
        if name in given or (len(values) > 1 and not is_list):
            raise invalid(name[:64], "it is given twice")
        given[name] = values if is_list else values[0]
    return parse(model, given)
