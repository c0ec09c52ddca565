"""Turns a step's spans into logits. Only a runner knows how the model keeps its state."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from rolltap._wire.channels import MIB
from rolltap._wire.tensors import Array
from rolltap.serving.process.startup import StartupError
from rolltap.tap._attention import Lens
from rolltap.worker.backends.torch import sequences
from rolltap.worker.backends.torch.model import Through, context_length, forward
from rolltap.worker.backends.torch.replay_rows import Choices
from rolltap.worker.backends.torch.runners.kv_pages import PAGE_TOKENS, KVMemory
from rolltap.worker.backends.torch.runners.packed_attention import PackedAttention, Piece, slots_of
from rolltap.worker.backends.torch.runners.trial import new_pool, use_packed_attention
from rolltap.worker.backends.torch.sequences import Span

_CPU_CACHE_BYTES = 4096 * MIB
# Of the memory that is free once the weights are loaded. The rest is for a step's own tensors.
_CUDA_CACHE_SHARE = 0.7

# Is told the spans of each forward pass, and its attention if that is not the model's own.
Watch: TypeAlias = Callable[[Sequence[Span], Lens | None], Through]


class Runner(Protocol):
    def run(self, spans: Sequence[Span], watch: Watch) -> Tensor:
        """Returns logits [the spans' `logits` rows, vocabulary]."""

    def replay(self, wanted: Sequence[tuple[sequences.Sequence, int, int]]) -> list[dict[str, Array]]:
        """For each (sequence, start, end), the model's choices at those positions, as int32 [end - start, layers, k].

        The keys are "routed_experts" and "indexer_topk", where the model has them. The sequence must hold its memory.
        """


class PackedRunner:
    """Runs all of a step's tokens as one batch [1, N]. Raises UnsupportedModelError if that would be wrong."""

    def __init__(self, model: Any, choices: Choices, kv_cache_mb: float | None, max_running: int) -> None:
        self._model = model
        self._choices = choices
        shape = use_packed_attention(model)
        context = context_length(model)
        page_bytes = PAGE_TOKENS * (2 * math.prod(shape) * model.dtype.itemsize + choices.row_bytes)
        most = max_running * math.ceil(context / PAGE_TOKENS)
        page_count = count_pages(model.device, kv_cache_mb, page_bytes, least=1, most=most)
        self.context_length = min(context, page_count * PAGE_TOKENS)
        self.cache_bytes: int = page_count * page_bytes
        self.memory = KVMemory(page_count)
        try:
            self._pool = new_pool(model, shape, page_count)
            self._rows = choices.new_rows(page_count * PAGE_TOKENS)  # by slot, so a cached page brings its own
        except RuntimeError:
            raise _no_room(model.device, self.cache_bytes) from None

    @torch.inference_mode()
    def run(self, spans: Sequence[Span], watch: Watch) -> Tensor:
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
        if self._choices.row_bytes:
            self._rows.index_copy_(0, attention.written, self._choices.last_pass(positions))
        return logits

    @torch.inference_mode()
    def replay(self, wanted: Sequence[tuple[sequences.Sequence, int, int]]) -> list[dict[str, Array]]:
        slots = slots_of(
            [Piece(sequence.table.pages, start, end) for sequence, start, end in wanted], self._rows.device
        )
        return self._choices.to_host(self._rows[slots], [end - start for _, start, end in wanted])

    def _copy_pages(self, copies: list[tuple[int, int]]) -> None:
        if copies:
            sources, targets = torch.tensor(copies, device=self._pool.device).T
            for slots in (self._pool, self._rows[None]):
                pages = slots.unflatten(1, (self.memory.page_count, PAGE_TOKENS))
                pages[:, targets] = pages[:, sources]  # all are read before any is written: a source may be a target


def count_pages(device: torch.device, kv_cache_mb: float | None, page_bytes: int, *, least: int, most: int) -> int:
    """How many pages the budget has. Fewer than `least` are of no use, and the default gives no more than `most`."""
    free = math.inf
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device)[0]
    if kv_cache_mb is None:
        count = min(int((_CPU_CACHE_BYTES if device.type == "cpu" else free * _CUDA_CACHE_SHARE) // page_bytes), most)
    else:
        count = int(kv_cache_mb * MIB // page_bytes)
    if count < least:
        enough = math.ceil(1000 * least * page_bytes / MIB) / 1000
        raise StartupError(f"the KV cache holds no tokens: set --kv-cache-mb to {enough} or more")
    if count * page_bytes > free:
        raise _no_room(device, count * page_bytes)
    return count


def _no_room(device: torch.device, size: int) -> StartupError:
    return StartupError(f"{device} has no room for a KV cache of {size // MIB} MiB: lower --kv-cache-mb")
