"""The runner for models that packing would get wrong: a forward pass for each sequence, on a cache of its own."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rolltap._wire.tensors import Array
from rolltap.worker.backends.shared.sequences import DecodeSequence, TokenSpan
from rolltap.worker.backends.torch.model import context_length
from rolltap.worker.backends.torch.replay_rows import ReplayRows
from rolltap.worker.backends.torch.runners.base import PassWatcher, count_pages
from rolltap.worker.backends.torch.runners.cache_memory import CacheMemory, Footprint
from rolltap.worker.backends.torch.runners.cache_model import CacheModel
from rolltap.worker.backends.torch.runners.kv_pages import PAGE_TOKENS


class CacheRunner:
    """Raises UnsupportedModelError if the model gives wrong results on its own cache too."""

    def __init__(self, model: Any, replay_rows: ReplayRows, kv_cache_mb: float | None, max_running: int) -> None:
        self._replay_rows = replay_rows
        self._cached = CacheModel(model)
        size = Footprint(self._cached.footprint.fixed, self._cached.footprint.per_token + replay_rows.row_bytes)
        context = context_length(model)
        # The default budget is doubled, so that each running sequence can also leave an idle cache.
        most = 2 * max_running * size.pages(context)
        page_count = count_pages(model.device, kv_cache_mb, size.page_bytes, least=size.pages(2), most=most)
        self.context_length = int(min(context, size.tokens(page_count)))
        self.cache_bytes = page_count * size.page_bytes
        self.memory = CacheMemory(size, page_count, math.inf if self._cached.takes_chunks else PAGE_TOKENS)

    @torch.inference_mode()
    def run(self, spans: Sequence[TokenSpan], watch: PassWatcher) -> Tensor:
        return torch.cat([logits for span in spans for logits in self._run(span, watch)])

    @torch.inference_mode()
    def replay(self, wanted: Sequence[tuple[DecodeSequence, int, int]]) -> list[dict[str, Array]]:
        rows = [self._rows(sequence)[start:end] for sequence, start, end in wanted]
        return self._replay_rows.to_host(torch.cat(rows), [len(each) for each in rows]) if rows else []

    def release_cache(self) -> None:
        """Each sequence allocates its own cache, so an empty cache holds no memory."""

    def restore_cache(self) -> None:
        """See `release_cache`."""

    def _run(self, span: TokenSpan, watch: PassWatcher) -> Iterator[Tensor]:
        past = self.memory.pasts[span.sequence]
        rows = [self._rows(span.sequence)]
        whole = self._cached.takes_chunks or not span.start
        for start, end in pairwise([span.start, span.end] if whole else range(span.start, span.end + 1)):
            wanted = max(end - max(start, span.end - span.logits), 0)
            tokens, through = (
                span.sequence.tokens(start, end),
                watch([TokenSpan(span.sequence, start, end, wanted)], None),
            )
            logits, past.cache = self._cached.forward(past.cache, tokens, start, wanted, through)
            rows.append(self._replay_rows.last_pass(range(start, end)))
            yield logits
        past.replay_rows = torch.cat(rows)

    def _rows(self, sequence: DecodeSequence) -> Tensor:
        rows = self.memory.pasts[sequence].replay_rows
        return self._replay_rows.new_rows(0) if rows is None else rows
