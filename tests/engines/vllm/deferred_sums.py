"""Run in vLLM's venv. Qwen3 in the form that Qwen3.5 and DeepSeek-V3.2 take on several GPUs, which no CPU can run.

Each block returns its rank's part of a sum, and the next norm adds the parts.
"""

from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM


def sum_input(norm):
    forward = norm.forward
    norm.forward = lambda parts, residual: forward(tensor_model_parallel_all_reduce(parts.clone()), residual)


class Declared(Qwen3ForCausalLM):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        layers = self.model.layers
        for layer, next_norm in zip(
            layers, [*(each.input_layernorm for each in layers[1:]), self.model.norm], strict=True
        ):
            layer.self_attn.o_proj.reduce_results = layer.mlp.down_proj.reduce_results = False
            sum_input(layer.post_attention_layernorm)
            sum_input(next_norm)


class Hidden(Qwen3ForCausalLM):
    """Only the first layer's MLP returns parts, and no attribute says so. The last layer's output is whole."""

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        down = self.model.layers[0].mlp.down_proj
        down.forward = lambda rows: (rows @ down.weight.T, None)
        sum_input(self.model.layers[1].input_layernorm)
