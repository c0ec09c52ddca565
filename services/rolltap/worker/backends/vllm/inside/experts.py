"""Takes the routed experts from vLLM's routers, which give them before any mapping to physical experts."""

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.routed_experts_capturer import bind_routed_experts_capturer
from vllm.v1.core.single_type_kv_cache_manager import get_kv_cache_kind

from rolltap.worker.backends.engine.inside.experts import ExpertTap

log = logging.getLogger(__name__)


class ExpertRelay:
    """Takes the place of vLLM's `RoutedExpertsCapturer`."""

    def __init__(self, model: nn.Module) -> None:
        self.tap: ExpertTap | None = None
        # vLLM sets this for a model that routes its tokens in another order than the pass's.
        self.restore_rows: Callable[[Tensor, Any], Tensor] | None = None
        try:
            self.layers: list[int] = bind_routed_experts_capturer(model, self)
        except ValueError as failure:  # a dense model, or a kernel that hides its routing
            log.info("no routed experts: %s", failure)
            self.layers = []

    def capture(self, layer: int, expert_ids: Tensor) -> None:
        if self.tap:
            restore = self.restore_rows
            self.tap.note(layer, restore(expert_ids, get_forward_context()) if restore else expert_ids)


def group_with_every_position(kv_cache_config: Any) -> int | None:
    """The number of a KV cache group in which a pass wrote the slot of every position that a prefix hit reuses.

    A sliding window frees its old blocks, and a hit that ends inside a block is served from a copy of that block.
    """
    for number, group in enumerate(kv_cache_config.kv_cache_groups):
        kind = get_kv_cache_kind(group.manager_config, group.kv_cache_specs.values()).value
        hits_whole_blocks = kv_cache_config.cache_hit_alignment_tokens % group.block_size == 0
        if kind in ("full_attention", "mla_attention") and group.uses_slot_mapping and hits_whole_blocks:
            return number
    return None
