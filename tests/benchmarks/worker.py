"""The worker, behind a router, against one batched transformers `generate()`.

Both run SmolLM2-135M in float32 on all cores. A round has 4 fresh prompts of 256 tokens with 8 samples each, of 16, 32,
48 and 64 tokens, and ends with NumPy arrays of the tokens, their logprobs and the top 128. `generate()` starts from a
cache in which each prompt was computed once for its 8 samples, and keeps only the top 128 of each step's logits. It
cannot drop a row that has ended, and only the tokens that were asked for count.
"""

import gc
import time
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LogitsProcessor, StaticCache

from rolltap.client import Client
from tests.benchmarks.measure import Comparison, in_turns
from tests.benchmarks.sampling import LENGTHS, PROMPT_TOKENS, SAMPLES, USEFUL_TOKENS, K, fresh_prompts, roll_out
from tests.support import reference
from tests.support.models import SMOLLM2
from tests.support.services import process

_WARM_UP_LENGTHS = (2, 3, 4, 5)


class _Candidates(LogitsProcessor):
    """Notes each step's top k, and the logprob of the token that the step before it sampled."""

    def __init__(self):
        self.top, self.sampled, self._logprobs = [], [], None

    def __call__(self, ids, scores):
        self.note_sampled(ids)
        self._logprobs = scores.log_softmax(1)
        self.top.append(self._logprobs.topk(K))
        return scores

    def note_sampled(self, ids):
        if self._logprobs is not None:
            self.sampled.append(self._logprobs.gather(1, ids[:, -1:])[:, 0])


@torch.inference_mode()
def with_generate(model, prompts, lengths):
    ids = torch.from_numpy(prompts)
    cache = StaticCache(model.config, max_cache_len=PROMPT_TOKENS + max(lengths))
    for number, layer in enumerate(model.model(ids[:, :-1]).past_key_values.layers):
        cache.update(layer.keys.repeat_interleave(SAMPLES, 0), layer.values.repeat_interleave(SAMPLES, 0), number)
    ids, candidates = ids.repeat_interleave(SAMPLES, 0), _Candidates()
    ids = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        cache=cache,
        do_sample=True,
        top_k=0,
        max_new_tokens=max(lengths),
        eos_token_id=None,
        logits_processor=[candidates],
    )
    candidates.note_sampled(ids)
    top_logprobs, top_ids = (torch.stack(steps, 1) for steps in zip(*candidates.top, strict=True))
    arrays = ids[:, PROMPT_TOKENS:].int(), torch.stack(candidates.sampled, 1), top_ids.int(), top_logprobs
    return [[array[row, :end].numpy() for array in arrays] for row, end in enumerate(np.repeat(lengths, SAMPLES))]


def with_worker(client, prompts, lengths):
    return [[r.token_ids, r.logprobs, r.top_token_ids, r.top_logprobs] for r in roll_out(client, prompts, lengths)]


def _check(side, engine):
    """Also warms the side up."""
    prompts = fresh_prompts()
    samples = side(engine, prompts, _WARM_UP_LENGTHS)
    assert [len(tokens) for tokens, *_ in samples] == np.repeat(_WARM_UP_LENGTHS, SAMPLES).tolist()
    reference.assert_logprobs(reference.solo(SMOLLM2, prompts[-1], samples[-1][0]).logprobs(1), *samples[-1])


def _rate(side, engine):
    prompts, start = fresh_prompts(), time.perf_counter()
    side(engine, prompts, LENGTHS)
    return USEFUL_TOKENS / (time.perf_counter() - start)


def run(rounds=3):
    gc.disable()
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    with (
        process("worker", "--model", SMOLLM2, "--device", "cpu") as worker,
        TemporaryDirectory() as folder,
        process("router", "--worker", f"grpc://{worker.address}", "--http-port", 0, "--data-dir", folder) as router,
        Client(router.address) as client,
    ):
        _check(with_worker, client)
        _check(with_generate, model)
        sides = {"ours": lambda: _rate(with_worker, client), "peer": lambda: _rate(with_generate, model)}
        rates = in_turns(sides, rounds, warm_up=False)
    return {"worker_vs_generate": Comparison("useful tokens/s", rates["ours"], rates["peer"])}
