"""Training samples as NumPy arrays."""

import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from rolltap._wire.output_arrays import READOUT_PREFIX, readouts_in
from rolltap._wire.stamps import WeightSpan, read_span
from rolltap._wire.tensors import Array, from_tensor
from rolltap.client._rollout import SamplingMask, finish_name, optional_arrays, read_mask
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
