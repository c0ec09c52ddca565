"""An `Engine` for faults that a real engine cannot be made to show. It runs on a thread of the test's process.

Each pass runs a packed batch through a Llama's or a Qwen3-MoE's blocks, and notes its rows to the real `PassHook`.
In place of keys and values, a sequence keeps each layer's input.
"""

import shutil
import threading
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory, mkdtemp

import torch
from transformers import AutoConfig

from rolltap.worker.backends.engine.inside.hook import ModelShape, PassHook, PassOutput
from rolltap.worker.backends.engine.interface import Run
from rolltap.worker.backends.engine.messages import HookSettings, Span, unpack
from rolltap.worker.backends.shared.residency import Resident
from tests.support import reference
from tests.support.activations import llama_block, mlp_values


@dataclass
class _Sequence:
    run: Run
    tokens: list
    computed: int = 0
    inputs: dict = field(default_factory=dict)  # by layer, for at least the computed positions
    output: list = field(default_factory=list)


class StandInEngine:
    """Its attributes plant the faults. It has no slots for experts, and its prefix cache holds ended runs."""

    context_length, dtype, update_refusal, sleep_refusal = 512, torch.float32, None, None

    def __init__(self, config, hook_settings, on_failure, misread=None):
        """`misread` maps a hook to the one whose values it gets, or to None for no values.

        A hook that maps to itself gets a copy, so that an edit of it is lost.
        """
        self.misread = misread or {}
        self.refusal = self.cause = None
        self.failing_loads = self.failing_wakes = 0
        self.resident = [Resident.EVERYTHING]  # what its device has held, the present last
        self.preempt_at = None  # the length at which a sequence is preempted once, and loses its last token
        self.noise = 0.0  # added to the logits of a prefill
        self.started, self.loaded = [], []
        self.most_runs = 0  # that it has held at once
        self.folder = unpack(hook_settings, HookSettings).folder
        self._folder = TemporaryDirectory()
        self._config = AutoConfig.from_pretrained(config.model)
        self._load(config.model)
        self._on_failure, self._step_tokens = on_failure, config.max_step_tokens
        self._sequences, self._cached = {}, []
        self._lock, self._closed = threading.Lock(), threading.Event()
        own = self._config
        layers = [n for n in range(own.num_hidden_layers) if n not in getattr(own, "mlp_only_layers", [n])]
        sizes = own.vocab_size, own.hidden_size, own.num_hidden_layers, config.max_step_tokens
        shape = ModelShape(torch.device("cpu"), self.dtype, *sizes, layers, getattr(own, "num_experts_per_tok", 0))
        self._hook = PassHook(hook_settings, shape, reports=True)
        self._hook.connect(0)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def start(self, runs):
        assert self.resident[-1] == Resident.EVERYTHING
        self.started += runs
        for run in runs:
            if self.refusal:
                self._on_failure(run.id, self.refusal)
                continue
            limit = min(len(run.token_ids) - 1, len(run.token_ids) if run.reusable is None else run.reusable)
            hits = [
                (_common(each.tokens[: each.computed], run.token_ids[:limit]), each.inputs)
                for each in self._cached
                if each.run.cache_salt == run.cache_salt
            ]
            hit, inputs = max(hits, default=(0, {}), key=lambda each: each[0])
            self._hook.add_run(run.id, run.plan)
            self._sequences[run.id] = _Sequence(run, list(run.token_ids), hit, dict(inputs))
            self.most_runs = max(self.most_runs, len(self._sequences))

    def stop(self, run_ids):
        for run_id in run_ids:
            self._end(run_id)

    def clear_cache(self):
        with self._lock:
            self._cached = []

    def move_memory(self, resident):
        assert not (self._sequences or self._cached)
        if resident and self.failing_wakes:
            self.failing_wakes -= 1
            raise RuntimeError("out of memory")
        self.resident.append(resident)

    def load_weights(self, folder):
        assert self.resident[-1] >= Resident.WEIGHTS
        if self.failing_loads:
            self.failing_loads -= 1
            raise RuntimeError("out of memory")
        self._load(folder)
        self.loaded.append(folder)

    def _load(self, folder):
        """Loads a copy, so that it shares no model with a test's own forward passes."""
        self._model = shutil.copytree(folder, mkdtemp(dir=self._folder.name), dirs_exist_ok=True)
        self._config.save_pretrained(self._model)
        reference.load(self._model)

    def problem(self):
        return self.cause

    def kv_cache_usage(self):
        return 0.0

    def close(self):
        self._closed.set()
        self._thread.join()
        self._folder.cleanup()

    def _end(self, run_id):
        if sequence := self._sequences.pop(run_id, None):
            self._cached = [*self._cached[-20:], sequence]

    def _serve(self):
        while not self._closed.wait(0.001):
            with self._lock:
                room, batch = self._step_tokens, []
                for sequence in list(self._sequences.values()):
                    if count := min(room, len(sequence.tokens) - sequence.computed):
                        batch.append((sequence, Span(sequence.run.id, sequence.computed, sequence.computed + count)))
                        room -= count
                if batch and not self.cause:
                    self._run(batch)

    def _note(self, name, layer, found):
        source = self.misread.get(name, name)
        if (tap := self._hook.rows) and source:
            tap.note(tap.index(name, layer), found[source].clone() if name in self.misread else found[name])
        return found[name]

    @torch.no_grad()
    def _forward(self, batch):
        model = reference.load(self._model)
        body, ids = model.model, [token for each, span in batch for token in each.tokens[span.start : span.end]]
        x = self._note("embed", None, {"embed": body.embed_tokens(torch.tensor(ids))})
        for layer, block in enumerate(body.layers):
            self._note("resid_pre", layer, {"resid_pre": x})
            outputs = []
            for (sequence, span), own in zip(batch, x.split([s.end - s.start for _, s in batch]), strict=True):
                inputs = sequence.inputs[layer] = torch.cat([sequence.inputs.get(layer, own)[: span.start], own])
                rotation = [each[0, :, None] for each in body.rotary_emb(x, torch.arange(span.end)[None])]
                outputs.append(llama_block(block, inputs, rotation)["attn_out"][span.start :])
            attn_out = torch.cat(outputs)
            x = x + self._note("attn_out", layer, {"attn_out": attn_out, "resid_mid": x + attn_out})
            found = mlp_values(block.mlp, block.post_attention_layernorm(x))
            if "router_experts" in found and "router_experts" not in self.misread:
                self._hook.experts.note(layer, found["router_experts"])
            x = self._note("resid_post", layer, {"resid_post": x + self._note("mlp_out", layer, found)})
        return model.lm_head(self._note("final_ln", None, {"final_ln": body.norm(x)}))

    def _run(self, batch):
        hook = self._hook
        hook.before([span for _, span in batch])
        logits = self._forward(batch)
        last = logits[torch.tensor([span.end - span.start for _, span in batch]).cumsum(0) - 1]
        last += torch.randn_like(last) * torch.tensor([[self.noise * (s.end - s.start > 1)] for _, s in batch])
        tokens = hook.after(PassOutput(last, logits.__getitem__))
        for (sequence, span), token in zip(batch, tokens.tolist(), strict=True):
            self._take(sequence, span, token)

    def _take(self, sequence, span, token):
        sequence.computed = span.end
        if span.end == self.preempt_at:
            sequence.computed, self.preempt_at, self.noise = 0, None, 100.0
        elif span.end == len(sequence.tokens):
            sequence.tokens.append(token)
            sequence.output.append(token)
            if sequence.run.is_complete(sequence.output):
                self._end(sequence.run.id)


def _common(first, second):
    return next(
        (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )
