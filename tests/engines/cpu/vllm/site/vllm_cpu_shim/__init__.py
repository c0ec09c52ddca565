"""Lets vLLM's CUDA wheel run on a CPU. A `vllm.general_plugins` entry point calls `register` in each process."""

import os

import torch

from vllm_cpu_shim import batch_kernels, model_kernels, sampler_kernels

_BLOCK_TOKENS = 16  # as on a GPU


def register():
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform

    ops = torch.ops._C
    ops.init_cpu_memory_env = _start_rank
    ops.cpu_topk_topp_exact = sampler_kernels.filter_logits
    ops.get_scheduler_metadata = lambda *_: torch.empty(0)
    ops.cpu_attn_reshape_and_cache = model_kernels.write_cache
    ops.cpu_attention_with_kv_cache = model_kernels.attend
    ops.prepack_moe_weight = lambda weight, out, isa: out.copy_(weight)
    ops.cpu_fused_moe = model_kernels.run_experts
    ops.gelu_new = ops.gelu_fast = ops.gelu_quick = None  # their layers look these up, and never call them

    update = CpuPlatform.check_and_update_config
    CpuPlatform.check_and_update_config = staticmethod(lambda config: _update_config(update, config))
    # For speed: vLLM inspects a model's class in a new process, which imports vLLM again.
    registry._run_in_subprocess = lambda function: function()


def _update_config(update, config):
    from vllm.config import CompilationMode

    config.compilation_config.custom_ops = ["none"]  # each layer runs its plain-torch form
    config.kernel_config.enable_jit_warmup = False
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        config.compilation_config.mode = CompilationMode.NONE
    else:
        from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass

        FixFunctionalizationPass.__call__ = lambda *_: None  # it rewrites only CUDA ops, and looks them all up
    # The tests need the schedule and the piecewise compiler that a GPU has. vLLM drops both on a CPU.
    as_on_gpu = config.scheduler_config.async_scheduling, config.compilation_config.mode
    update(config)
    config.scheduler_config.async_scheduling, config.compilation_config.mode = as_on_gpu
    config.compilation_config.compile_sizes = []
    if not config.cache_config.user_specified_block_size:
        config.cache_config.block_size, config.cache_config.user_specified_block_size = _BLOCK_TOKENS, True
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # for speed: a spawned rank imports vLLM again


def _start_rank(_memory_nodes):
    from vllm.v1.attention.backend import MultipleOf
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    # The stand-in for attention takes any size.
    CPUAttentionBackend.get_supported_head_sizes = staticmethod(list)
    CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_: [MultipleOf(_BLOCK_TOKENS)])
    batch_kernels.register()
    sampler_kernels.register()
