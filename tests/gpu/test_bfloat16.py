"""Each backend in bfloat16 with its default settings, so an engine compiles the model and replays CUDA graphs."""

from importlib.util import find_spec

import numpy as np
import pytest

from rolltap.client import Ablate, Readout, Steer
from rolltap.worker.backend import BACKENDS
from tests.support.edited_passes import SITES, edited_pass, vector
from tests.support.models import tiny_model
from tests.worker.backends.test_capture import HOOKS
from tests.worker.harness import assert_rollout, prompt, submission

# Sizes that the engines' GPU kernels accept.
SIZES = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "initializer_range": 0.04}


@pytest.mark.parametrize("backend", [name for name in BACKENDS if find_spec(name)])
def test_values_edits_and_seeds_across_batch_sizes(start_worker, tmp_path, backend):
    worker = start_worker(model := tiny_model(tmp_path, "qwen3", **SIZES), backend=backend, kv_cache_mb=256)
    assert {hook.name for hook in worker.describe().capabilities.hooks} >= set(HOOKS)
    assert_edits_and_probes(worker, model)
    firsts = []
    for neighbours in (0, 7, 63):
        worker.flush()
        message = submission(prompt(50), n=16, k=128, layers=[0, 2], max_tokens=12, seed=3)
        others = [submission(prompt(20, seed), max_tokens=12) for seed in range(neighbours)]
        worker.call.send(message, *others)
        results = worker.wait(message)
        for rollout, result in zip(message.rollouts[:4], results, strict=False):
            rows = {layer: worker.rows(message, rollout, layer) for layer in (0, 2)}
            assert_rollout(model, prompt(50), result, 1, 128, rows, "bfloat16")
        firsts.append([result.tokens[:2] for result in results])
    # Another batch rounds differently, which may change a token where two candidates nearly tie.
    same = sum(a == b == c for a, b, c in zip(*firsts, strict=True))
    print(f"{backend}: {same} of 16 seeded rollouts begin with the same two tokens in batches of 16, 23 and 79")
    assert same >= 12


def assert_edits_and_probes(worker, model):
    """One batch has a request for each site, and requests with no edit between them."""
    width = SIZES["hidden_size"]
    probes = [Readout(f"p{n}", *site, weight=vector(16, width)) for n, site in enumerate(SITES)]
    cases = [own for site in SITES for own in ([Steer(*site, vector=vector(width), tokens="output")], [])]
    cases += [[Ablate("mlp_out", 1), Ablate("resid_post", [0, 1], direction=vector(width))]]
    worker.call.send(
        *(messages := [submission(prompt(20), edits=own, readouts=probes, max_tokens=12) for own in cases])
    )
    for message, edits in zip(messages, cases, strict=True):
        [result] = worker.wait(message)
        solo = edited_pass(model, prompt(20), result.tokens, edits)
        pairs = [(result[f"readout/{probe.name}"], solo.readout(probe)) for probe in probes]
        for found, expected in [*pairs, (result["logprobs"], solo.logprobs()[np.arange(12), result.tokens])]:
            assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected), edits
