"""A trainer that is made of an engine's own code for weight transfer updates two workers through the router."""

import subprocess
from pathlib import Path

import pytest
import torch

from rolltap.client import Client
from rolltap.worker.backends.shared.broadcast import group
from tests.end_to_end.updating import assert_serves, worker
from tests.engines.processes import ENGINES, environment, needs, program
from tests.support.canned import router
from tests.support.models import tiny_model
from tests.support.trainer_groups import GlooForNccl

# Tensors whose sizes are no multiple of 16 bytes, so that vLLM pads between them.
ODD = {"hidden_size": 18, "intermediate_size": 33, "num_attention_heads": 3, "num_key_value_heads": 3}


@pytest.mark.parametrize("engine", [pytest.param(name, marks=needs(name)) for name in ENGINES])
def test_the_workers_serve_what_the_trainer_sent(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(group, "NcclGroup", GlooForNccl)
    monkeypatch.setattr(group, "nccl_device", lambda _: torch.device("cpu"))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    old, new = (tiny_model(tmp_path / str(seed), seed=seed, **ODD) for seed in (0, 1))
    with (
        worker(old) as first,
        worker(old) as second,
        router(first, second, policy="round_robin", http_port=0) as address,
        Client(address) as client,
    ):
        assert_serves(client, old, "0", 0)
        trainer = Path(__file__).parent / engine / "broadcasting_trainer.py"
        command = [program(engine, "python"), trainer, f"http://{address.http}", new]
        subprocess.run(command, env=environment(engine, GLOO_SOCKET_IFNAME="lo"), check=True)
        assert_serves(client, new, "sent", 1)
