"""A trainer broadcasts its weights straight to real workers, over gloo."""

import subprocess
import sys

import psutil
import pytest
import torch
from torch import distributed

from rolltap.audit import weight_check
from rolltap.client import AsyncClient, Broadcast, ConflictError, InvalidRequestError, RolltapError, _broadcast
from tests.end_to_end.updating import NORM, PROMPT, assert_serves, worker
from tests.support import reference
from tests.support.models import tiny_adapter, tiny_peft_model
from tests.support.services import eventually, in_process, process, run
from tests.support.sglang import FakeSglang
from tests.worker.harness import spoiled

pytestmark = pytest.mark.slow

GLOO = Broadcast("gloo")


@pytest.fixture
def small_buckets(monkeypatch):
    """The tiny model's largest tensors go alone, and the others fill buckets by their bytes or by their number."""
    monkeypatch.setattr(_broadcast, "_SMALL_BYTES", 8192)
    monkeypatch.setattr(_broadcast, "_BUCKET_BYTES", 20_000)
    monkeypatch.setattr(_broadcast, "_BUCKET_TENSORS", 4)


def listening():
    found = psutil.Process().net_connections("tcp")
    return {each.laddr for each in found if each.status == psutil.CONN_LISTEN}


@pytest.mark.usefixtures("small_buckets")
def test_a_broadcast_stays_on_loopback_and_a_later_worker_catches_up(fleet, stack, tiny_llama, new_llama):
    def tensors():
        for index, item in enumerate(model.state_dict().items()):
            if index == 3:
                opened.update(listening() - before)
            yield item

    model, before, opened = reference.load(new_llama), listening(), set()
    results = fleet.update_weights(tensors(), version="b", check=weight_check(model), broadcast=GLOO)
    assert [each.error for each in results] == [None, None] and not distributed.is_initialized()
    assert len(opened) >= 4 and {address.ip for address in opened} == {"127.0.0.1"}  # the store, and each rank
    eventually(lambda: not listening() & opened)
    fleet.add_worker(stack.enter_context(worker(tiny_llama)))
    assert assert_serves(fleet, new_llama, "b", 1) == results.update_id


def test_a_refused_broadcast_names_its_cause_and_the_next_succeeds(fleet, tiny_llama, new_llama):
    async def update(weights):
        async with AsyncClient(fleet.address) as client:
            return await client.update_weights(weights, version="c", broadcast=GLOO)

    state = reference.load(new_llama).state_dict()
    for tensors, problem in spoiled(state):
        with pytest.raises(InvalidRequestError, match=problem):
            fleet.update_weights(tensors, version="bad", broadcast=GLOO)
    with pytest.raises(ConflictError, match="tolerance"):
        fleet.update_weights(state, version="bad", check=weight_check(reference.load(tiny_llama)), broadcast=GLOO)
    for weights, settings, problem in [
        (new_llama, GLOO, "a folder cannot"),
        (state, Broadcast("mpi"), "broadcast.backend"),
        (state, Broadcast("gloo", host="0.0.0.0"), "could not connect"),
    ]:
        with pytest.raises(InvalidRequestError, match=problem):
            fleet.update_weights(weights, version="bad", broadcast=settings)
    assert_serves(fleet, tiny_llama, "0", 0)
    run(update({name: value.numpy() for name, value in state.items()}))
    assert_serves(fleet, new_llama, "c", 1)


def test_an_adapter_can_be_broadcast(fleet, tiny_llama, tmp_path):
    fleet.update_weights(tiny_peft_model(tiny_llama, seed=1), version="a", adapter="policy", broadcast=GLOO)
    folder = tiny_adapter(tmp_path, tiny_llama, 1)
    for _ in range(2):
        [rollout] = fleet.generate([PROMPT], model="policy", max_tokens=3)
        expected = reference.solo(folder, PROMPT, rollout.token_ids).logprobs()
        reference.assert_logprobs(expected, rollout.token_ids, rollout.logprobs)


def test_a_fleet_with_a_stock_server_refuses_a_broadcast(connect, stack, tiny_llama):
    client = connect(stack.enter_context(in_process(FakeSglang(tiny_llama).listening())).url)
    with pytest.raises(InvalidRequestError, match="is a stock server"):
        client.update_weights({NORM: torch.ones(32)}, version="b", broadcast=GLOO)


# It dies after announcing its second tensor, while the workers wait in the collective call.
DYING_TRAINER = """
import os, signal, sys, time
from safetensors.torch import load_file
from rolltap._wire.process_groups import TorchGroup
from rolltap.client import Broadcast, Client, _broadcast

def broadcast(*arguments, calls=[TorchGroup.broadcast]):
    if not calls:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    calls.pop()(*arguments)

TorchGroup.broadcast, _broadcast._BUCKET_TENSORS = broadcast, 1
weights = load_file(sys.argv[2] + "/model.safetensors")
Client(sys.argv[1]).update_weights(weights, version="dead", broadcast=Broadcast("gloo"))
"""


def update_once_free(client, state, version):
    """The router hears of a dead caller a moment after its death."""
    try:
        return client.update_weights(state, version=version, broadcast=GLOO)
    except ConflictError as failure:
        assert failure.reason == "UPDATE_UNDER_WAY"


def test_the_old_weights_serve_after_the_trainer_dies_in_a_broadcast(fleet, tiny_llama, new_llama):
    assert subprocess.run([sys.executable, "-c", DYING_TRAINER, fleet.address, new_llama]).returncode == -9
    assert_serves(fleet, tiny_llama, "0", 0)
    eventually(lambda: update_once_free(fleet, reference.load(new_llama).state_dict(), "b"))
    assert_serves(fleet, new_llama, "b", 1)


@pytest.mark.usefixtures("small_buckets")
def test_the_old_weights_serve_after_a_worker_dies_in_a_broadcast(fleet, tiny_llama, new_llama):
    def tensors():
        for index, item in enumerate(state.items()):
            if index == 3:
                doomed.process.kill()
                doomed.process.wait()
            yield item

    state = reference.load(new_llama).state_dict()
    with process("worker", "--model", tiny_llama, "--device", "cpu", "--kv-cache-mb", 1) as doomed:
        fleet.add_worker(url := f"grpc://{doomed.address}")
        assert_serves(fleet, tiny_llama, "0", 0)
        with pytest.raises(RolltapError, match="the broadcast failed"):
            fleet.update_weights(tensors(), version="b", broadcast=GLOO)
    eventually(lambda: "down" in [each.state for each in fleet.workers()])
    assert {each.weight_version for each in fleet.workers()} == {"0"}
    with pytest.warns(RuntimeWarning, match="1 of 3 workers failed"):
        fleet.update_weights(state, version="c", broadcast=GLOO)
    fleet.remove_worker(url)
    assert_serves(fleet, new_llama, "c", 1)
