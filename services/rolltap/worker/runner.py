"""Turns a step's spans into logits. The only part of the engine that knows how the model keeps its state."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor

from rolltap._wire.channels import MIB
from rolltap._wire.tensors import Array
from rolltap.serving.startup import StartupError
from rolltap.worker import state
from rolltap.worker.attention import PackedAttention, Piece
from rolltap.worker.memory import PAGE_TOKENS
from rolltap.worker.model import forward
from rolltap.worker.state import Span
from rolltap.worker.support import new_pool, use_packed_attention

_CPU_CACHE_BYTES = 4096 * MIB
# Of the memory that is free once the weights are loaded. The rest is for a step's own tensors.
_CUDA_CACHE_SHARE = 0.7


class Runner(Protocol):
    def run(self, spans: Sequence[Span]) -> Tensor:
        """Returns logits [the spans' `logits` rows, vocabulary]. Hooks see the spans' tokens in order."""

    def replay(self, wanted: Sequence[tuple[state.Sequence, int, int]]) -> list[dict[str, Array]]:
        """For each (sequence, start, end), the model's choices at those positions, as int32 [end - start, layers, k].

        The keys are "routed_experts" and "indexer_topk", where the model has them. The sequence must hold its memory.
        """


class PackedRunner:
    """Runs all of a step's tokens as one batch [1, N]. Raises UnsupportedModelError if that would be wrong."""

    def __init__(self, model: Any, kv_cache_mb: float | None, max_running: int) -> None:
        self._model = model
        shape = use_packed_attention(model)
        model_context: int = model.config.get_text_config().max_position_embeddings
        page_bytes = PAGE_TOKENS * 2 * math.prod(shape) * model.dtype.itemsize
        if kv_cache_mb is None:
            usable = max_running * math.ceil(model_context / PAGE_TOKENS)
            self.page_count: int = min(_default_bytes(model.device) // page_bytes, usable)
        else:
            self.page_count = int(kv_cache_mb * MIB // page_bytes)
        if self.page_count < 1:
            raise StartupError(f"the KV cache holds no tokens: set --kv-cache-mb to {page_bytes / MIB:.3g} or more")
        self.context_length = min(model_context, self.page_count * PAGE_TOKENS)
        try:
            self._pool = new_pool(model, shape, self.page_count)
        except RuntimeError:
            size = self.page_count * page_bytes // MIB
            raise StartupError(
                f"{model.device} has no room for a KV cache of {size} MiB: lower --kv-cache-mb"
            ) from None

    @torch.inference_mode()
    def run(self, spans: Sequence[Span]) -> Tensor:
        """Returns logits [the spans' `logits` rows, vocabulary]. Hooks see the spans' tokens in order."""
        self._copy_pages([span.sequence.table.copy for span in spans if span.sequence.table.copy])
        attention = PackedAttention(self._pool, [Piece(s.sequence.table.pages, s.start, s.end) for s in spans])
        return forward(
            self._model,
            attention,
            token_ids=[token for span in spans for token in span.sequence.tokens(span.start, span.end)],
            positions=[position for span in spans for position in range(span.start, span.end)],
            keep=[
                row
                for s, end in zip(spans, accumulate(map(len, spans)), strict=True)
                for row in range(end - s.logits, end)
            ],
        )

    def _copy_pages(self, copies: list[tuple[int, int]]) -> None:
        if copies:
            sources, targets = torch.tensor(copies, device=self._pool.device).T
            pages = self._pool.unflatten(1, (-1, PAGE_TOKENS))
            pages[:, targets] = pages[:, sources]  # all are read before any is written: a source may be a target


def _default_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return _CPU_CACHE_BYTES
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info(device)[0] * _CUDA_CACHE_SHARE)
