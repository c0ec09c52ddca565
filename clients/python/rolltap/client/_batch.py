"""Pads training samples into one batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rolltap._wire.errors import invalid
from rolltap._wire.output_arrays import ARRAYS, PASS_ARRAYS
from rolltap._wire.stamps import WeightSpan
from rolltap._wire.tensors import Array
from rolltap.client._rollout import OPTIONAL_ARRAYS, SamplingMask, read_mask
from rolltap.client._samples import Sample


@dataclass(frozen=True, eq=False)
class Batch:
    """B samples, padded on the right to N tokens. Each array is its `Sample`'s with a batch axis in front."""

    token_ids: Array
    attention_mask: Array
    """int32 [B, N]. 0 on padding."""
    loss_mask: Array
    logprobs: Array
    top_token_ids: Array | None
    top_logprobs: Array | None
    sampling_mask: SamplingMask | None
    """Over B * N tokens: that of sample b and position r is at b * N + r."""
    routed_experts: Array | None
    indexer_topk: Array | None
    rewards: Array
    """float64 [B]. NaN where a sample has none."""
    session_rewards: Array
    """float64 [B]. Each sample's `session_reward`, or NaN."""
    turn_rewards: Array
    """float64 [B, N]. The reward of the turn that sampled each token. NaN where no turn did, or it has no reward."""
    aborted: Array
    """bool [B]."""
    update_orders: Array
    """int64 [B, N]. The `update_order` of the weights that sampled each token, and -1 where none did."""
    weight_versions: list[list[WeightSpan]]
    """Each sample's spans, with their names and update ids."""
    constrained: Array | None = None
    readouts: dict[str, Array] = field(default_factory=dict)
    """Every readout that any sample has. NaN on padding, and for a sample that lacks it."""


def pad_samples(samples: Sequence[Sample], *, pad_token_id: int = 0, length: int | None = None) -> Batch:
    """Pads to `length`, or to the longest sample. Padding is as for a token that was not sampled, and -1 in rows."""
    longest = max((len(sample.token_ids) for sample in samples), default=0)
    if not samples:
        raise invalid("samples", "there are none")
    if length is not None and length < longest:
        raise invalid("length", f"a sample has {longest} tokens; cut them with samples(max_seq_len={length})")
    size = length or longest

    def padded(name: str, fill: float) -> Any:
        arrays = _from_all(samples, name)
        return arrays and _stack(arrays, size - 1 if name in PASS_ARRAYS else size, fill)

    masks = _from_all(samples, "sampling_mask")
    return Batch(
        token_ids=padded("token_ids", pad_token_id),
        attention_mask=_stack([np.ones_like(sample.token_ids) for sample in samples], size, 0),
        loss_mask=padded("loss_mask", 0),
        sampling_mask=_join_masks(masks, size) if masks else None,
        rewards=np.array([_or_nan(sample.reward) for sample in samples]),
        session_rewards=np.array([_or_nan(sample.session_reward) for sample in samples]),
        turn_rewards=_turn_rewards(samples, size),
        aborted=np.array([sample.aborted for sample in samples]),
        update_orders=_update_orders(samples, size),
        weight_versions=[sample.weight_versions for sample in samples],
        readouts=_stack_readouts(samples, size),
        **{name: padded(name, ARRAYS[name].filler) for name in ("logprobs", *OPTIONAL_ARRAYS)},
    )


def _or_nan(reward: float | None) -> float:
    return math.nan if reward is None else reward


def _turn_rewards(samples: Sequence[Sample], size: int) -> Array:
    rewards = np.full((len(samples), size), math.nan)
    for row, sample in zip(rewards, samples, strict=True):
        for turn in sample.turns:
            row[turn.start : turn.end] = _or_nan(turn.reward)
    return rewards


def _update_orders(samples: Sequence[Sample], size: int) -> Array:
    orders = np.full((len(samples), size), -1, np.int64)
    for row, sample in zip(orders, samples, strict=True):
        for span in sample.weight_versions:
            row[span.start : span.end] = span.update_order
    return orders


def _from_all(samples: Sequence[Sample], name: str) -> list[Any] | None:
    """Returns each sample's value of `name`, or None if no sample has one. Raises if only some have."""
    values = [getattr(sample, name) for sample in samples]
    lacking = [index for index, value in enumerate(values) if value is None]
    if 0 < len(lacking) < len(samples):
        raise invalid(f"samples[{lacking[0]}].{name}", "it is None, but other samples have one")
    return None if lacking else values


def _stack(arrays: Sequence[Array], rows: int, fill: float) -> Array:
    row_shape = np.max([array.shape for array in arrays], axis=0)[1:]
    stacked = np.full((len(arrays), rows, *row_shape), fill, arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return stacked


def _stack_readouts(samples: Sequence[Sample], size: int) -> dict[str, Array]:
    stacked = {}
    for name, like in {name: values for sample in samples for name, values in sample.readouts.items()}.items():
        arrays = [sample.readouts.get(name, like[:0]) for sample in samples]
        if any(array.shape[1:] != like.shape[1:] for array in arrays):
            raise invalid("samples", f"their readouts named {name!r} have rows of different shapes")
        stacked[name] = _stack(arrays, size, math.nan)
    return stacked


def _join_masks(masks: Sequence[SamplingMask], size: int) -> SamplingMask:
    if len({mask.mode for mask in masks}) > 1:
        raise invalid("samples", "their sampling masks have different modes")
    arrays = {
        "mask_sizes": _stack([np.diff(mask.offsets) for mask in masks], size, 0).ravel(),
        "mask_token_ids": np.concatenate([mask.ids for mask in masks]),
    }
    logprobs = [mask.logprobs for mask in masks]
    joined = np.concatenate(logprobs) if masks[0].mode == "support" else _stack(logprobs, size, 0).ravel()
    return read_mask({**arrays, f"mask_{masks[0].mode}_logprobs": joined})
