"""TRL's own GRPOTrainer, given only the router's URL.

Its calls, vLLM's store and vLLM's layout of the tensors are real. gloo stands in for NCCL, at both ends.
"""

import socket

import pytest
import torch
from peft import LoraConfig
from trl.generation import vllm_client
from vllm.distributed.device_communicators.pynccl_wrapper import ncclUniqueId
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer.packed_tensor import DEFAULT_PACKED_BUFFER_SIZE_BYTES

from rolltap.worker.backends.shared.broadcast import group as worker_group
from tests.support.reference import TOLERANCE
from tests.support.trainer_groups import GlooForNccl, packed
from tests.trainers.policy import assert_sampled
from tests.trainers.trl.training import DIFFERENCE, logged, make_trainer

CPU = torch.device("cpu")


@pytest.fixture
def group_port(monkeypatch):
    """Puts gloo in the place of NCCL, and gives the port of the trainer's store."""
    listener, group = socket.create_server(("127.0.0.1", 0)), GlooForNccl(CPU)

    def join(info):
        host, port, size = info["master_address"], info["master_port"], info["world_size"]
        group.group = meeting = StatelessProcessGroup.create(host, port, 0, size, listen_socket=listener)
        unique_id = group.unique_id(meeting.store)
        meeting.broadcast_obj(ncclUniqueId.from_buffer_copy(unique_id), 0)
        group.join(unique_id, 0, size)
        return group

    def send(iterator, group, src, post_iter_func):
        for buffer in packed(map(post_iter_func, iterator), DEFAULT_PACKED_BUFFER_SIZE_BYTES):
            group.broadcast(buffer, src)

    init = vllm_client.VLLMClient.init_communicator
    monkeypatch.setattr(vllm_client.VLLMClient, "init_communicator", lambda self, device: init(self, "cuda"))
    monkeypatch.setattr(vllm_client, "open_trainer_endpoint", join)
    monkeypatch.setattr(vllm_client, "packed_nccl_broadcast_producer", send)
    monkeypatch.setattr(worker_group, "NcclGroup", GlooForNccl)
    monkeypatch.setattr(worker_group, "nccl_device", lambda _: CPU)
    yield listener.getsockname()[1]
    group.close()


@pytest.mark.parametrize(("lora", "filters"), [(False, {}), (True, {"top_k": 5, "top_p": 0.9})])
def test_the_sampler_follows_each_step(policy, client, group_port, tmp_path, lora, filters):
    server = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": client.url}
    peft_config = LoraConfig(r=4, lora_alpha=16, target_modules="all-linear") if lora else None
    config = {**server, **filters, "vllm_group_port": group_port}
    trainer = make_trainer(policy, None, tmp_path, config, peft_config=peft_config)
    trainer.train()
    differences = logged(trainer, DIFFERENCE)
    assert len(differences) == 3 and max(differences) < TOLERANCE

    trainer.vllm_generation.sync_weights()
    (trainer.model.merge_and_unload() if lora else trainer.model).save_pretrained(tmp_path / "trained")
    [rollout] = client.generate([[11, 12]], max_tokens=8, ignore_eos=True)
    assert rollout.weight_versions[0].version == "4"
    assert_sampled(str(tmp_path / "trained"), [11, 12], rollout.token_ids, rollout.logprobs)
    with pytest.raises(AssertionError):
        assert_sampled(policy, [11, 12], rollout.token_ids, rollout.logprobs)
