"""Attention over packed tokens and a paged pool of keys and values."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from rolltap._wire.channels import MIB
from rolltap.tap._attention import Scores, hide_future, scaled_products
from rolltap.worker.memory import PAGE_TOKENS

# Keys and values gathered at once, unless one sequence alone has more. On CPU they should stay in the cache.
_GATHER_BYTES = {"cpu": 4 * MIB, "cuda": 512 * MIB}


class Piece(NamedTuple):
    """Positions [start, end) of one sequence in the packed batch."""

    pages: Sequence[int]
    start: int
    end: int


def slots_of(pieces: Sequence[Piece], device: torch.device) -> Tensor:
    """The pool's slot for each of the pieces' positions, in order."""
    slots = [
        pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
        for pages, start, end in pieces
        for position in range(start, end)
    ]
    return torch.tensor(slots, dtype=torch.long, device=device)


class _Prefill(NamedTuple):
    rows: slice  # n tokens of the batch
    slots: Tensor  # [end]
    visible: Tensor | None  # bool [n, end], or None where that is the plain causal mask


class _Decodes(NamedTuple):
    rows: Tensor  # [B]
    slots: Tensor  # [B * L]
    visible: Tensor  # bool [B, 1, 1, L]


class PackedAttention:
    """One step's attention. The model calls it once for each layer, in order.

    The pool is [layers, slots, 2, kv heads, head size], and position p of a sequence is at slot
    pages[p // PAGE_TOKENS] * PAGE_TOKENS + p % PAGE_TOKENS.
    """

    def __init__(self, pool: Tensor, pieces: Sequence[Piece]) -> None:
        self._layers = iter(pool)
        self._device = pool.device
        self.written = slots_of(pieces, self._device)
        placed = list(zip(accumulate((piece.end - piece.start for piece in pieces), initial=0), pieces, strict=False))
        self._placed = placed
        self._last: tuple[Tensor, Tensor, float | None] | None = None  # a layer's queries, pool and scale
        self._prefills = [self._prefill(row, piece) for row, piece in placed if piece.end - piece.start > 1]
        single = [(row, piece) for row, piece in placed if piece.end - piece.start == 1]
        max_slots = _GATHER_BYTES[self._device.type] // pool[0, 0].nbytes
        self._decodes = [self._decode(group) for group in _by_length(single, max_slots)]

    def __call__(
        self, _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: Tensor | None, **options: Any
    ) -> Tensor:
        """Takes [1, heads, N, head size] and returns [1, N, heads, head size]."""
        pool, scale = next(self._layers), options.get("scaling")
        pool.index_copy_(0, self.written, torch.stack([key[0], value[0]]).permute(2, 0, 1, 3).to(pool.dtype))
        queries = query[0].transpose(0, 1).to(pool.dtype)  # [N, heads, head size]
        self._last = queries, pool, scale
        result = queries.new_empty(queries.shape)
        kv_heads = key.shape[1]
        sharing = query.shape[1] // kv_heads

        for rows, slots, visible in self._prefills:
            keys, values = pool.index_select(0, slots).repeat_interleave(sharing, dim=2).permute(1, 2, 0, 3)[:, None]
            attended = scaled_dot_product_attention(
                queries[None, rows].transpose(1, 2), keys, values, visible, is_causal=visible is None, scale=scale
            )
            result[rows] = attended[0].transpose(0, 1)

        for indexes, slots, visible in self._decodes:
            keys, values = pool.index_select(0, slots).unflatten(0, (len(indexes), -1)).permute(2, 0, 3, 1, 4)
            # The heads that share a key head stand where positions would, so no key is repeated.
            grouped = queries.index_select(0, indexes).unflatten(1, (kv_heads, sharing))
            attended = scaled_dot_product_attention(grouped, keys, values, visible, scale=scale)
            result.index_copy_(0, indexes, attended.flatten(1, 2))
        return result[None]

    def __enter__(self) -> None:
        """With `scores`, this makes it the lens through which attention is captured."""
        self._last = None

    def __exit__(self, *_: object) -> None:
        pass

    def scores(self, row: int, columns: range, past: int, sinks: int) -> Scores | None:
        if self._last is None:
            return None
        queries, pool, scale = self._last
        first, piece = self._placed[bisect_right(self._placed, columns.start, key=itemgetter(0)) - 1]
        keys = pool[self._slots([piece])[0, : piece.end], 0].transpose(0, 1)
        products = scaled_products(queries[columns.start : columns.stop].transpose(0, 1), keys, scale)
        return Scores(hide_future(products, piece.start + columns.start - first), pool.dtype, first_key=0)

    def _prefill(self, row: int, piece: Piece) -> _Prefill:
        positions = torch.arange(piece.end, device=self._device)
        visible = positions <= positions[piece.start :, None] if piece.start else None
        return _Prefill(slice(row, row + piece.end - piece.start), self._slots([piece])[0, : piece.end], visible)

    def _decode(self, group: Sequence[tuple[int, Piece]]) -> _Decodes:
        rows, ends = torch.tensor([[row for row, _ in group], [piece.end for _, piece in group]], device=self._device)
        slots = self._slots([piece for _, piece in group])
        visible = torch.arange(slots.shape[1], device=self._device) < ends[:, None]
        # Padding reads the sequence's own first slot. Any other may hold NaN, which no mask would hide.
        return _Decodes(rows, slots.where(visible, slots[:, :1]).flatten(), visible[:, None, None])

    def _slots(self, pieces: Sequence[Piece]) -> Tensor:
        """[pieces, L]: the slot of each position, up to the end of the longest piece's last page."""
        pages = np.zeros((len(pieces), -(-max(piece.end for piece in pieces) // PAGE_TOKENS)), np.int64)
        for row, piece in zip(pages, pieces, strict=True):
            row[: len(piece.pages)] = piece.pages[: len(row)]
        firsts = torch.from_numpy(pages).to(self._device) * PAGE_TOKENS
        return (firsts[:, :, None] + torch.arange(PAGE_TOKENS, device=self._device)).flatten(1)


def _by_length(placed: list[tuple[int, Piece]], max_slots: int) -> Iterator[list[tuple[int, Piece]]]:
    """Groups of similar length, so that padding to the longest in each costs little."""
    group: list[tuple[int, Piece]] = []
    for row, piece in sorted(placed, key=lambda item: -item[1].end):
        if group:
            longest = group[0][1].end
            if longest > 1.5 * piece.end + 2 * PAGE_TOKENS or (len(group) + 1) * longest > max_slots:
                yield group
                group = []
        group.append((row, piece))
    if group:
        yield group
