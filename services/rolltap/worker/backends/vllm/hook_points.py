"""The parts of vLLM that this backend plugs into, with the parameters that it uses."""

TESTED_VERSION = "0.36.0"

_CORE = "vllm.v1.engine.core:EngineCore"
_RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"

HOOK_POINTS = {
    _CORE: ["vllm_config", "executor_class", "collect_stats", "executor_fail_callback"],
    f"{_CORE}.preprocess_add_request": ["request"],
    f"{_CORE}.post_step": ["model_executed"],
    f"{_CORE}.pause_scheduler": ["mode", "clear_cache"],
    f"{_CORE}.sleep": ["level"],
    f"{_CORE}.wake_up": ["tags"],
    f"{_CORE}.collective_rpc": ["method", "kwargs"],
    f"{_CORE}.add_lora": ["lora_request"],
    f"{_CORE}.remove_lora": ["lora_id"],
    "vllm.v1.request:Request.get_prefix_cache_hit_limit": [],
    "vllm.v1.core.sched.scheduler:Scheduler.get_kv_cache_usage": [],
    "vllm.v1.core.single_type_kv_cache_manager:get_kv_cache_kind": [],
    "vllm.v1.worker.gpu.input_batch:get_num_sampled_and_rejected": ["single_token"],
    "vllm.model_executor.layers.fused_moe.routed_experts_capturer:bind_routed_experts_capturer": ["model", "capturer"],
    f"{_RUNNER}.load_model": [],
    f"{_RUNNER}.initialize_kv_cache": ["kv_cache_config", "is_profiling"],
    f"{_RUNNER}.add_requests": ["scheduler_output"],
    f"{_RUNNER}.finish_requests": ["scheduler_output"],
    f"{_RUNNER}.prepare_inputs": [],
    f"{_RUNNER}.sample": ["hidden_states", "input_batch", "grammar_output"],
    f"{_RUNNER}.reload_weights": ["weights_path"],
}
