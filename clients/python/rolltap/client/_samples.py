"""Training samples as NumPy arrays."""

import json
import math
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from rolltap._wire.errors import invalid
from rolltap._wire.output_arrays import ARRAYS, PASS_ARRAYS, READOUT_PREFIX, readouts_in
from rolltap._wire.stamps import WeightSpan, read_span
from rolltap._wire.tensors import Array, from_tensor
from rolltap.client._rollout import OPTIONAL_ARRAYS, SamplingMask, finish_name, optional_arrays, read_mask
from rolltap.v1 import session_pb2
from rolltap.v1.tensor_pb2 import Tensor


class _Turn(NamedTuple):
    request_id: str
    parent_request_id: str | None
    start: int
    end: int
    finish_reason: str | None


class Turn(_Turn):
    """One choice of one request. It sampled positions [start, end) of any sample that has it.

    It unpacks and compares as (request_id, parent_request_id, start, end, finish_reason).
    """

    reward: float | None = None
    """From the annotations that name this turn, as is `metadata`."""
    metadata: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True, eq=False)
class Sample:
    """One path through a session, with N tokens. An output that no turn asked for is None."""

    token_ids: Array
    """int32 [N]. Every prompt and reply, as the model saw and sampled them."""
    loss_mask: Array
    """int32 [N]. 1 on sampled tokens. A turn that several samples share has 1 in only one of them."""
    logprobs: Array
    """float32 [N]. Row r is for token r, and is 0 if that was not sampled."""
    top_token_ids: Array | None
    """int32 [N, k], with -1 where there is no candidate."""
    top_logprobs: Array | None
    """float32 [N, k], with -inf where there is no candidate."""
    sampling_mask: SamplingMask | None
    """Over all N tokens, and empty for those that were not sampled."""
    routed_experts: Array | None
    """int32 [N - 1, layers, k]. Row r is from the pass that consumed position r."""
    indexer_topk: Array | None
    """int32, with the rows of `routed_experts`."""
    weight_versions: list[WeightSpan]
    """Over the sample's positions. They cover the sampled tokens."""
    turns: list[Turn]
    reward: float | None
    """That of the deepest turn that has one, or else `session_reward`."""
    metadata: dict[str, Any]
    truncated: bool
    """Whether `max_seq_len` cut it."""
    captured_request_ids: Sequence[str] = ()
    """The captured turns on its path, even those that were cut off. `TelemetryClient.read_sample` reads them."""
    aborted: bool = False
    """Whether the episode was cut short: the request that followed the sample's last turn has no answer."""
    session_id: str = ""
    session_reward: float | None = None
    """The reward of the whole session, whatever its turns' own are."""
    constrained: Array | None = None
    """int32 [N]. 1 on the tokens that were sampled under a constraint. A session's samples always have it."""
    readouts: dict[str, Array] = field(default_factory=dict)
    """float32 [N] or [N, m], by name. NaN where the token was not sampled, or its turn lacked the readout."""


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


async def read_samples(call: AsyncGenerator[session_pb2.GetSamplesResponse, None]) -> list[Sample]:
    gathered: list[tuple[session_pb2.SampleInfo, dict[str, list[Array]]]] = []
    async with aclosing(call) as replies:
        async for reply in replies:
            if reply.HasField("info"):
                gathered.append((reply.info, {}))
            tensors = {each.name: value for each, value in reply.ListFields() if isinstance(value, Tensor)}
            tensors |= {READOUT_PREFIX + name: tensor for name, tensor in reply.readouts.items()}
            for name, tensor in tensors.items():
                gathered[-1][1].setdefault(name, []).append(from_tensor(tensor))
    return [_sample(info, {name: np.concatenate(pieces.pop(name)) for name in [*pieces]}) for info, pieces in gathered]


def read_turn(turn: session_pb2.Turn) -> Turn:
    read = Turn(turn.request_id, turn.parent_request_id or None, turn.start, turn.end, finish_name(turn.finish_reason))
    read.reward = turn.reward if turn.HasField("reward") else None
    read.metadata = {name: json.loads(value) for name, value in turn.metadata.items()}
    return read


def _sample(info: session_pb2.SampleInfo, arrays: dict[str, Array]) -> Sample:
    return Sample(
        token_ids=arrays["token_ids"],
        loss_mask=arrays["loss_mask"],
        logprobs=arrays["logprobs"],
        sampling_mask=read_mask(arrays) if "mask_sizes" in arrays else None,
        weight_versions=[read_span(span) for span in info.weight_versions],
        turns=[read_turn(turn) for turn in info.turns],
        reward=info.reward if info.HasField("reward") else None,
        metadata={name: json.loads(value) for name, value in info.metadata.items()},
        truncated=info.truncated,
        captured_request_ids=list(info.captured_request_ids),
        aborted=info.aborted,
        session_id=info.session_id,
        session_reward=info.session_reward if info.HasField("session_reward") else None,
        readouts=readouts_in(arrays),
        **optional_arrays(arrays),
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
