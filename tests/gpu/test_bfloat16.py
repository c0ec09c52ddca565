"""Each backend in bfloat16 with its default settings, so an engine compiles the model and replays CUDA graphs."""

from importlib.util import find_spec

import pytest

from rolltap.worker.backend import BACKENDS
from tests.support.models import tiny_model
from tests.worker.backends.test_capture import HOOKS
from tests.worker.harness import assert_rollout, prompt, submission

# Sizes that the engines' GPU kernels accept.
SIZES = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "initializer_range": 0.04}


@pytest.mark.parametrize("backend", [name for name in BACKENDS if find_spec(name)])
def test_values_and_seeds_across_batch_sizes(start_worker, tmp_path, backend):
    worker = start_worker(model := tiny_model(tmp_path, "qwen3", **SIZES), backend=backend, kv_cache_mb=256)
    assert {hook.name for hook in worker.describe().capabilities.hooks} >= set(HOOKS)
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
