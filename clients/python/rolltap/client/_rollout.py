"""A rollout as NumPy arrays, and how a stream of chunks becomes one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rolltap._wire.chunks import ARRAYS, Chunk, WeightSpan, join_arrays, weight_spans
from rolltap._wire.tensors import Array, from_tensor
from rolltap.v1.generation_pb2 import FinishReason, RolloutChunk


@dataclass(frozen=True, eq=False)
class Rollout:
    """One sample of one prompt, with P prompt tokens and T output tokens. An output not asked for is None.

    From `stream`, it is a piece: the text and the output arrays hold only what is new.
    """

    index: int
    """Its place in the results: the prompt's index * n + the sample's index."""
    request_id: str
    """Its name in the telemetry service."""
    prompt_token_ids: Array
    """int32 [P]."""
    token_ids: Array
    """int32 [T], exactly as sampled, with the token that stopped it."""
    text: str
    """The output without special tokens. For people: train on `token_ids`."""
    logprobs: Array
    """float32 [T], after temperature and before top-k, top-p and min-p."""
    top_token_ids: Array | None
    """int32 [T, k], best first, padded with -1."""
    top_logprobs: Array | None
    """float32 [T, k], padded with -inf."""
    finish_reason: str | None
    """"stop", "length" or "abort". None on a streamed piece that is not the last."""
    weight_versions: list[WeightSpan]
    """Which weights sampled which output tokens."""
    cached_tokens: int
    """How many prompt tokens came from the worker's prefix cache."""


def read_chunk(message: RolloutChunk) -> Chunk:
    arrays = {name: from_tensor(getattr(message, name), name) for name in ARRAYS if message.HasField(name)}
    return Chunk(
        message.index,
        arrays,
        message.finish_reason,
        message.weight_version,
        message.cached_tokens,
        message.request_id,
        message.text,
    )


class Collector:
    """Gathers the chunks of one rollout."""

    def __init__(self) -> None:
        self._chunks: list[Chunk] = []
        self._request_id = ""
        self._prompt = np.empty(0, np.int32)
        self._tokens_taken = 0

    def add(self, chunk: Chunk) -> None:
        self._request_id = self._request_id or chunk.request_id
        if "prompt_token_ids" in chunk.arrays:
            self._prompt = np.concatenate([self._prompt, chunk.arrays.pop("prompt_token_ids")])
        self._chunks.append(chunk)

    def take(self) -> Rollout:
        """Joins and forgets the chunks added since the last take."""
        chunks: Sequence[Chunk] = self._chunks
        arrays, last = join_arrays(chunks), chunks[-1]
        rollout = Rollout(
            index=last.index,
            request_id=self._request_id,
            prompt_token_ids=self._prompt,
            token_ids=arrays.get("token_ids", np.empty(0, np.int32)),
            text="".join(chunk.text for chunk in chunks),
            logprobs=arrays.get("logprobs", np.empty(0, np.float32)),
            top_token_ids=arrays.get("top_token_ids"),
            top_logprobs=arrays.get("top_logprobs"),
            finish_reason=finish_name(last.finish_reason),
            weight_versions=weight_spans(chunks, self._tokens_taken),
            cached_tokens=last.cached_tokens,
        )
        self._chunks = []
        self._tokens_taken += len(rollout.token_ids)
        return rollout


def finish_name(reason: int) -> str | None:
    if not reason:
        return None
    known = FinishReason.DESCRIPTOR.values_by_number.get(reason)
    return known.name.removeprefix("FINISH_REASON_").lower() if known else f"unknown_{reason}"
