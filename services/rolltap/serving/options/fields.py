"""Refuses each request field that a worker has not declared, so that a field which an engine forgets is never dropped.

Every engine adapter and worker backend declares the paths of the fields that it reads, such as "sampling.top_k", and
they travel in `Capabilities.fields`. An engine may still refuse some values of a field that it declares.
"""

from collections.abc import Iterator

from rolltap._wire.errors import unsupported
from rolltap.v1.generation_pb2 import GenerateRequest
from rolltap.v1.worker_pb2 import Capabilities

# The router applies these itself, whatever the engine. `engine_options` and `constraint` are checked elsewhere.
ROUTER_FIELDS = frozenset(
    {
        "model",
        "prompts",
        "n",
        "seeds",
        "idempotency_key",
        "engine_options",
        "constraint",
        "labels",
        "weight_version",
        "sampling.stop",
        "capture.fraction",
        "capture.allow_recompute",
    }
)

_OPTIONS = [field for field in GenerateRequest.DESCRIPTOR.fields if field.name not in ROUTER_FIELDS]


def field_paths(*names: str, **parts: str) -> frozenset[str]:
    """`field_paths("stream", sampling="top_k top_p")` is {"stream", "sampling.top_k", "sampling.top_p"}."""
    return frozenset(names).union(f"{part}.{name}" for part, inner in parts.items() for name in inner.split())


def check_honoured(request: object, capabilities: Capabilities) -> None:
    """Refuses, by name, the first field that `request` sets and that the worker has not declared.

    `request` has GenerateRequest's options as attributes, as the router's Request and a Submission do.
    """
    declared = capabilities.fields[:]
    for path in _set_paths(request):
        if path not in declared and path not in ROUTER_FIELDS:
            raise unsupported(path, "the worker's engine does not support this field")


def _set_paths(request: object) -> Iterator[str]:
    """A switch that is set to false asks for nothing, so it does not count."""
    for option in _OPTIONS:
        value = getattr(request, option.name)
        if hasattr(value, "ListFields"):
            yield from (f"{option.name}.{field.name}" for field, inner in value.ListFields() if inner is not False)
        elif value:
            yield option.name
