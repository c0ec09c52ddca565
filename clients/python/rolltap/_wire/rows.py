"""A producer's rows, and their encoding as WriteRequests that refer to the arrays and do not copy them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.codec.writes import Encoded, encode_tensor, encode_write
from rolltap._wire.hooks import ATTENTION
from rolltap._wire.stamps import read_stamp
from rolltap._wire.tensors import Array
from rolltap.v1.telemetry_pb2 import ATTENTION_SCORES, ActivationBatch, HookTensor, Origin, Segment


class Shard(NamedTuple):
    """Says which of `total` shards these rows are. Reads join the shards along axis 1, after the positions."""

    rank: int
    total: int


@dataclass(frozen=True, slots=True)
class Rows:
    """One request's rows from position `start` on. Do not change the arrays once they are handed over."""

    model: str
    request_id: str
    attempt: int
    request_time: Timestamp
    start: int
    # By (hook, layer): pieces [n, ...] to be concatenated, of the same total length for every key.
    tensors: Mapping[tuple[str, int | None], Sequence[Array]]
    recomputed: bool = False
    # time.monotonic() when the oldest row was computed. None means when they are handed over.
    since: float | None = None
    # An attention piece is [n, heads, keys], with the keys from `key_start` to its own end, so later pieces are wider.
    key_start: int = 0
    shard: Shard | None = None
    weight_version: str = ""  # the stamp of the weights that made the rows, if known
    origin: Origin | None = None

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for pieces in self.tensors.values() for piece in pieces)

    @property
    def is_sharded(self) -> bool:
        return self.shard not in (None, (0, 1))

    @property
    def lengths(self) -> set[int]:
        return {sum(map(len, pieces)) for pieces in self.tensors.values()}

    def segment(self, first: int, last: int) -> Segment:
        """The Segment for rows [first, last), counted from the first of these rows."""
        return Segment(
            request_id=self.request_id,
            attempt=self.attempt,
            request_time=self.request_time,
            start=self.start + first,
            end=self.start + last,
            recomputed=self.recomputed,
            origin=self.origin,
            **read_stamp(self.weight_version).fields(),
        )


def encode(rows: Rows, max_bytes: int) -> Iterator[Encoded]:
    """WriteRequests for the rows. A tensor that is larger than `max_bytes` is cut into ranges.

    A hook's small tensors share a batch, whose segment is then made and checked only once.
    """
    for (hook, first, last), tensors in groupby(_tensors(rows, max_bytes), lambda each: each[0]):
        batch = ActivationBatch(model=rows.model, segments=[rows.segment(first, last)])
        if hook in ATTENTION:
            batch.segments[0].key_start = rows.key_start
        if rows.shard and rows.is_sharded:
            batch.shard_rank, batch.shard_count = rows.shard
        shared: list[Encoded] = []
        size = 0
        for _, tensor in tensors:
            if shared and size + tensor.size > max_bytes // 2:  # so that two batches fill a call
                yield encode_write(batch, shared)
                shared, size = [], 0
            shared.append(tensor)
            size += tensor.size
        yield encode_write(batch, shared)


def _tensors(rows: Rows, max_bytes: int) -> Iterator[tuple[tuple[str, int, int], Encoded]]:
    """Yields each range of each tensor as a HookTensor, after its hook and the range."""
    length, *others = lengths = sorted(rows.lengths) or [0]
    if others:
        raise ValueError(f"the tensors have different lengths: {lengths}")
    if not length:
        return
    for (hook, layer), given in rows.tensors.items():
        pieces = [piece for piece in given if len(piece)]
        _check(rows, hook, pieces)
        step = max(1, max_bytes // max(1, pieces[-1][:1].nbytes))  # no row is wider than the last
        for first in range(0, length, step):
            last = min(first + step, length)
            tensor = HookTensor(hook=hook, layer=layer, shard_axis=1 if rows.is_sharded else None)
            window = pieces if step >= length else _window(pieces, first, last)
            if hook in ATTENTION:
                tensor.attention = ATTENTION[hook]
                later = -np.inf if tensor.attention == ATTENTION_SCORES else 0
                window = _with_keys(window, rows.start + last - rows.key_start, later)
            yield (hook, first, last), encode_tensor(tensor, window)


def _check(rows: Rows, hook: str, pieces: Sequence[Array]) -> None:
    dtype, row, end = pieces[0].dtype, pieces[0].shape[1:], rows.start
    for piece in pieces:
        end += len(piece)
        if hook in ATTENTION:
            row = (*row[:1], end - rows.key_start)
        if piece.dtype != dtype or piece.shape[1:] != row:
            raise ValueError(
                f"the piece of {hook} that ends at position {end} has rows of "
                f"{piece.dtype} {list(piece.shape[1:])}, not {dtype} {list(row)}"
            )


def _window(pieces: Sequence[Array], first: int, last: int) -> list[Array]:
    """Views of rows [first, last) of the pieces' concatenation."""
    views, at = [], 0
    for piece in pieces:
        if at < last and first < at + len(piece):
            views.append(piece[max(0, first - at) : last - at])
        at += len(piece)
    return views


def _with_keys(pieces: Sequence[Array], keys: int, later: float) -> list[Array]:
    """The rows of attention pieces, cut or padded to `keys` columns."""
    if len(pieces) == 1:
        return [pieces[0][..., :keys]]
    joined, at = np.empty((sum(map(len, pieces)), pieces[0].shape[1], keys), pieces[0].dtype), 0
    for piece in pieces:
        part, width = joined[at : at + len(piece)], piece.shape[2]
        part[..., :width], part[..., width:] = piece[..., :keys], later
        at += len(piece)
    return [joined]
