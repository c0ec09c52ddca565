"""The parts of SGLang that this backend overrides or calls, with the parameters that it depends on."""

TESTED_VERSION = "1.0.1"

_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"

HOOK_POINTS: dict[str, list[str]] = {
    "sglang.srt.plugins.hook_registry:HookRegistry.register": ["hook_type"],
    "sglang.srt.server_args:ServerArgs._NS_BY_FIELD": [],
    "sglang.srt.entrypoints.engine:Engine.init_tokenizer_manager_func": ["port_args"],
    "sglang.srt.entrypoints.engine:Engine.run_scheduler_process_func": [],
    "sglang.srt.entrypoints.engine:Engine._launch_detokenizer_subprocesses": [],
    "sglang.srt.managers.load_snapshot:shm_path_for": [],
    f"{_SCHEDULER}.init_memory_pools": [],
    f"{_SCHEDULER}.init_model_worker": [],
    f"{_SCHEDULER}.init_chunked_prefill": [],
    f"{_SCHEDULER}.get_init_info": [],
    f"{_SCHEDULER}._create_generation_req": ["recv_req"],
    "sglang.srt.managers.req:Req": ["eos_token_ids"],
    "sglang.srt.managers.req:Req._compute_max_prefix_len": ["input_len"],
    "sglang.srt.managers.tp_worker:TpModelWorker.forward_batch_generation": ["batch"],
    "sglang.srt.sampling.sampling_pipeline:SamplingPipeline.sample": ["logits_output"],
    "sglang.srt.layers.logits_processor:LogitsProcessor.forward": ["hidden_states", "lm_head"],
    "sglang.srt.layers.layer_boundary.stage:StageBoundary.prepare": ["forward_batch"],
    "sglang.srt.state_capturer.routed_experts:RoutedExpertsCapturer.create": [],
    "sglang.srt.state_capturer.routed_experts:RoutedExpertsCapturer.capture": ["layer_id", "topk_indices"],
    "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator.config_from_budget": ["budget_bytes"],
    "sglang.srt.model_loader.loader:DefaultModelLoader.load_weights_only": ["model", "weights"],
    "sglang.srt.model_executor.model_runner:ModelRunner.recapture_decode_cuda_graph": [],
    "sglang.srt.model_executor.model_runner:ModelRunner.init_prefill_cuda_graph": [],
    f"{_UPDATER}.update_weights_from_disk": [],
    f"{_UPDATER}.release_memory_occupation": [],
    f"{_UPDATER}.resume_memory_occupation": [],
}
