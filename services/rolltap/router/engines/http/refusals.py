"""Refusals of what a stock server cannot do exactly. Each points to the backend that runs the same engine and can."""

from rolltap._wire.errors import RolltapError, unsupported
from rolltap.router.request import Request


def needs_backend(kind: str, field: str, problem: str) -> RolltapError:
    """`kind` is the adapter's kind, which is also the name of the backend."""
    return unsupported(field, f"{problem}. `rolltap worker --backend {kind}` has no such limit")


def check_stock_limits(kind: str, request: Request) -> None:
    """Refuses what no stock server can honour."""
    if request.scoring:
        raise needs_backend(kind, "items", "a stock server cannot score")
    if request.capture is not None:
        raise needs_backend(kind, "capture", "a stock server cannot capture activations; set allow_recompute")
    for name in ("frequency_penalty", "presence_penalty"):
        if request.resumed_tokens and getattr(request.sampling, name):
            raise needs_backend(
                kind, f"sampling.{name}", "a stock server cannot count the tokens of an earlier attempt"
            )
