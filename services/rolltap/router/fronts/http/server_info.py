"""Describes a model's fleet as SGLang and vLLM describe one server.

Each value is chosen here. Nothing comes from a worker's own /server_info, which holds its launch flags and environment.
"""

from rolltap._wire.stamps import read_stamp
from rolltap.router.fronts.http.bodies import Json
from rolltap.router.served import ServedModel
from rolltap.serving.model.lora import MAX_ADAPTERS
from rolltap.v1.worker_pb2 import Capabilities, DescribeResponse

# The releases whose protocols the router speaks. Trainers choose features by these numbers.
SGLANG_VERSION, VLLM_VERSION = "1.0.1+rolltap", "0.36.0+rolltap"


def sglang_model_info(model: ServedModel) -> Json:
    stamp = model.fleet.shared.state.weight_version or _agreed({each.weight_version for each in _healthy(model)})
    return {
        **dict.fromkeys(("model_path", "served_model_name", "tokenizer_path"), model.name),
        "is_generation": True,
        "weight_version": read_stamp(stamp).name if stamp else None,
        "disaggregation_mode": "null",
    }


def sglang_server_info(model: ServedModel) -> Json:
    able = [each.capabilities for each in _healthy(model)]
    return {
        **sglang_model_info(model),
        "version": SGLANG_VERSION,
        "dtype": _dtype(model) or "auto",
        "context_length": model.info.context_length,
        "max_req_input_len": model.info.context_length - 1,
        "max_running_requests": sum(each.max_running for each in able),
        "tp_size": sum(not each.stopping for each in _healthy(model)),  # trainers size their weight group by it
        "pp_size": 1,
        "dp_size": 1,
        "enable_return_routed_experts": any(each.experts_per_token for each in able),
    }


def vllm_config(model: ServedModel) -> Json:
    able, dtype = [each.capabilities for each in _healthy(model)], _dtype(model)
    return {
        "model_config": {
            "model": model.name,
            "served_model_name": model.name,
            "dtype": f"torch.{dtype}" if dtype else "auto",
            "max_model_len": model.info.context_length,
            "max_logprobs": max((each.max_top_logprobs for each in able), default=0),
            "logprobs_mode": "processed_logprobs",  # the mode whose logprobs follow the temperature
            "return_sampling_mask": False,
            "enable_sleep_mode": not any(each.sleep_refusal for each in _healthy(model)),
        },
        "scheduler_config": {"max_num_seqs": sum(each.max_running for each in able)},
        # Each control call reaches every worker, so to a trainer the fleet is one replica.
        "parallel_config": {"data_parallel_size": 1},
        "weight_transfer_config": {"backend": "nccl"},
        "lora_config": _lora_config(able),
    }


def _lora_config(able: list[Capabilities]) -> Json | None:
    """What every worker that takes adapters has room for. TRL sends merged weights if this is None."""
    if not (takers := [each for each in able if each.max_adapters]):
        return None
    return {
        "max_lora_rank": min(each.max_adapter_rank for each in takers),
        "max_loras": min(MAX_ADAPTERS, *(each.max_adapters for each in takers)),
    }


def _healthy(model: ServedModel) -> list[DescribeResponse]:
    return [worker.description for worker in model.placement.workers if not worker.problem]


def _dtype(model: ServedModel) -> str | None:
    return _agreed({each.dtype for each in _healthy(model)})


def _agreed(values: set[str]) -> str | None:
    return values.pop() if len(values) == 1 else None
