"""Guards SGLang's loading of weights, at start and in updates."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.layers.quantization.base_config import QuantizeMethodBase
from sglang.srt.managers.io_struct import ResumeMemoryOccupationReqInput
from sglang.srt.model_executor.model_runner_components.weight_updater import _unsupported_derived_weight_cache_error
from torch import Tensor, nn

from rolltap.serving.process.startup import StartupError

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"

# The ends of the names of large parameters that every checkpoint must fill.
_MATRICES = (
    *(f".{name}.weight" for name in ("embed_tokens", "qkv_proj", "o_proj", "gate_up_proj", "down_proj")),
    *(".w13_weight", ".w2_weight"),
)
_MARKABLE = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn)

# LoRA wraps a layer, and leaves only these two of its parameters under their own names.
_WRAPPED = re.compile(r"\.base_layer(?=\.(weight|bias)$)")

_Weights = Iterable[tuple[str, Tensor]]


class WeightLoads:
    """`load` and `update` wrap functions of SGLang's, which they get as their first argument."""

    def __init__(self) -> None:
        self.runner: Any = None  # set once the engine has started
        self._loadable: set[str] = set()

    def load(self, load: Callable[..., None], model: Any, weights: _Weights, *arguments: Any, **options: Any) -> None:
        """SGLang would serve a matrix that the checkpoint did not fill, with whatever its memory held.

        That happens if a tensor is missing, or if SGLang ignores part of the config, as it does with a Qwen3-MoE's
        `tie_word_embeddings` and `mlp_only_layers`.
        """
        self._loadable = _loadable_parameters(model)
        tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
        if tied and {_HEAD, _EMBEDDING} <= dict(model.named_parameters()).keys():
            weights = _with_head(weights)
        marked = {} if self.runner else _mark_matrices(model, _MATRICES if tied else (*_MATRICES, _HEAD))
        load(model, weights, *arguments, **options)
        for name, value in model.named_parameters():
            if name in marked and value is marked[name] and value.data[(0,) * value.ndim].float().isnan():
                raise StartupError(f"SGLang finds no weights for its {name} in this checkpoint")

    def refusal(self) -> str | None:
        """Says why an update would fail halfway, or leave old values in use."""
        if repacked := self._loadable - _loadable_parameters(self.runner.model):
            return f"SGLang has repacked {min(repacked)} for its quantized kernels, and cannot load it again"
        reason: str | None = _unsupported_derived_weight_cache_error(self.runner.model)
        return reason

    def update(self, update: Callable[..., Any], updater: Any, *arguments: Any) -> Any:
        """Only the first rank's reply is sent, so it must tell of a failure on any rank."""
        before = self._addresses()
        reply = update(updater, *arguments)
        replies, moved = zip(*control_request_all_gather_object((reply, self._addresses() != before)), strict=True)
        if any(moved) and self.runner.device != "cpu":  # a graph would read the tensors at their old addresses
            updater.resume_memory_occupation(ResumeMemoryOccupationReqInput())  # a recording needs the KV cache
            self.runner.init_prefill_cuda_graph()
            self.runner.recapture_decode_cuda_graph()
        return next((each for each in replies if not each.success), reply)

    def _addresses(self) -> list[int]:
        """Of every tensor that a module holds, since some that SGLang derives from weights are plain attributes."""
        return [
            value.data_ptr()
            for module in self.runner.model.modules()
            for values in (module._parameters, module._buffers, vars(module))
            for value in values.values()
            if isinstance(value, Tensor)
        ]


def _loadable_parameters(model: nn.Module) -> set[str]:
    """The parameters that know how to load their shard. It leaves out those that SGLang can unpack before a load."""
    never_unpacks = QuantizeMethodBase.restore_weights_before_loading
    return {
        _WRAPPED.sub("", name)
        for prefix, module in model.named_modules()
        if getattr(type(getattr(module, "quant_method", None)), "restore_weights_before_loading", None) is never_unpacks
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if hasattr(parameter, "weight_loader")
    }


def _mark_matrices(model: nn.Module, endings: tuple[str, ...]) -> dict[str, Tensor]:
    """Writes NaN into the first element of each, which is never padding."""
    marked: dict[str, Tensor] = {}
    for name, value in model.named_parameters():
        if name.endswith(endings) and value.dtype in _MARKABLE and value.numel() and not value.is_meta:
            value.data[(0,) * value.ndim] = torch.nan
            marked[name] = value
    return marked


def _with_head(weights: _Weights) -> Iterator[tuple[str, Tensor]]:
    """A checkpoint's own head still wins, as in transformers."""
    has_head = False
    for name, tensor in weights:
        yield name, tensor
        has_head |= name == _HEAD
        if name == _EMBEDDING and not has_head:
            yield _HEAD, tensor
