"""Calls the `PassHook` around each of vLLM's passes, and in place of its sampler."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from rolltap.worker.backends.engine.inside.hook import ModelShape, PassHook, PassOutput
from rolltap.worker.backends.engine.inside.module_sites import find_layers
from rolltap.worker.backends.engine.messages import Span
from rolltap.worker.backends.engine.process.lifetime import ending_on_failure
from rolltap.worker.backends.vllm.inside.experts import ExpertRelay, group_with_every_position
from rolltap.worker.backends.vllm.inside.sites import ModelSites
from rolltap.worker.backends.vllm.names import FOLDER_VARIABLE, PLAN, SETTINGS_VARIABLE, TITLE


class HookedRunner(GPUModelRunner):  # type: ignore[misc]
    """Goes in front of the class of the platform's own runner."""

    _hook: PassHook
    _sites: ModelSites | None = None
    _is_serving = False  # the requests before the first run are vLLM's own warm-up
    _slot_group: int | None = None  # the KV cache group by whose slots routed experts are kept

    def load_model(self, *arguments: Any, **options: Any) -> None:
        with ending_on_failure(TITLE, Path(os.environ[FOLDER_VARIABLE]), logging.INFO):
            super().load_model(*arguments, **options)
            config, experts = self.model_config, ExpertRelay(self.model)
            shape = ModelShape(
                device=self.device,
                dtype=self.dtype,
                vocab_size=self.vocab_size,
                hidden_size=config.get_hidden_size(),
                layer_count=config.get_total_num_hidden_layers(),
                max_pass_tokens=self.max_num_tokens,
                expert_layers=experts.layers,
                experts_per_token=config.get_num_experts_per_tok() if experts.layers else 0,
            )
            self._hook = PassHook(os.environ[SETTINGS_VARIABLE], shape, reports=_reports())
            experts.tap = self._hook.experts
            layers = find_layers(self.model, shape.layer_count, AttentionLayerBase)
            if self._hook.rows and layers:
                self._sites = ModelSites(self._hook.rows, self.model, layers)

    def initialize_kv_cache(self, kv_cache_config: Any, is_profiling: bool = False, **options: Any) -> None:
        super().initialize_kv_cache(kv_cache_config, is_profiling, **options)
        if is_profiling:
            return
        slot_count = 0
        if self._hook.experts and _reports() and not self.use_dcp:
            self._slot_group = group_with_every_position(kv_cache_config)
        if self._slot_group is not None:
            slot_count = kv_cache_config.num_blocks * self.block_tables.block_sizes[self._slot_group]
        self._hook.connect(slot_count)

    def add_requests(self, scheduler_output: Any) -> None:
        super().add_requests(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs:
            if plan := (request.sampling_params.extra_args or {}).get(PLAN):
                self._hook.add_run(request.req_id, plan)
                self._is_serving = True

    def finish_requests(self, scheduler_output: Any) -> None:
        super().finish_requests(scheduler_output)
        for run_id in scheduler_output.finished_req_ids:
            self._hook.drop_run(run_id)

    def prepare_inputs(self, *arguments: Any, **options: Any) -> Any:
        batch = super().prepare_inputs(*arguments, **options)
        if self._is_serving:
            starts = batch.num_computed_tokens_np
            ends = starts + batch.num_scheduled_tokens
            self._hook.before([*map(Span, batch.req_ids, starts.tolist(), ends.tolist())])
        return batch

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        if not self._is_serving:
            return super().sample(hidden_states, input_batch, grammar_output)

        def logits_at(rows: Tensor) -> Any:
            return self.model.compute_logits(hidden_states[rows])

        if self._sites:
            self._sites.finish(hidden_states)
        logits = self.model_state.compute_sample_logits(hidden_states[input_batch.logits_indices])
        tokens = self._hook.after(PassOutput(logits, logits_at, *self._slots(input_batch)))
        # A request that is still in its prompt counts as having sampled no token.
        sampled, rejected = get_num_sampled_and_rejected(
            input_batch.seq_lens.new_empty(input_batch.num_reqs),
            input_batch.seq_lens,
            input_batch.cu_num_logits,
            input_batch.idx_mapping,
            self.req_states.prefill_len.gpu,
            single_token=True,
        )
        return SamplerOutput(tokens.view(-1, 1), None, None, sampled, rejected), sampled, rejected

    def _slots(self, batch: Any) -> tuple[Any, ...]:
        """The last two fields of a `PassOutput`."""
        if (group := self._slot_group) is None:
            return ()
        tables = self.block_tables
        size, blocks = tables.block_sizes[group], tables.block_tables[group].gpu

        def slots_of(number: int, start: int, end: int) -> Tensor:
            positions = torch.arange(start, end, device=self.device)
            slots: Tensor = blocks[int(batch.idx_mapping_np[number])][positions // size] * size + positions % size
            return slots

        return tables.slot_mappings[group, : batch.num_tokens], slots_of


def _reports() -> bool:
    return not get_tensor_model_parallel_rank()
