"""Turns the worker's settings into SGLang's arguments, and refuses those under which a result would be wrong."""

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils import configure_logger
from sglang.srt.utils.device import cpu_has_amx_support

from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.engine.load_formats import check_load_format
from rolltap.worker.config import WorkerConfig

_SPLIT = "a rank would hold only part of a pass; use tp_size, and more workers"
_STALE = "its cache would outlive a weight update"
_OWN_SAMPLER = "rolltap's sampler takes the place of SGLang's"
_ONE_TOKEN = "rolltap samples one token in each pass"
_REPLAYS = "it runs layers on other rows than the pass's own"

# Each of these must keep SGLang's default. The value says why.
_REFUSED = {
    **dict.fromkeys(("speculative_algorithm", "dllm_algorithm", "is_embedding"), _ONE_TOKEN),
    **dict.fromkeys(("nnodes", "node_rank", "use_ray"), "a worker's ranks must be on its own machine"),
    **dict.fromkeys(("pp_size", "dp_size", "attn_dp_size", "attn_cp_size", "enable_prefill_cp"), _SPLIT),
    **dict.fromkeys(("enable_layernorm_sp", "enable_attn_tp_input_scattered", "enable_two_batch_overlap"), _SPLIT),
    **dict.fromkeys(("hicache_storage_backend", "enable_lmcache", "enable_flexkv"), _STALE),
    "enable_unified_cache_external_linker": _STALE,
    **dict.fromkeys(("enable_watermark", "enable_custom_logit_processor"), _OWN_SAMPLER),
    **dict.fromkeys(("enable_encoder_swa_bounded_replay", "enable_decoder_swa_bounded_replay"), _REPLAYS),
    "disaggregation_mode": "a worker must both prefill and decode",
    "weight_cache_mode": "weights in SGLang's cache cannot be updated",
    "max_queued_requests": "the worker keeps the queue; set --max-waiting",
    "enable_return_indexer_topk": "this backend does not return indexer_topk",
}
# Whole groups of arguments, by SGLang's name for the group.
_REFUSED_GROUPS = {
    "serving": "SGLang's HTTP server and tokenizer do not run",
    "lora": "use --max-adapters and --max-adapter-rank",
}
_LORA_TUNING = ("lora_backend", "max_device_loras", "max_lora_chunk_size")
_WORKER_FLAGS = {"model_path": "--model", "trust_remote_code": "--trust-remote-code", "device": "--device"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"SGLang refuses --backend-option: {message}")


def server_arguments(config: WorkerConfig, adapter_targets: Sequence[str] = ()) -> Any:
    """Returns a resolved `ServerArgs`. SGLang's own command-line parser checks each value, and knows its aliases."""
    parser = _Parser(allow_abbrev=False, add_help=False)
    ServerArgs.add_cli_args(parser)
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    values = _from_config(config)
    if adapter_targets:
        values |= _lora_arguments(config, adapter_targets, on_cpu=values["device"] == "cpu")
    for name, value in config.backend_options.items():
        if not (action := actions.get(_flag(name))) or action.dest not in ServerArgs._NS_BY_FIELD:
            raise StartupError(f"SGLang has no argument {name}: remove it from --backend-option")
        if flag := _WORKER_FLAGS.get(action.dest):
            raise StartupError(f"--backend-option {name} is refused: use {flag}")
        if action.dest not in _LORA_TUNING and (reason := _REFUSED_GROUPS.get(ServerArgs._NS_BY_FIELD[action.dest])):
            raise StartupError(f"--backend-option {name} is refused: {reason}")
        if action.dest in _REFUSED and value not in (None, action.default):
            raise StartupError(f"--backend-option {name} is refused: {_REFUSED[action.dest]}")
        values.pop(action.dest, None)
        values[name] = value
    check_load_format(values["load_format"])

    words = [word for name, value in values.items() for word in _words(name, value, actions)]
    arguments = ServerArgs.from_cli_args(parser.parse_args(words))
    configure_logger(arguments)
    arguments.resolve_once()
    resolved = arguments.resolved_dict()
    for name, reason in _REFUSED.items():
        if resolved.get(name) and resolved[name] != parser.get_default(name):
            raise StartupError(f"SGLang sets {name} for this model and these options, which is refused: {reason}")
    return arguments


def _from_config(config: WorkerConfig) -> dict[str, Any]:
    device, _, index = config.device.partition(":")
    gpus = torch.cuda.device_count()
    if device == "auto":
        device = "cuda" if gpus else "cpu"
    elif config.device not in ["cpu", *["cuda"][:gpus], *(f"cuda:{each}" for each in range(gpus))]:
        raise StartupError(f"torch finds no device {config.device!r} here: check --device")
    on_cpu = device == "cpu"
    return {
        "model_path": config.model,
        "trust_remote_code": config.trust_remote_code,
        "device": device,
        "base_gpu_id": index or None,
        "dtype": "float32" if on_cpu and config.dtype == "auto" else config.dtype,
        "attention_backend": "torch_native" if on_cpu and not cpu_has_amx_support() else None,
        "max_running_requests": config.max_running,
        "chunked_prefill_size": config.max_step_tokens,
        "watchdog_timeout": config.max_step_seconds,
        "load_format": "safetensors",
        "skip_tokenizer_init": True,
        "grammar_backend": "none",
        "enable_return_routed_experts": True,  # some models then avoid kernels that hide the routing
        "sleep_on_idle": True,
        "log_level": "error",
    }


def _lora_arguments(config: WorkerConfig, targets: Sequence[str], *, on_cpu: bool) -> dict[str, Any]:
    return {
        "enable_lora": True,
        "max_lora_rank": config.adapter_rank_limit,
        "max_device_loras": config.adapter_limit + 1,  # the base weights take a slot too
        "lora_target_modules": list(targets),
        "lora_strict_loading": True,
        "lora_backend": "torch_native" if on_cpu else None,
    }


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _words(name: str, value: object, actions: Mapping[str, argparse.Action]) -> list[str]:
    flag = _flag(name)
    if value is None:
        return []
    if actions[flag].nargs == 0:
        if not isinstance(value, bool):
            raise StartupError(f"--backend-option {name} takes true or false, not {value!r}")
        return [flag] if value else [off for off in [_flag(f"no_{name}")] if off in actions]
    if isinstance(value, list) and actions[flag].nargs in ("+", "*"):
        return [flag, *map(str, value)]
    return [f"{flag}={value if isinstance(value, str) else json.dumps(value)}"]
