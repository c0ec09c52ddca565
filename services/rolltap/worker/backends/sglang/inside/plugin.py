"""Plugs rolltap into one rank, through SGLang's hook registry. A stock server never loads this module."""

import gc
import logging
import weakref
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.io_struct import LoRAUpdateOutput
from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, get_schedule

from rolltap.worker.backends.engine.process.lifetime import ending_on_failure
from rolltap.worker.backends.engine.process.messages import Launch, Ready
from rolltap.worker.backends.sglang.inside.passes import Passes
from rolltap.worker.backends.sglang.inside.weights import WeightLoads
from rolltap.worker.backends.sglang.names import LOAD_FILE, PLAN, REUSABLE, TITLE


def run_rank(launch: Launch, *arguments: Any) -> None:
    """The body of a rank's process."""
    if launch.config.threads:
        torch.set_num_threads(launch.config.threads)
    RankScheduler.launch = launch
    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler", RankScheduler, HookType.REPLACE)
    # SGLang would leave a file in /dev/shm.
    HookRegistry.register(
        "sglang.srt.managers.load_snapshot.shm_path_for", lambda _: str(launch.folder / LOAD_FILE), HookType.REPLACE
    )
    _wrap("model_loader.loader.DefaultModelLoader.load_weights_only", RankScheduler.weight_loads.load)
    _wrap(
        "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager.update_weights_from_disk",
        RankScheduler.weight_loads.update,
    )
    with ending_on_failure(TITLE, launch.folder, logging.INFO):
        run_scheduler_process(*arguments)


def _wrap(target: str, hook: Callable[..., Any]) -> None:
    HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


class RunRequest(Req):  # type: ignore[misc]
    def _compute_max_prefix_len(self, input_len: int) -> int:
        limit: int = super()._compute_max_prefix_len(input_len)
        reusable: int | None = self.sampling_params.custom_params[REUSABLE]
        return limit if reusable is None else min(limit, reusable)


class RankScheduler(Scheduler):  # type: ignore[misc]
    launch: Launch
    weight_loads = WeightLoads()

    def __init__(self, *arguments: Any) -> None:
        self._unloads: list[Any] = []
        with ending_on_failure(TITLE, self.launch.folder, logging.INFO):
            super().__init__(*arguments)

    def run_event_loop(self) -> None:
        gc.freeze()  # or each full collection, as in a flush, walks all of SGLang's modules
        with ending_on_failure(TITLE, self.launch.folder, logging.ERROR):
            super().run_event_loop()

    def init_memory_pools(self) -> None:
        """The model has loaded, and SGLang has yet to size the KV cache and record its graphs."""
        self.init_chunked_prefill()
        # Without chunks, a pass takes whole prompts until they exceed `max_prefill_tokens`.
        unchunked = get_schedule().max_prefill_tokens + self.model_config.context_len
        self._passes = Passes(self.launch, self.tp_worker.model_runner, self.chunked_prefill_size or unchunked)
        _wrap("managers.tp_worker.TpModelWorker.forward_batch_generation", self._passes.run)
        _wrap("sampling.sampling_pipeline.SamplingPipeline.sample", self._passes.sample)
        _wrap("mem_cache.kv_cache_configurator.KVCacheConfigurator.config_from_budget", self._passes.size_cache)
        _wrap("state_capturer.routed_experts.RoutedExpertsCapturer.create", lambda *_, **__: self._passes.capturer)
        HookRegistry.apply_hooks()
        super().init_memory_pools()

    def init_model_worker(self) -> None:
        super().init_model_worker()
        # SGLang keeps a margin of five tokens, which only its speculative decoding needs.
        self.max_req_input_len = self.max_req_len - 1
        self._passes.connect()
        self.weight_loads.runner = self.tp_worker.model_runner

    def get_init_info(self) -> dict[str, Any]:
        # To admit a request, SGLang rounds its prompt up to whole pages and wants one more page free.
        context_length = min(self.max_req_len, self.max_total_num_tokens - 2 * self.page_size)
        dtype = str(self.model_config.dtype).removeprefix("torch.")
        ready = Ready(context_length, dtype, self.weight_loads.refusal(), self._sleep_refusal())
        return {**super().get_init_info(), "rolltap": ready}

    def _sleep_refusal(self) -> str | None:
        """Without the backup, SGLang would discard the weights. On a CPU it frees nothing."""
        features = get_exec().features
        if self.tp_worker.model_runner.device == "cpu" or (
            features.enable_memory_saver and features.enable_weights_cpu_backup
        ):
            return None
        return "start the worker with --backend-option enable_memory_saver=true and enable_weights_cpu_backup=true"

    def load_lora_adapter(self, recv_req: Any) -> Any:
        self._unload_unused()
        return super().load_lora_adapter(recv_req)

    def unload_lora_adapter(self, recv_req: Any) -> Any:
        """A stopped run may take one more pass, which needs its adapter. A later change of adapters unloads that."""
        self._unloads.append(recv_req)
        self._unload_unused()
        return LoRAUpdateOutput(success=True)

    def _unload_unused(self) -> None:
        batches = filter(None, (self.running_batch, self.last_batch))
        requests = [*self.waiting_queue, self.chunked_req, *(each for batch in batches for each in batch.reqs)]
        in_use = {request.lora_id for request in requests if request}
        for unload in [each for each in self._unloads if each.lora_id not in in_use]:
            self._unloads.remove(unload)
            super().unload_lora_adapter(unload)

    def _create_generation_req(self, recv_req: Any, *arguments: Any, **options: Any) -> RunRequest:
        request = RunRequest(*arguments, **{**options, "eos_token_ids": None})
        self._passes.hook.add_run(request.rid, request.sampling_params.custom_params[PLAN])
        # A request ends in many places, and may still be in a pass afterwards. Once nothing refers to it, it is not.
        weakref.finalize(request, self._passes.hook.drop_run, request.rid)
        return request
