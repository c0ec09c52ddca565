"""A rollout as NumPy arrays, and how a stream of chunks becomes one."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from rolltap._wire.chunks import Chunk, Delta, join_arrays, weight_spans
from rolltap._wire.codec.reply_reader import Replies
from rolltap._wire.output_arrays import ARRAYS, readouts_in
from rolltap._wire.stamps import WeightSpan
from rolltap._wire.tensors import Array
from rolltap.v1.generation_pb2 import FinishReason

_NO_IDS, _NO_LOGPROBS = np.empty(0, np.int32), np.empty(0, np.float32)

# The arrays that Rollout, Sample and Batch hold under their own names, and that are None unless they were asked for.
# The arrays of a sampling mask go in a SamplingMask.
OPTIONAL_ARRAYS = tuple(
    name
    for name, kind in ARRAYS.items()
    if kind.in_samples and name not in ("prompt_token_ids", "token_ids", "logprobs") and not name.startswith("mask_")
)


@dataclass(frozen=True, eq=False)
class SamplingMask:
    """The tokens that survived the filters. Those for token r are `ids[offsets[r] : offsets[r + 1]]`, best first."""

    ids: Array
    """int32, flat."""
    offsets: Array
    """int64 [T + 1]."""
    logprobs: Array
    """float32, renormalised over the survivors. One per token in the mode "selected", and one per id in "support"."""
    mode: str
    """"selected" or "support"."""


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
    """float32 [T], after penalties, bias and temperature, and before top-k, top-p and min-p."""
    top_token_ids: Array | None
    """int32 [T, k], best first, padded with -1."""
    top_logprobs: Array | None
    """float32 [T, k], padded with -inf."""
    sampling_mask: SamplingMask | None
    routed_experts: Array | None
    """int32 [P + T - 1 - start, layers, k]. Row r is from the pass that consumed position start + r."""
    indexer_topk: Array | None
    """int32, with the rows of `routed_experts`."""
    finish_reason: str | None
    """"stop", "length" or "abort". None on a streamed piece that is not the last."""
    weight_versions: list[WeightSpan]
    """Which weights sampled which output tokens."""
    cached_tokens: int
    """How many prompt tokens came from the worker's prefix cache."""
    captured: bool
    """Whether it was chosen for capture, and so gets a record in the telemetry service."""
    chosen_logprobs: Array | None = None
    """float32 [T, m], the logprobs of `chosen_token_ids`."""
    ranks: Array | None = None
    """int32 [T], each token's place among all tokens, from 1 for the likeliest."""
    constrained: Array | None = None
    """int32 [T], if the request has a constraint. 1 on the tokens that it applied to."""
    readouts: dict[str, Array] = field(default_factory=dict)
    """float32 [T] or [T, m], by name. Row r is from the pass that chose output token r."""


async def collect(call: Replies, *, stream: bool) -> AsyncGenerator[tuple[Rollout, Delta], None]:
    """Reads a call's replies, and yields each rollout as it ends. With `stream`, it yields each new piece instead."""
    collectors: dict[int, Collector] = defaultdict(Collector)
    async with aclosing(call) as replies:
        async for reply in replies:
            for chunk in reply:
                collectors[chunk.index].add(chunk)
                news = (chunk.token_count or chunk.text) if chunk.delta is None else chunk.delta
                if chunk.finish_reason:
                    yield collectors.pop(chunk.index).take()
                elif stream and news:
                    yield collectors[chunk.index].take()


class Collector:
    """Gathers the chunks of one rollout."""

    def __init__(self) -> None:
        self._chunks: list[Chunk] = []
        self._request_id = ""
        self._captured = False
        self._prompt = _NO_IDS
        self._tokens_taken = 0

    def add(self, chunk: Chunk) -> None:
        self._request_id = self._request_id or chunk.request_id
        self._captured |= chunk.captured
        self._chunks.append(chunk)

    def take(self) -> tuple[Rollout, Delta]:
        """Joins and forgets the chunks added since the last take."""
        chunks: Sequence[Chunk] = self._chunks
        arrays, last = join_arrays(chunks), chunks[-1]
        if (prompt := arrays.get("prompt_token_ids")) is not None:
            self._prompt = np.concatenate([self._prompt, prompt]) if len(self._prompt) else prompt
        rollout = Rollout(
            index=last.index,
            request_id=self._request_id,
            prompt_token_ids=self._prompt,
            token_ids=arrays.get("token_ids", _NO_IDS),
            text="".join([chunk.text for chunk in chunks]),
            logprobs=arrays.get("logprobs", _NO_LOGPROBS),
            sampling_mask=read_mask(arrays) if "mask_sizes" in arrays else None,
            finish_reason=finish_name(last.finish_reason),
            weight_versions=weight_spans(chunks, self._tokens_taken),
            cached_tokens=last.cached_tokens,
            captured=self._captured,
            chosen_logprobs=arrays.get("chosen_logprobs"),
            ranks=arrays.get("ranks"),
            readouts=readouts_in(arrays),
            **optional_arrays(arrays),
        )
        self._chunks = []
        self._tokens_taken += len(rollout.token_ids)
        deltas = [chunk.delta for chunk in chunks if chunk.delta]
        return rollout, Delta.join(deltas) if deltas else Delta()


def optional_arrays(arrays: Mapping[str, Array]) -> dict[str, Array | None]:
    return {name: arrays.get(name) for name in OPTIONAL_ARRAYS}


def read_mask(arrays: Mapping[str, Array]) -> SamplingMask:
    offsets = np.concatenate([np.zeros(1, np.int64), np.cumsum(arrays["mask_sizes"], dtype=np.int64)])
    mode = "support" if "mask_support_logprobs" in arrays else "selected"
    return SamplingMask(arrays["mask_token_ids"], offsets, arrays[f"mask_{mode}_logprobs"], mode)


@lru_cache(maxsize=16)
def finish_name(reason: int) -> str | None:
    if not reason:
        return None
    known = FinishReason.DESCRIPTOR.values_by_number.get(reason)
    return known.name.removeprefix("FINISH_REASON_").lower() if known else f"unknown_{reason}"
