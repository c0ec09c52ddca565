"""The routes of Anthropic's dialect."""

from collections.abc import Mapping

from rolltap.router.fronts.http.anthropic.errors import anthropic_error
from rolltap.router.fronts.http.anthropic.messages import count_tokens, create_message
from rolltap.router.fronts.http.dialect import Dialect, Route, bearer_token
from rolltap.serving.auth.access import Role


def _find_token(headers: Mapping[str, str]) -> str | None:
    """A bearer token wins, because a client that is given one may also send the API key of its environment."""
    return bearer_token(headers) or headers.get("X-Api-Key")


ANTHROPIC = Dialect(
    "Anthropic",
    [
        Route("POST", f"{prefix}{path}", Role.CLIENT, handler, anthropic_error)
        for prefix in ("", "/sessions/{session}")
        for path, handler in (("/v1/messages", create_message), ("/v1/messages/count_tokens", count_tokens))
    ],
    _find_token,
)
