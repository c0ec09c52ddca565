"""Takes the routed experts from SGLang's routers, which report them before any mapping to physical experts."""

from collections.abc import Sequence

from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.runtime_context import get_exec
from torch import Tensor, nn

from rolltap.worker.backends.engine.inside.experts import ExpertTap


def find_experts(layers: Sequence[nn.Module]) -> tuple[list[int], int]:
    """Returns the layers that have experts, and how many a token takes. There are none if they cannot be read."""
    routers = [module.topk_config for layer in layers for module in layer.modules() if isinstance(module, TopK)]
    widths = {router.top_k - router.num_shared_topk_slots for router in routers}
    # With an all-to-all backend, each rank routes only its share of the tokens.
    if len(widths) != 1 or not get_exec().features.enable_return_routed_experts or not get_moe_a2a_backend().is_none():
        return [], 0
    sparse = [any(isinstance(module, TopK | FusedMoE) for module in layer.modules()) for layer in layers]
    return [number for number, has_experts in enumerate(sparse) if has_experts], widths.pop()


class ExpertsCapturer:
    """Takes the place of SGLang's `RoutedExpertsCapturer`, which copies every pass's rows to the host."""

    def __init__(self, tap: ExpertTap) -> None:
        self._tap = tap

    def capture(self, layer_id: int, topk_indices: Tensor) -> None:
        self._tap.note(layer_id, topk_indices)

    def on_forward_end(self, **_: object) -> None:
        """The `PassHook` takes the rows."""
