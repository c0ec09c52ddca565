"""Refusals of what a stock server cannot do exactly. Each points to the backend that runs the same engine and can."""

from rolltap._wire.errors import RolltapError, unsupported
from rolltap._wire.output_arrays import wants_pass_arrays
from rolltap.router.request import Request
from rolltap.serving.options.validation import temperature_of


def needs_backend(kind: str, field: str, problem: str) -> RolltapError:
    """`kind` is the adapter's kind, which is also the name of the backend."""
    return unsupported(field, f"{problem}. `rolltap worker --backend {kind}` has no such limit")


def check_stock_limits(kind: str, request: Request) -> None:
    """Refuses what no stock server can honour."""
    if request.scoring:
        if temperature_of(request.sampling) not in (0, 1):
            raise needs_backend(kind, "temperature", "a stock server scores only at temperature 1")
        if wants_pass_arrays(request.outputs):
            name = "routed_experts" if request.outputs.routed_experts else "indexer_topk"
            raise needs_backend(kind, f"outputs.{name}", "a stock server returns these rows only when it samples")
    if request.outputs.readouts:
        raise needs_backend(kind, "outputs.readouts", "a stock server cannot compute readouts")
    if request.edits:
        raise needs_backend(kind, "edits", "a stock server cannot edit a forward pass")
    if request.capture is not None:
        raise needs_backend(kind, "capture", "a stock server cannot capture activations; set allow_recompute")
    for name in ("frequency_penalty", "presence_penalty"):
        if request.resumed_tokens and getattr(request.sampling, name):
            raise needs_backend(
                kind, f"sampling.{name}", "a stock server cannot count the tokens of an earlier attempt"
            )
