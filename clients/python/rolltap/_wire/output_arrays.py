"""The arrays that a rollout can have, and the schema of those that one request asks for.

Code that checks, frames, cuts, joins, pads or stores arrays loops over `ARRAYS` or over a request's schema. To add an
array, give it a tensor field in RolloutChunk and in GetSamplesResponse, an entry in `ARRAYS`, and an attribute in the
client's Rollout, Sample and Batch. Then have each engine that can produce the array do so.

Readouts are named by callers, so they are not in `ARRAYS`. Each is an array called "readout/NAME", which travels in
its message's `readouts` map. `kind_of` takes the name of any array.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rolltap._wire.tensors import Array, Shape, from_tensor
from rolltap.v1.generation_pb2 import SAMPLING_MASK_MODE_SELECTED, SAMPLING_MASK_MODE_SUPPORT, Outputs
from rolltap.v1.worker_pb2 import DescribeResponse


class Axis(Enum):
    """What each row of an array belongs to."""

    PROMPT = auto()  # a prompt token
    OUTPUT = auto()  # an output token
    SURVIVOR = auto()  # a token that survived the sampling filters; mask_sizes counts them for each output token
    PASS = auto()  # a position that a forward pass consumed


@dataclass(frozen=True, slots=True)
class ArrayKind:
    """What is true of an array in every request."""

    dtype: np.dtype[Any]
    axis: Axis
    # Whether a request with these outputs gets the array from its worker.
    is_asked_for: Callable[[Outputs], bool]
    # The shape of one row, for a request on a worker.
    row_shape: Callable[[Outputs, DescribeResponse], Shape] = lambda outputs, worker: ()
    # The value where there is no data: for a sample's tokens that were not sampled, and for padding.
    filler: float = 0
    # Whether the telemetry service stores it as a series under its own name. Token ids and logprobs go in the record.
    stored: bool = False
    # Whether a session can keep it. If not, sessions refuse it, and GetSamplesResponse, Sample and Batch lack it.
    in_samples: bool = True


def wants_mask(outputs: Outputs) -> bool:
    return outputs.sampling_mask in (SAMPLING_MASK_MODE_SELECTED, SAMPLING_MASK_MODE_SUPPORT)


def chosen_ids(outputs: Outputs) -> Array | None:
    """The ids whose logprobs a request asks for: [m], or [T, m] with a row for each scored token."""
    if not outputs.HasField("chosen_token_ids"):
        return None
    return from_tensor(outputs.chosen_token_ids, "outputs.chosen_token_ids")


def _wants_candidates(outputs: Outputs) -> bool:
    return bool(outputs.top_logprobs)


def _candidates_row(outputs: Outputs, worker: DescribeResponse) -> Shape:
    return (outputs.top_logprobs,)


_INT32, _FLOAT32 = np.dtype("<i4"), np.dtype("<f4")

# The tensor fields of RolloutChunk, by name.
ARRAYS: Mapping[str, ArrayKind] = {
    "prompt_token_ids": ArrayKind(_INT32, Axis.PROMPT, lambda outputs: False),  # the router adds it
    "token_ids": ArrayKind(_INT32, Axis.OUTPUT, lambda outputs: True),
    "logprobs": ArrayKind(_FLOAT32, Axis.OUTPUT, lambda outputs: True),
    "top_token_ids": ArrayKind(_INT32, Axis.OUTPUT, _wants_candidates, _candidates_row, filler=-1, stored=True),
    "top_logprobs": ArrayKind(_FLOAT32, Axis.OUTPUT, _wants_candidates, _candidates_row, filler=-math.inf, stored=True),
    "chosen_logprobs": ArrayKind(
        _FLOAT32,
        Axis.OUTPUT,
        lambda outputs: outputs.HasField("chosen_token_ids"),
        lambda outputs, worker: (outputs.chosen_token_ids.shape[-1],),
        in_samples=False,
    ),
    "ranks": ArrayKind(_INT32, Axis.OUTPUT, lambda outputs: outputs.ranks, in_samples=False),
    "constrained": ArrayKind(_INT32, Axis.OUTPUT, lambda outputs: False),  # the router adds it
    "mask_sizes": ArrayKind(_INT32, Axis.OUTPUT, wants_mask),
    "mask_token_ids": ArrayKind(_INT32, Axis.SURVIVOR, wants_mask),
    "mask_selected_logprobs": ArrayKind(
        _FLOAT32, Axis.OUTPUT, lambda outputs: outputs.sampling_mask == SAMPLING_MASK_MODE_SELECTED
    ),
    "mask_support_logprobs": ArrayKind(
        _FLOAT32, Axis.SURVIVOR, lambda outputs: outputs.sampling_mask == SAMPLING_MASK_MODE_SUPPORT
    ),
    "routed_experts": ArrayKind(
        _INT32,
        Axis.PASS,
        lambda outputs: outputs.routed_experts,
        lambda outputs, worker: (worker.model.layer_count, worker.capabilities.experts_per_token),
        filler=-1,
        stored=True,
    ),
    "indexer_topk": ArrayKind(
        _INT32,
        Axis.PASS,
        lambda outputs: outputs.indexer_topk,
        lambda outputs, worker: (worker.model.layer_count, worker.capabilities.indexer_topk),
        filler=-1,
        stored=True,
    ),
}

PASS_ARRAYS = frozenset(name for name, kind in ARRAYS.items() if kind.axis is Axis.PASS)

READOUT_PREFIX = "readout/"
_READOUT = ArrayKind(_FLOAT32, Axis.OUTPUT, lambda outputs: bool(outputs.readouts), filler=math.nan, stored=True)


def kind_of(name: str) -> ArrayKind:
    """Raises KeyError if no array can have this name."""
    return _READOUT if name.startswith(READOUT_PREFIX) else ARRAYS[name]


def readouts_in(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The readouts among these arrays, by their callers' names."""
    return {name.removeprefix(READOUT_PREFIX): arrays[name] for name in arrays if name.startswith(READOUT_PREFIX)}


class OutputArray(NamedTuple):
    """One array of one request."""

    kind: ArrayKind
    row_shape: Shape


# The arrays that a worker sends for a request, by name, in the order of ARRAYS and then of its readouts.
Schema: TypeAlias = Mapping[str, OutputArray]


def output_schema(outputs: Outputs, worker: DescribeResponse) -> Schema:
    """A probe's weight must have its shape, and need not have its data."""
    schema = {
        name: OutputArray(kind, kind.row_shape(outputs, worker))
        for name, kind in ARRAYS.items()
        if kind.is_asked_for(outputs)
    }
    if outputs.readouts:
        schema |= {READOUT_PREFIX + name: OutputArray(_READOUT, row) for name, row in readout_shapes(outputs).items()}
    return schema


def readout_shapes(outputs: Outputs) -> dict[str, Shape]:
    """The shape of one row of each readout, by its caller's name."""
    return {readout.name: tuple(readout.probe.weight.tensor.shape[:-1]) for readout in outputs.readouts}


def empty_arrays(schema: Schema) -> dict[str, Array]:
    """The arrays of a rollout that has no tokens."""
    return {name: np.empty((0, *row_shape), kind.dtype) for name, (kind, row_shape) in schema.items()}


def wants_pass_arrays(outputs: Outputs) -> bool:
    """Whether a request asks for an array with a row for each forward pass, such as the routed experts."""
    return any(ARRAYS[name].is_asked_for(outputs) for name in PASS_ARRAYS)
