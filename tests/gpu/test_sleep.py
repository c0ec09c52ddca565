import numpy as np
import torch

from tests.support.models import tiny_model
from tests.worker.harness import assert_rollout, from_folder, prompt, submission

MIB = 2**20


def test_a_sleep_frees_the_weights_and_the_cache_and_changes_no_value(start_worker, device, tmp_path_factory):
    size = 262_144 if device == "cuda" else 64  # on a GPU, each layer's MLP has at least 48 MiB
    old, new = (tiny_model(tmp_path_factory.mktemp("m"), seed=seed, intermediate_size=size) for seed in (0, 1))

    def held():
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated() if device == "cuda" else 0

    def run():
        return worker.run(submission(prompt(40), k=8, max_tokens=1))[0]

    at_start = held()
    worker = start_worker(old, kv_cache_mb=512 if device == "cuda" else 1)
    before = run()
    assert device == "cpu" or held() > at_start + (512 + 48) * MIB
    worker.sleep()
    assert held() < at_start + 40 * MIB  # cuBLAS keeps a workspace of up to 32 MiB
    worker.wake()
    np.testing.assert_array_equal(*(each.chunks[0].arrays["top_logprobs"] for each in (before, run())))

    worker.sleep()
    worker.update(from_folder(new))
    assert held() < at_start + 40 * MIB
    worker.wake()
    assert_rollout(new, prompt(40), run(), 1, 8, {}, "bfloat16")
