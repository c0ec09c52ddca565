"""Chunk, a piece of a rollout, and the functions that cut and join chunks in the worker, the router and the client."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np

from rolltap._wire.codec.packed import READOUT_OVERHEAD_BYTES, Packed
from rolltap._wire.output_arrays import ARRAYS, Axis, kind_of
from rolltap._wire.stamps import WeightSpan, stamped_span
from rolltap._wire.tensors import Array, Shape
from rolltap.v1 import generation_pb2
from rolltap.v1.chat_pb2 import ToolCall

GOES_ON = generation_pb2.FINISH_REASON_UNSPECIFIED
STOP = generation_pb2.FINISH_REASON_STOP
LENGTH = generation_pb2.FINISH_REASON_LENGTH
ABORT = generation_pb2.FINISH_REASON_ABORT


# An upper bound on a chunk's bytes on the wire, apart from its arrays and strings.
_OVERHEAD_BYTES = 512


@dataclass(slots=True)
class Delta:
    """What a piece of a reply adds to the assistant's message. A Delta that adds nothing is falsy."""

    reasoning_content: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.reasoning_content or self.content or self.tool_calls)

    @classmethod
    def join(cls, deltas: Sequence["Delta"]) -> "Delta":
        return cls(
            "".join(delta.reasoning_content for delta in deltas),
            "".join(delta.content for delta in deltas),
            [call for delta in deltas for call in delta.tool_calls],
        )


@dataclass(slots=True)
class Chunk:
    """See RolloutChunk in generation.proto. The arrays may be read-only views of a received message."""

    index: int  # the rollout's index in its call, or its key between worker and router
    arrays: dict[str, Array] | Packed = field(default_factory=dict)
    finish_reason: generation_pb2.FinishReason = GOES_ON
    weight_version: str = ""  # a stamp
    cached_tokens: int = 0
    request_id: str = ""
    text: str = ""
    delta: Delta | None = None  # set only in a chat
    captured: bool = False
    sharers: int = 1  # how many rollouts' chunks have these very arrays, such as the expert rows of their one prompt

    @property
    def token_count(self) -> int:
        arrays = self.arrays
        return arrays.layout.token_count if type(arrays) is Packed else len(arrays.get("token_ids", ()))

    @property
    def token_ids(self) -> Sequence[int]:
        """The token ids as unsigned integers, so that one check of the upper bound also catches a negative id."""
        arrays = self.arrays
        if type(arrays) is Packed:
            return arrays.layout.read_token_ids(arrays.data, arrays.start)
        token_ids: list[int] = arrays["token_ids"].astype(np.uint32).tolist() if "token_ids" in arrays else []
        return token_ids

    @property
    def shapes(self) -> Mapping[str, Shape]:
        """Each array's shape. Packed chunks with the same layout return the same object, so `is` can compare them."""
        arrays = self.arrays
        return arrays.layout.shapes if type(arrays) is Packed else {name: array.shape for name, array in arrays.items()}

    @property
    def nbytes(self) -> int:
        """An upper bound on the chunk's size on the wire."""
        arrays, size = self.arrays, _OVERHEAD_BYTES + 4 * (len(self.text) + len(self.weight_version))
        if type(arrays) is Packed:
            size += arrays.layout.wire_bytes
        else:
            for name, array in arrays.items():
                size += array.nbytes if name in ARRAYS else array.nbytes + READOUT_OVERHEAD_BYTES
        if delta := self.delta:
            size += 4 * (len(delta.reasoning_content) + len(delta.content))
            size += sum(call.ByteSize() + 8 for call in delta.tool_calls)
        return size

    def copy(self) -> "Chunk":
        """Copies the arrays, so that the new chunk does not keep a received message in memory.

        Shared arrays come in messages of their own, and stay shared.
        """
        if self.sharers > 1:
            return replace(self)
        if type(self.arrays) is Packed:
            return replace(self, arrays=self.arrays.copy())
        return replace(self, arrays={name: array.copy() for name, array in self.arrays.items()})


def join_arrays(chunks: Sequence[Chunk]) -> dict[str, Array]:
    """Concatenates one rollout's chunks into new, writable arrays."""
    if len(chunks) == 1:
        return {name: array.copy() for name, array in chunks[0].arrays.items()}
    pieces: dict[str, list[Array]] = {}
    for chunk in chunks:
        for name, array in chunk.arrays.items():
            pieces.setdefault(name, []).append(array)
    return {name: np.concatenate(arrays) for name, arrays in pieces.items()}


def merge(chunks: Iterable[Chunk]) -> list[Chunk]:
    """Merges one rollout's chunks into one chunk for each run of a weight version. Deltas are dropped."""
    runs = [list(run) for _, run in groupby(chunks, lambda chunk: chunk.weight_version)]
    return [
        replace(
            run[-1],
            arrays=join_arrays(run) if len(run) > 1 else run[0].arrays,
            request_id=run[0].request_id,
            captured=run[0].captured,
            text="".join(chunk.text for chunk in run),
            delta=None,
            sharers=1,
        )
        for run in runs
    ]


def split_arrays(arrays: Mapping[str, Array], tokens: int) -> tuple[dict[str, Array], dict[str, Array]]:
    """Cuts a chunk's arrays after `tokens` output tokens. The first part has the prompt and all those tokens' rows."""
    later = len(arrays["token_ids"]) - tokens
    survivors = int(arrays["mask_sizes"][:tokens].sum()) if "mask_sizes" in arrays else 0

    def cut(axis: Axis, rows: int) -> int:
        return {Axis.PROMPT: rows, Axis.OUTPUT: tokens, Axis.SURVIVOR: survivors, Axis.PASS: max(rows - later, 0)}[axis]

    return _split(arrays, {name: cut(kind_of(name).axis, len(array)) for name, array in arrays.items()})


def weight_spans(chunks: Iterable[Chunk], start: int = 0) -> list[WeightSpan]:
    """The spans of weight versions in one rollout's chunks. The first chunk begins at output token `start`."""
    spans: list[tuple[str, int, int]] = []
    for chunk in chunks:
        if count := chunk.token_count:
            end = start + count
            if spans and spans[-1][0] == chunk.weight_version:
                start = spans.pop()[1]
            spans.append((chunk.weight_version, start, end))
            start = end
    return [stamped_span(*span) for span in spans]


def in_messages(chunks: Iterable[Chunk], limit: int) -> Iterator[Sequence[Chunk]]:
    """Groups chunks, in order, into messages of at most `limit` bytes. A chunk that is too large alone is cut up."""
    message: list[Chunk] = []
    room = limit
    for chunk in chunks:
        size = chunk.nbytes
        for piece in _cut(chunk, limit) if size > limit else (chunk,):
            size = size if piece is chunk else piece.nbytes
            if message and size > room:
                yield message
                message, room = [], limit
            message.append(piece)
            room -= size
    if message:
        yield message


def _cut(chunk: Chunk, limit: int) -> list[Chunk]:
    halves = _halve(chunk) if chunk.nbytes > limit else None
    return [chunk] if halves is None else _cut(halves[0], limit) + _cut(halves[1], limit)


def _halve(chunk: Chunk) -> tuple[Chunk, Chunk] | None:
    """Splits a chunk into two smaller chunks that together mean the same. Returns None if it cannot be split."""
    arrays, text_cut = dict(chunk.arrays), 0  # text and deltas never go ahead of their tokens
    early, late = None, chunk.delta
    # The prompt and its passes' rows may be sent ahead of the first token, except the row of the pass that sampled that
    # token. `spare` counts the rows of each array that may go ahead.
    ahead = {Axis.PROMPT: 0, Axis.PASS: chunk.token_count}
    spare = {name: len(array) - ahead.get(kind_of(name).axis, len(array)) for name, array in arrays.items()}
    if chunk.token_count > 1:
        first, second = split_arrays(arrays, chunk.token_count // 2)
    elif max(spare.values(), default=0) > (0 if chunk.token_count else 1):
        share = 1 if chunk.token_count else 2
        first, second = _split(arrays, {name: max(rows, 0) // share for name, rows in spare.items()})
    elif len(chunk.text) > 1:
        first, second, text_cut = arrays, {}, len(chunk.text) // 2
    elif late and len(late.reasoning_content) + len(late.content) + len(late.tool_calls) > 3:
        first, second, text_cut = arrays, {}, len(chunk.text)
        early, late = _halve_delta(late)
    else:
        return None
    return (
        replace(chunk, arrays=first, text=chunk.text[:text_cut], delta=early, finish_reason=GOES_ON),
        replace(chunk, arrays=second, text=chunk.text[text_cut:], delta=late, request_id="", captured=False),
    )


def _halve_delta(delta: Delta) -> tuple[Delta, Delta]:
    parts: list[Any] = [delta.reasoning_content, delta.content, delta.tool_calls]
    return Delta(*(part[: len(part) // 2] for part in parts)), Delta(*(part[len(part) // 2 :] for part in parts))


def _split(arrays: Mapping[str, Array], cuts: Mapping[str, int]) -> tuple[dict[str, Array], dict[str, Array]]:
    return {name: a[: cuts[name]] for name, a in arrays.items()}, {name: a[cuts[name] :] for name, a in arrays.items()}
