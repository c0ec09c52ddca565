"""The usual runner: one forward pass for all of a step's sequences, over a paged pool of keys and values."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rolltap._wire.tensors import Array
from rolltap.worker.backends.shared.sequences import DecodeSequence, TokenSpan
from rolltap.worker.backends.torch.model import context_length, forward
from rolltap.worker.backends.torch.replay_rows import ReplayRows
from rolltap.worker.backends.torch.runners.base import PassWatcher, count_pages, no_room
from rolltap.worker.backends.torch.runners.kv_pages import PAGE_TOKENS, KVMemory
from rolltap.worker.backends.torch.runners.packed_attention import PackedAttention, Piece, slots_of
from rolltap.worker.backends.torch.runners.trial import new_pool, use_packed_attention


class PackedRunner:
    """Runs a step's tokens as one batch [1, N]. Raises UnsupportedModelError if packing changes the model's output."""

    def __init__(self, model: Any, replay_rows: ReplayRows, kv_cache_mb: float | None, max_running: int) -> None:
        self._model = model
        self._replay_rows = replay_rows
        shape = self._shape = use_packed_attention(model)
        context = context_length(model)
        page_bytes = PAGE_TOKENS * (2 * math.prod(shape) * model.dtype.itemsize + replay_rows.row_bytes)
        most = max_running * math.ceil(context / PAGE_TOKENS)
        page_count = count_pages(model.device, kv_cache_mb, page_bytes, least=1, most=most)
        self.context_length = min(context, page_count * PAGE_TOKENS)
        self.cache_bytes: int = page_count * page_bytes
        self.memory = KVMemory(page_count)
        try:
            self.restore_cache()
        except RuntimeError:
            raise no_room(model.device, self.cache_bytes) from None

    def release_cache(self) -> None:
        self._pool = self._rows = torch.empty(0)

    def restore_cache(self) -> None:
        self._pool = new_pool(self._model, self._shape, self.memory.page_count)
        # Indexed by slot, like the pool, so a page in the prefix cache keeps its replay rows.
        self._rows = self._replay_rows.new_rows(self.memory.page_count * PAGE_TOKENS)

    @torch.inference_mode()
    def run(self, spans: Sequence[TokenSpan], watch: PassWatcher) -> Tensor:
        self._copy_pages([span.sequence.table.copy for span in spans if span.sequence.table.copy])
        attention = PackedAttention(self._pool, [Piece(s.sequence.table.pages, s.start, s.end) for s in spans])
        positions = [position for span in spans for position in range(span.start, span.end)]
        logits = forward(
            self._model,
            attention,
            token_ids=[token for span in spans for token in span.sequence.tokens(span.start, span.end)],
            positions=positions,
            keep=[
                row
                for s, end in zip(spans, accumulate(map(len, spans)), strict=True)
                for row in range(end - s.logits, end)
            ],
            through=watch(spans, attention),
        )
        if self._replay_rows.row_bytes:
            self._rows.index_copy_(0, attention.written, self._replay_rows.last_pass(positions))
        return logits

    @torch.inference_mode()
    def replay(self, wanted: Sequence[tuple[DecodeSequence, int, int]]) -> list[dict[str, Array]]:
        slots = slots_of(
            [Piece(sequence.table.pages, start, end) for sequence, start, end in wanted], self._rows.device
        )
        return self._replay_rows.to_host(self._rows[slots], [end - start for _, start, end in wanted])

    def _copy_pages(self, copies: list[tuple[int, int]]) -> None:
        if copies:
            sources, targets = torch.tensor(copies, device=self._pool.device).T
            for slots in (self._pool, self._rows[None]):
                pages = slots.unflatten(1, (self.memory.page_count, PAGE_TOKENS))
                # One assignment reads every source first, because a source may also be a target.
                pages[:, targets] = pages[:, sources]
