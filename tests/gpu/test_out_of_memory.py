import pytest
import torch

from tests.support.models import tiny_model
from tests.worker.calls import healthy
from tests.worker.conftest import needs_gpu
from tests.worker.harness import assert_rollout, prompt, submission


@needs_gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_step_that_runs_out_of_memory_fails_only_its_own_rollouts(start_worker, tmp_path):
    worker = start_worker(model := tiny_model(tmp_path, intermediate_size=65_536), kv_cache_mb=64)
    worker.run(submission(prompt(5), max_tokens=2))
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**26) / total)
    try:
        [failed] = worker.run(submission(prompt(2000), max_tokens=2))  # its MLP needs 250 MiB
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "OutOfMemoryError" in str(failed.failure)
    [result] = worker.run(submission(prompt(2000), max_tokens=4))
    assert_rollout(model, prompt(2000), result, 1, 0, {}, "bfloat16")
    assert healthy(worker.channel)
