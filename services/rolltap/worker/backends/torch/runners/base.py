"""What every runner does, and how large its KV cache may be. Only a runner knows how the model keeps its state."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from rolltap._wire.channels import MIB
from rolltap._wire.tensors import Array
from rolltap.serving.process.startup import StartupError
from rolltap.tap._attention import Lens
from rolltap.worker.backends.shared.sequences import DecodeSequence, TokenSpan
from rolltap.worker.backends.torch.model import Through

_CPU_CACHE_BYTES = 4096 * MIB
# The KV cache's default share of the GPU memory that the weights leave free. The rest is for a step's own tensors.
_CUDA_CACHE_SHARE = 0.7

# Called before each forward pass with its spans, and with its attention if the runner replaces the model's. Returns the
# function that runs the pass, which is where capture adds its hooks.
PassWatcher: TypeAlias = Callable[[Sequence[TokenSpan], Lens | None], Through]


class Runner(Protocol):
    def run(self, spans: Sequence[TokenSpan], watch: PassWatcher) -> Tensor:
        """Runs the spans, and returns logits [rows, vocabulary] for the last `logits` positions of each, in order."""

    def replay(self, wanted: Sequence[tuple[DecodeSequence, int, int]]) -> list[dict[str, Array]]:
        """Returns the replay rows of each (sequence, start, end), as int32 [end - start, layers, k].

        The keys are "routed_experts" and "indexer_topk", where the model has them. The sequence must hold its memory.
        """

    def release_cache(self) -> None:
        """Frees the KV cache's memory. The cache is empty."""

    def restore_cache(self) -> None:
        """Allocates the KV cache on the model's device."""


def count_pages(device: torch.device, kv_cache_mb: float | None, page_bytes: int, *, least: int, most: int) -> int:
    """Returns how many pages fit in --kv-cache-mb, or in the default budget, which gives at most `most`.

    Raises StartupError if that is fewer than `least`, or more than the device has room for.
    """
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
        raise no_room(device, count * page_bytes)
    return count


def no_room(device: torch.device, size: int) -> StartupError:
    return StartupError(f"{device} has no room for a KV cache of {size // MIB} MiB: lower --kv-cache-mb")
