"""Attention over packed tokens and a paged pool of keys and values."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from rolltap._wire.channels import MIB
from rolltap.tap._attention import Scores, hide_future, scaled_products
from rolltap.worker.backends.torch.runners.kv_pages import PAGE_TOKENS
from rolltap.worker.backends.torch.runners.packed_reads import Read, in_batches, split_prefixes

# The most bytes of keys and values to gather at once, unless one sequence has more. On a CPU they should fit in the
# processor's cache.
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
    """A batch of B reads with n rows each. A group is the query heads of one row that share a key head."""

    groups: Tensor  # [B * kv heads * n], counted over the batch
    slots: Tensor  # [B * L]
    bias: Tensor  # [B, 1, 1, L]: -inf for padding, and otherwise 0

    def gather(self, grouped: Tensor, pool: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the queries, keys and values for this batch.

        The queries that share a key head go along the position axis, so the keys need not be repeated for each.
        """
        count, (kv_heads, size) = self.bias.shape[0], pool.shape[2:]
        pairs = pool.index_select(0, self.slots).view(count, -1, 2, kv_heads, size)
        keys, values = pairs.permute(2, 0, 3, 1, 4).unbind()
        return grouped.index_select(0, self.groups).view(count, kv_heads, -1, size), keys, values


class _TwoParts:
    """Attention for decoding rows that read their shared prefix apart from their other keys. It runs only on a CPU.

    Attention over two sets of keys is the mean of the attention over each set, weighted by the denominators of the two
    softmaxes.
    """

    def __init__(self, rest: list[_Decodes], prefixes: list[_Decodes]) -> None:
        self._batches = rest + prefixes
        self.groups = torch.cat([batch.groups for batch in rest])
        computed = torch.cat([batch.groups for batch in self._batches]).tolist()
        last = {group: index for index, group in enumerate(computed)}
        # For each group, the index of its prefix's result. A group with no prefix is averaged with itself.
        self._partners = torch.tensor([last[group] for group in self.groups.tolist()])

    def attend(self, grouped: Tensor, pool: Tensor, scale: float | None) -> Tensor:
        # Unlike the public function, it returns the denominators.
        kernel = torch._scaled_dot_product_flash_attention_for_cpu
        parts = [kernel(*batch.gather(grouped, pool), attn_mask=batch.bias, scale=scale) for batch in self._batches]
        (sharing, size), count = grouped.shape[1:], self.groups.shape[0]
        attended = torch.cat([values.reshape(-1, sharing, size) for values, _ in parts]).float()
        log_sums = torch.cat([logs.reshape(-1, sharing, 1) for _, logs in parts])
        share = log_sums.index_select(0, self._partners).sub_(log_sums[:count]).sigmoid_()
        return attended[:count].lerp_(attended.index_select(0, self._partners), share).to(grouped.dtype)


class PackedAttention:
    """One step's attention. The model calls it once for each layer, in order.

    The pool is [layers, slots, 2, kv heads, head size], and position p of a sequence is at slot
    pages[p // PAGE_TOKENS] * PAGE_TOKENS + p % PAGE_TOKENS.
    """

    def __init__(self, pool: Tensor, pieces: Sequence[Piece]) -> None:
        self._layers = iter(pool)
        self._device, self._dtype, self._kv_heads = pool.device, pool.dtype, pool.shape[3]
        self.written = slots_of(pieces, self._device)
        placed = list(zip(accumulate((piece.end - piece.start for piece in pieces), initial=0), pieces, strict=False))
        self._placed = placed
        self._last: tuple[Tensor, Tensor, float | None] | None = None  # a layer's queries, pool and scale
        self._prefills = [self._prefill(row, piece) for row, piece in placed if piece.end - piece.start > 1]
        reads = [Read([row], piece.pages, piece.end) for row, piece in placed if piece.end - piece.start == 1]
        # Gathering keys is slow on a CPU, so there a prompt's samples share one read of the prompt's keys.
        prefixes, reads = split_prefixes(reads) if self._device.type == "cpu" else ([], reads)
        max_slots = _GATHER_BYTES[self._device.type] // pool[0, 0].nbytes
        self._decodes = [self._decode(batch) for batch in in_batches(reads, max_slots)]
        shared = [self._decode(batch) for batch in in_batches(prefixes, max_slots)]
        self._two_parts = _TwoParts(self._decodes, shared) if shared else None

    def __call__(
        self, _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: Tensor | None, **options: Any
    ) -> Tensor:
        """Takes [1, heads, N, head size] and returns [1, N, heads, head size]."""
        pool, scale = next(self._layers), options.get("scaling")
        pool.index_copy_(0, self.written, torch.stack([key[0], value[0]]).permute(2, 0, 1, 3).to(pool.dtype))
        queries = query[0].transpose(0, 1).to(pool.dtype)  # [N, heads, head size]
        self._last = queries, pool, scale
        result = queries.new_empty(queries.shape)
        sharing = query.shape[1] // key.shape[1]

        for rows, slots, visible in self._prefills:
            keys, values = pool.index_select(0, slots).repeat_interleave(sharing, dim=2).permute(1, 2, 0, 3)[:, None]
            attended = scaled_dot_product_attention(
                queries[None, rows].transpose(1, 2), keys, values, visible, is_causal=visible is None, scale=scale
            )
            result[rows] = attended[0].transpose(0, 1)

        grouped = queries.reshape(-1, sharing, queries.shape[2])
        by_group = result.view(grouped.shape)
        if self._two_parts:
            by_group.index_copy_(0, self._two_parts.groups, self._two_parts.attend(grouped, pool, scale))
        else:
            for batch in self._decodes:
                attended = scaled_dot_product_attention(*batch.gather(grouped, pool), batch.bias, scale=scale)
                by_group.index_copy_(0, batch.groups, attended.reshape(-1, *grouped.shape[1:]))
        return result[None]

    def __enter__(self) -> None:
        """`__enter__`, `__exit__` and `scores` make this class a `Lens`, through which attention is captured."""
        self._last = None

    def __exit__(self, *_: object) -> None:
        pass

    def scores(self, row: int, columns: range, past: int, sinks: int) -> Scores | None:
        if self._last is None:
            return None
        queries, pool, scale = self._last
        first, piece = self._placed[bisect_right(self._placed, columns.start, key=itemgetter(0)) - 1]
        keys = pool[self._slots_to(piece), 0].transpose(0, 1)
        products = scaled_products(queries[columns.start : columns.stop].transpose(0, 1), keys, scale)
        return Scores(hide_future(products, piece.start + columns.start - first), pool.dtype, first_key=0)

    def _prefill(self, row: int, piece: Piece) -> _Prefill:
        positions = torch.arange(piece.end, device=self._device)
        visible = positions <= positions[piece.start :, None] if piece.start else None
        return _Prefill(slice(row, row + piece.end - piece.start), self._slots_to(piece), visible)

    def _decode(self, batch: Sequence[Read]) -> _Decodes:
        rows = torch.tensor([read.rows for read in batch], device=self._device)
        groups = rows[:, None] * self._kv_heads + torch.arange(self._kv_heads, device=self._device)[:, None]
        lengths = torch.tensor([read.length for read in batch], device=self._device)
        slots = self._slots(batch)
        visible = torch.arange(slots.shape[1], device=self._device) < lengths[:, None]
        bias = torch.where(visible, 0, -math.inf).to(self._dtype)
        # Padding reads the sequence's own first slot. An unwritten slot may hold NaN, which a mask cannot hide.
        return _Decodes(groups.flatten(), slots.where(visible, slots[:, :1]).flatten(), bias[:, None, None])

    def _slots_to(self, piece: Piece) -> Tensor:
        return self._slots([Read((), piece.pages, piece.end)])[0, : piece.end]

    def _slots(self, reads: Sequence[Read]) -> Tensor:
        """[reads, L]: the slot of each position, up to the end of the longest read's last page."""
        pages = np.zeros((len(reads), -(-max(read.length for read in reads) // PAGE_TOKENS)), np.int64)
        for row, read in zip(pages, reads, strict=True):
            row[: len(read.pages)] = read.pages[: len(row)]
        firsts = torch.from_numpy(pages).to(self._device) * PAGE_TOKENS
        return (firsts[:, :, None] + torch.arange(PAGE_TOKENS, device=self._device)).flatten(1)
