"""Anthropic's error body, which is also the error event of a stream."""

from rolltap._wire.errors import RolltapError, is_context_full
from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.errors import openai_error

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def anthropic_error(failure: RolltapError, status: int) -> Json:
    """It keeps the `param` and `code` of OpenAI's body, since Anthropic's has no place for the field or the reason."""
    details = openai_error(failure, status)["error"]
    details["type"] = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    if is_context_full(failure):  # Anthropic's words, which its agents look for before they compact their history
        tokens, limit = failure.metadata.get("tokens"), failure.metadata["context_length"]
        counts = f": {tokens} tokens > {int(limit) - 1} maximum" if tokens else ""  # a reply takes at least one token
        details["message"] = f"prompt is too long{counts}. {details['message']}"
    if failure.field == "thread":  # the SDK's tool runner asks for a thread, and goes on without one if it gets this
        details["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": details}
