"""Two torch.distributed ranks on CPU, each a producer of its own shard. Each runs this file as a script."""

import os
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest

from rolltap.v1.telemetry_pb2 import ATTENTION_PATTERN, WriteRequest
from rolltap.v1.telemetry_pb2_grpc import TelemetryServiceStub
from tests.telemetry.messages import batch, values

X, WEIGHTS = values(7, 8), values(4, 8, 3, seed=1)  # [positions, hidden], and [heads, hidden, head size]


def run_rank(rank, rendezvous, address, name):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    x, weights = torch.tensor(X) if rank == 0 else torch.empty(X.shape), torch.empty(2, 8, 3)
    dist.broadcast(x, src=0)
    dist.scatter(weights, list(torch.tensor(WEIGHTS).chunk(2)) if rank == 0 else None, src=0)
    q = x @ weights
    pattern = (q @ q.mT + torch.full((7, 7), -torch.inf).triu(1)).softmax(-1)
    shard = {"shard_rank": dist.get_rank(), "shard_count": dist.get_world_size(), "shard_axis": 1}
    batches = [
        batch(name, array.transpose(0, 1).numpy(), hook=hook, **shard)
        for hook, array in [("q", q), ("attn_pattern", pattern)]
    ]
    batches[1].tensors[0].attention = ATTENTION_PATTERN
    with grpc.insecure_channel(address) as channel:
        TelemetryServiceStub(channel).Write(WriteRequest(batches=batches))
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_the_shards_of_two_ranks_read_as_the_unsharded_run(address, store, name, tmp_path):
    arguments = (tmp_path / "rendezvous").as_uri(), address, name
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.telemetry.write.test_ranks"]
    ranks = [
        subprocess.Popen([*command, str(rank), *arguments], cwd=Path(__file__).parents[3], env=environment)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

    q = np.einsum("pd,hde->phe", X, WEIGHTS)
    weights = np.tril(np.exp(np.einsum("phe,khe->hpk", q, q, dtype=np.float64)))
    np.testing.assert_allclose(store.read(name, "q", 0, start=0, end=7), q, atol=1e-5)
    pattern = store.read(name, "attn_pattern", 0, start=0, end=7)
    np.testing.assert_allclose(pattern, weights / weights.sum(-1, keepdims=True), atol=1e-4)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), *sys.argv[2:])
