"""A dialect is one HTTP API that the router speaks, such as OpenAI's: its routes, and where its clients put the token.

To add a dialect, give it a package beside `openai/` that defines a `Dialect`, and list that in `server.DIALECTS`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from aiohttp.typedefs import Handler

from rolltap.router.fronts.http.errors import ErrorShape
from rolltap.serving.auth.access import Role


@dataclass(frozen=True)
class Route:
    method: str  # a GET route also answers HEAD
    path: str  # a segment such as "{session}" matches any text, which the handler reads from `match_info`
    role: Role  # the guard checks the caller's token against this before the handler runs
    handler: Handler  # raises RolltapError to refuse a request
    error_shape: ErrorShape  # for the guard's refusals, and for whatever the handler raises
    open_ended: bool = False  # whether the last segment, such as "{name}", also matches text with slashes


def bearer_token(headers: Mapping[str, str]) -> str | None:
    """Returns the token in `Authorization: Bearer TOKEN`, or None if there is no such header."""
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else None


@dataclass(frozen=True)
class Dialect:
    name: str
    routes: Sequence[Route]
    find_token: Callable[[Mapping[str, str]], str | None] = bearer_token  # takes the request's headers
