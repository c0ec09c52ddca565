"""Broadcasts over NCCL. NCCL allows one rank on each GPU, so only the first test runs on a machine with one."""

import pytest
import torch

from rolltap._wire.process_groups import TorchGroup
from rolltap.v1.fleet_pb2 import GroupKind
from rolltap.worker.backends.shared.broadcast.vllm_group import NcclGroup
from tests.support import reference
from tests.support.models import tiny_model
from tests.support.services import eventually
from tests.support.trainer_groups import broadcast_to, join_worker, loopback_store
from tests.worker.calls import healthy
from tests.worker.conftest import needs_gpu
from tests.worker.harness import assert_rollout, prompt, submission

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@needs_gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_each_kind_of_group_runs_with_one_rank(device):
    ours, vllms = TorchGroup(gpu := torch.device("cuda:0")), NcclGroup(gpu)
    ours.join(loopback_store(), "alone", 0, 1, "127.0.0.1")
    vllms.join(torch.cuda.nccl.unique_id(), 0, 1)
    for group in (ours, vllms):
        group.broadcast(data := torch.arange(200, dtype=torch.uint8, device=gpu), 0)
        assert data.tolist() == list(range(200))
        group.close()
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("device", "kind"),
    [
        pytest.param("cpu", "GLOO", marks=pytest.mark.slow),
        pytest.param("cuda", "NCCL", marks=needs_two_gpus),
        pytest.param("cuda", "VLLM", marks=needs_two_gpus),
    ],
)
def test_a_worker_outlives_a_broken_broadcast_and_takes_the_next(start_worker, tmp_path, device, kind):
    def join():
        trainer_device = torch.device("cuda:1" if device == "cuda" else "cpu")
        return join_worker(worker, GroupKind.Value(f"GROUP_KIND_{kind}"), trainer_device)

    def assert_serves(model):
        [result] = worker.run(submission(prompt(20), max_tokens=4))
        assert_rollout(model, prompt(20), result, 1, 0, {}, "bfloat16")

    old, new = (tiny_model(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    worker, state = start_worker(old, kv_cache_mb=64), reference.load(new).state_dict()
    update = broadcast_to(worker, trainer := join(), state, count=4)
    assert_serves(old)
    trainer.close()
    update.drop()  # as the router does when the trainer's call ends
    eventually(lambda: not worker.describe().updating)
    assert_serves(old)
    assert healthy(worker.channel)

    update = broadcast_to(worker, trainer := join(), state)
    assert [update.answer().received for _ in range(2)] == [True, False]
    update.step("COMMIT")
    trainer.close()
    assert_serves(new)
