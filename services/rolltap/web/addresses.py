"""Reads the parameters in a page's address, and makes links."""

import re
from collections.abc import Collection
from typing import Any
from urllib.parse import urlencode

from aiohttp import web

from rolltap.web.problems import bad_address

MAX_PAGE = 2000


def link(path: str, **parameters: Any) -> str:
    """A parameter of None is left out, and a list is repeated."""
    query = urlencode({name: value for name, value in parameters.items() if value is not None}, True, safe=":")
    return f"{path}?{query}" if query else path


def request_link(request_id: str, shade: str) -> str:
    """The request page keeps its shading in the fragment, since it is also written to files."""
    return link("/request", id=request_id) + ("#" + urlencode({"shade": shade}, safe=":") if shade else "")


class Address:
    def __init__(self, request: web.Request, names: str) -> None:
        """Refuses a parameter that is not among the space-separated `names`."""
        self._path, self._query = request.path, request.query
        if unknown := set(self._query) - set(names.split()):
            raise bad_address(f"{request.path} has no parameter {min(unknown)!r}. It takes: {names or 'none'}.")

    def text(self, name: str) -> str:
        return self._query.get(name, "")

    def required(self, name: str) -> str:
        if not self.text(name):
            raise bad_address(f"{self._path} needs the parameter {name!r}.")
        return self.text(name)

    def every(self, name: str, most: int) -> list[str]:
        values = list(dict.fromkeys(self._query.getall(name, [])))
        if len(values) > most:
            raise bad_address(f"Give {name!r} at most {most} times, not {len(values)}.")
        return values

    def choice(self, name: str, choices: Collection[str], default: str) -> str:
        if (value := self.text(name) or default) not in choices:
            raise bad_address(f"{name!r} must be one of {', '.join(choices)}, not {value!r}.")
        return value

    def integer(self, name: str, low: int = -(2**63), high: int = 2**63 - 1) -> int | None:
        if not (text := self.text(name)):
            return None
        if not (re.fullmatch(r"-?[0-9]{1,19}", text) and low <= int(text) <= high):
            raise bad_address(f"{name!r} must be an integer from {low:,} to {high:,}, not {text!r}.")
        return int(text)

    @property
    def page(self) -> int:
        return self.integer("page", 1, MAX_PAGE) or 1

    def but(self, **changes: Any) -> str:
        """This address with some parameters replaced. It leads to the first page, unless `page` is among them."""
        own = {name: self._query.getall(name) for name in self._query if name != "page"}
        return link(self._path, **(own | changes))
