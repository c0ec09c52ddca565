"""Calls the `PassHook` around each of SGLang's forward passes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsMetadata, LogitsProcessor
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel, get_schedule
from torch import Tensor

from rolltap._wire.channels import MIB
from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.engine.inside.hook import ModelShape, PassHook, PassOutput
from rolltap.worker.backends.engine.inside.module_sites import find_layers
from rolltap.worker.backends.engine.messages import Span
from rolltap.worker.backends.engine.process.messages import Launch
from rolltap.worker.backends.sglang.inside.experts import ExpertsCapturer, find_experts
from rolltap.worker.backends.sglang.inside.sites import ModelSites

# SGLang would take most of the machine's memory, and write to all of it at once.
_CPU_CACHE_MB = 2048


class Passes:
    """`run`, `sample` and `size_cache` wrap functions of SGLang's, which they get as their first argument."""

    def __init__(self, launch: Launch, runner: Any, prefill_tokens: int) -> None:
        self._config, self._runner = launch.config, runner
        self._reports = get_parallel().tp_rank == 0
        _check_attention(runner.model)
        text = runner.model_config.hf_text_config
        layers = find_layers(runner.model, text.num_hidden_layers, RadixAttention)
        expert_layers, per_token = find_experts(layers)
        self._shape = ModelShape(
            device=torch.device(runner.device, runner.gpu_id) if runner.device != "cpu" else torch.device("cpu"),
            dtype=runner.model_config.dtype,
            vocab_size=text.vocab_size,
            hidden_size=text.hidden_size,
            layer_count=text.num_hidden_layers,
            # A mixed pass also has a token of each request that is decoding.
            max_pass_tokens=prefill_tokens + (get_schedule().max_running_requests or 2 * self._config.max_running),
            expert_layers=expert_layers,
            experts_per_token=per_token,
        )
        self.hook = PassHook(launch.hook_settings, self._shape, reports=self._reports)
        self.capturer = ExpertsCapturer(self.hook.experts) if self.hook.experts else None
        self._sites = ModelSites(self.hook.rows, runner.model, layers) if self.hook.rows and layers else None
        # A prefix that comes back from host memory lands in other slots.
        self._keeps_experts = not (get_memory().enable_hierarchical_cache or get_memory().enable_hisparse)
        self._batch: Any = None
        self._head: tuple[Any, Tensor, Any] | None = None
        for module in runner.model.modules():
            if isinstance(module, LogitsProcessor):
                module.register_forward_pre_hook(self._keep_head, with_kwargs=True)

    def size_cache(self, size: Callable[..., Any], configurator: Any, budget_bytes: int, **options: Any) -> Any:
        """SGLang takes the cache's size only in tokens or as a share of the device, and knows nothing of our tables."""
        if self._config.kv_cache_mb:
            if (wanted := int(self._config.kv_cache_mb * MIB)) > budget_bytes:
                raise StartupError(f"only {budget_bytes // MIB} MiB are free for the KV cache: lower --kv-cache-mb")
            return size(configurator, wanted, **options)
        if self._shape.device.type == "cpu":
            budget_bytes = min(budget_bytes, _CPU_CACHE_MB * MIB)
        if self._keeps_experts and self.hook.experts:
            slot_bytes = self._shape.layer_count * self._shape.experts_per_token * torch.int16.itemsize
            budget_bytes -= slot_bytes * size(configurator, budget_bytes, **options).max_total_num_tokens
        return size(configurator, budget_bytes, **options)

    def connect(self) -> None:
        slots = self._runner.runner_ids.capture_token_capacity(self._runner.max_token_pool_size)
        self.hook.connect(slots if self._keeps_experts and self._reports else 0)

    def run(self, forward: Callable[..., Any], worker: Any, batch: Any, *arguments: Any, **options: Any) -> Any:
        """It runs on the stream of the pass, and reads only lengths that are on the host."""
        if batch is None:  # a warm-up
            return forward(worker, batch, *arguments, **options)
        if batch.forward_mode.is_decode():
            ranges = [(length - 1, length) for length in batch.seq_lens_cpu.tolist()]
        else:
            ranges = [(start, start + size) for start, size in zip(batch.prefix_lens, batch.extend_lens, strict=True)]
        self.hook.before([Span(request.rid, *each) for request, each in zip(batch.reqs, ranges, strict=True)])
        if self._sites:
            self._sites.begin()
        self._batch = batch
        try:
            return forward(worker, batch, *arguments, **options)
        finally:
            self._batch = self._head = None

    def sample(self, sample: Callable[..., Any], pipeline: Any, output: Any, *arguments: Any, **options: Any) -> Any:
        if (batch := self._batch) is None:
            return sample(pipeline, output, *arguments, **options)
        if self._sites:
            self._sites.finish()
        logits = output.next_token_logits[: len(batch.reqs)]
        return self.hook.after(PassOutput(logits, self._logits_at, batch.out_cache_loc, partial(self._slots_of, batch)))

    def _keep_head(self, processor: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        """Only a prefill scores tokens, and SGLang computes a prefill's logits outside of its graphs."""
        if not torch.compiler.is_compiling() and self._batch is not None:
            named = dict(zip(("input_ids", "hidden_states", "lm_head"), arguments, strict=False), **options)
            self._head = processor, named["hidden_states"], named["lm_head"]

    def _logits_at(self, rows: Tensor) -> Tensor:
        assert self._head
        processor, hidden_states, lm_head = self._head
        with torch.no_grad():
            output = processor.forward(None, hidden_states[rows], lm_head, LogitsMetadata(ForwardMode.DECODE))
        logits: Tensor = output.next_token_logits
        return logits

    def _slots_of(self, batch: Any, number: int, start: int, end: int) -> Tensor:
        # Without this event, the scheduler's stream waits for the whole pass before it writes to the table.
        self._runner.shared_read_done_event = None
        slots: Tensor = batch.req_to_token_pool.req_to_token[batch.reqs[number].kv.req_pool_idx, start:end]
        return slots


def _check_attention(model: torch.nn.Module) -> None:
    is_capped = any(isinstance(module, RadixAttention) and module.logit_cap for module in model.modules())
    if is_capped and get_exec().kernel.attention_backend == "torch_native":
        raise StartupError("SGLang's torch_native attention ignores this model's attention softcap: use a GPU")
