"""Turns the worker's settings into vLLM's config, and refuses the options under which a result would be wrong."""

import dataclasses
import hashlib
from operator import attrgetter
from pathlib import Path
from typing import Any, get_args

import pydantic
import torch
from vllm.config.lora import MaxLoRARanks
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.engine import inside
from rolltap.worker.backends.engine.load_formats import check_load_format
from rolltap.worker.backends.engine.messages import HookSettings, unpack
from rolltap.worker.backends.engine.process.messages import Launch
from rolltap.worker.config import WorkerConfig

_SPLIT = "a rank would hold only part of a pass; use tensor_parallel_size, and more workers"
_ONE_TOKEN = "rolltap samples one token in each pass"
_OWN_SAMPLER = "rolltap's sampler takes the place of vLLM's"
_STALE = "rolltap needs all of a request's keys and values in this engine"
_SKIPS = "some layers would skip some of a pass's tokens"
_ONE_MACHINE = "a worker's ranks must be on its own machine"

# Each of these must keep vLLM's default, or be off. The key says why.
_REFUSED = {
    _ONE_TOKEN: "speculative_config spec_method spec_model spec_tokens diffusion_config runner convert pooler_config",
    _SPLIT: "pipeline_parallel_size data_parallel_size prefill_context_parallel_size enable_dbo ubatch_size",
    _ONE_MACHINE: "nnodes node_rank",
    _STALE: "kv_transfer_config kv_offloading_size ec_transfer_config",
    _SKIPS: "kv_sharing_fast_prefill swa_bounded_replay",
    _OWN_SAMPLER: "logits_processors masked_token_ids watermark_config enable_batch_sharded_sampling "
    "generation_config override_generation_config enable_trace_replay",
    "each request chooses its own outputs": "max_logprobs logprobs_mode return_sampling_mask "
    "enable_return_routed_experts aux_output_config",
    "use --max-adapters and --max-adapter-rank": "enable_lora max_lora_rank max_cpu_loras lora_target_modules "
    "default_mm_loras",
    "rolltap's own extension runs there": "worker_extension_cls",
    "the worker keeps the queue; set --max-waiting": "max_num_queued_reqs max_num_queued_tokens",
    "use --model": "model model_weights",
    "use --served-name": "served_model_name",
    "use --trust-remote-code": "trust_remote_code",
}
_REASONS = {name: reason for reason, names in _REFUSED.items() for name in names.split()}
# A model, the environment or a nested config can switch these on too.
_REFUSED_IN_CONFIG = {
    "speculative_config": _ONE_TOKEN,
    "model_config.is_diffusion": _ONE_TOKEN,
    "model_config.is_encoder_decoder": "rolltap serves causal language models",
    "parallel_config.use_ray": _ONE_MACHINE,
    "cache_config.kv_sharing_fast_prefill": _SKIPS,
}
# On a CPU, vLLM would ask for nearly all of the machine's memory, and fail if any other program has some.
_CPU_CACHE_MB = 1024


def engine_config(launch: Launch) -> Any:
    """Returns a `VllmConfig`."""
    values = _lora_arguments(launch) | engine_arguments(launch.config)
    values["worker_extension_cls"] = "rolltap.worker.backends.vllm.inside.extension.RolltapExtension"
    values["additional_config"] = values.get("additional_config", {}) | {"rolltap": _compile_key(launch)}
    vllm_config = EngineArgs(**values).create_engine_config()
    for path, reason in _REFUSED_IN_CONFIG.items():
        if attrgetter(path)(vllm_config):
            raise StartupError(f"vLLM sets {path} for this model and these options, which is refused: {reason}")
    return vllm_config


def engine_arguments(config: WorkerConfig) -> dict[str, Any]:
    """vLLM's arguments, without those that put rolltap's code in it."""
    options = dict(_checked(name.replace("-", "_"), value) for name, value in config.backend_options.items())
    values = _from_config(config, options) | options
    check_load_format(values["load_format"])
    return values


def _checked(name: str, value: object) -> tuple[str, Any]:
    if not (field := next((each for each in dataclasses.fields(EngineArgs) if each.name == name), None)):
        raise StartupError(f"vLLM has no argument {name}: remove it from --backend-option")
    if name in _REASONS and value and value != field.default:
        raise StartupError(f"--backend-option {name} is refused: {_REASONS[name]}")
    if value is None or isinstance(value, dict):  # vLLM makes a config of a dict, which checks its own fields
        return name, value
    try:
        checker: Any = pydantic.TypeAdapter(tuple[field.type], config={"arbitrary_types_allowed": True})  # type: ignore[name-defined]
        return name, checker.validate_python([value])[0]
    except pydantic.ValidationError as failure:
        raise StartupError(f"--backend-option {name} cannot be {value!r}: {failure.errors()[0]['msg']}") from None


def _from_config(config: WorkerConfig, options: dict[str, Any]) -> dict[str, Any]:
    on_cpu = current_platform.is_cpu()
    gpus = [] if on_cpu else [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if config.device not in ["auto", *(["cuda", *gpus] if gpus else ["cpu"])]:
        raise StartupError(f"vLLM finds no device {config.device!r} here: check --device")
    cache_mb = config.kv_cache_mb or (on_cpu and "gpu_memory_utilization" not in options and _CPU_CACHE_MB)
    step_tokens = options.get("max_num_batched_tokens") or config.max_step_tokens
    values = {
        "model": config.model,
        "runner": "generate",
        "trust_remote_code": config.trust_remote_code,
        "dtype": "float32" if on_cpu and config.dtype == "auto" else config.dtype,
        "kv_cache_memory_bytes": int(cache_mb * 2**20) or None,
        "max_model_len": -1,  # the model's own, or less if the KV cache cannot hold that
        "max_num_batched_tokens": step_tokens,
        "max_num_seqs": min(config.max_running, step_tokens),
        "load_format": "safetensors",
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "generation_config": "vllm",
        "swa_bounded_replay": False,
        "use_tqdm_on_load": False,
    }
    if config.device in gpus:
        first = gpus.index(config.device)
        values["device_ids"] = [*range(first, first + options.get("tensor_parallel_size", 1))]
    return values


def _lora_arguments(launch: Launch) -> dict[str, Any]:
    config, targets = launch.config, unpack(launch.hook_settings, HookSettings).adapter_targets
    if not targets:
        return {}
    ranks = [rank for rank in get_args(MaxLoRARanks) if rank >= config.adapter_rank_limit]
    if not ranks:
        raise StartupError(f"vLLM takes a --max-adapter-rank of at most {max(get_args(MaxLoRARanks))}")
    return {
        "enable_lora": True,
        "max_lora_rank": min(ranks),
        "max_loras": config.adapter_limit,
        "max_cpu_loras": config.adapter_limit + 1,  # an update holds two versions of one adapter
        "lora_target_modules": list(targets),
    }


def _compile_key(launch: Launch) -> str:
    """vLLM finds a compiled model in its cache by its config, which must therefore say what rolltap adds to it."""
    digest = hashlib.sha256(bytes([bool(unpack(launch.hook_settings, HookSettings).buffer_bytes)]))
    for folder in (Path(inside.__file__).parent, Path(__file__).with_name("inside")):
        for file in sorted(folder.glob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()
