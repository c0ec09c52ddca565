"""Arrays that a stream has the worker keep, on a worker without a telemetry service."""

import numpy as np
import pytest

from rolltap._wire import shared_tensors
from rolltap._wire.channels import MIB
from rolltap.client import Readout, Steer
from rolltap.serving.process.memory_budget import MemoryBudget
from rolltap.v1.generation_pb2 import SharedTensor
from rolltap.v1.worker_pb2 import ServeRequest
from rolltap.worker.rpc import kept_arrays
from tests.support.edited_passes import vector
from tests.support.probe_messages import with_digest
from tests.worker.calls import connect, failure_of, start
from tests.worker.harness import assert_edited, prompt, submission

STEER = Steer("resid_post", 0, vector=vector(32), scale=3)
PROBE = Readout("p", "resid_post", 1, weight=vector(4, 32))
KEPT = [with_digest(array) for array in (STEER.vector, PROBE.weight)]


@pytest.fixture(scope="module")
def address(tiny_llama):
    with start(tiny_llama, memory_budget_mb=16) as worker:
        yield worker.address


def send(call, *messages, keep=(), drop=()):
    call.send(*messages, extra=ServeRequest(keep_tensors=keep, drop_tensors=drop).SerializeToString())


def by_digest(max_tokens=3):
    """A submission with its arrays, and the same with only their digests."""
    whole = submission(prompt(5), edits=[STEER], readouts=[PROBE], max_tokens=max_tokens)
    bare = type(whole).FromString(whole.SerializeToString())
    for _, array in shared_tensors.arrays_in(bare.outputs.readouts, bare.edits):
        array.CopyFrom(SharedTensor(digest=shared_tensors.digest_of(array)))
    return whole, bare


def test_a_digest_names_its_array_on_one_stream_until_it_is_dropped(address, tiny_llama):
    with connect(address) as call, connect(address) as other:
        (first, first_bare), (second, second_bare) = by_digest(), by_digest(max_tokens=30)
        send(call, first_bare, keep=KEPT)
        assert_edited(tiny_llama, first, *call.wait(first))
        send(other, foreign := by_digest()[1])
        assert "no array is kept" in str(other.wait(foreign)[0].failure)
        send(call, second_bare)
        send(call, late := by_digest()[1], drop=[KEPT[0].digest, b"unknown"])
        assert call.wait(late)[0].failure.field == "edits[0].steer.vector"
        assert_edited(tiny_llama, second, *call.wait(second))


@pytest.mark.parametrize(
    "tensor",
    [
        SharedTensor(tensor=KEPT[0].tensor, digest=KEPT[1].digest),
        with_digest(np.float32([np.nan])),
        shared_tensors.reference(KEPT[0]),
    ],
)
def test_a_bad_array_ends_the_stream(address, tensor):
    with connect(address) as call:
        send(call, keep=[tensor])
        assert failure_of(call.read).field.startswith("keep_tensors[0]")


def test_the_limit_counts_each_array_once_and_no_dropped_one(address, monkeypatch):
    monkeypatch.setattr(kept_arrays, "MAX_KEPT_BYTES", MIB)
    first, second = (with_digest(vector(MIB // 4, seed=seed)) for seed in range(2))
    with connect(address) as call:
        send(call, keep=[first, first])
        send(call, message := submission(prompt(3), max_tokens=1), drop=[first.digest], keep=[second])
        assert call.wait(message)[0].failure is None
        send(call, keep=[first])
        assert "at most 1 MiB" in str(failure_of(call.read))


def test_kept_arrays_count_in_the_memory_budget(address):
    with connect(address) as call:
        for seed in range(5):
            send(call, keep=[with_digest(vector(MIB, seed=seed))])
        assert "--memory-budget-mb" in str(failure_of(call.read))


async def test_an_array_counts_in_the_budget_until_it_is_dropped_and_no_rollout_uses_it():
    budget = MemoryBudget(16)
    kept = kept_arrays.KeptArrays(budget.account())
    kept.keep(KEPT)
    both = budget.used
    kept.use([1, 2], kept.named_in(by_digest()[1]))
    kept.drop(array.digest for array in KEPT)
    kept.finish(1)
    assert budget.used == both > PROBE.weight.nbytes
    kept.finish(2)
    assert budget.used == 0


def test_arrays_inside_submissions_count_in_the_memory_budget_while_they_are_in_use(tiny_llama):
    def large(seed):
        probes = [Readout(f"p{n}", "embed", weight=vector(256, 32, seed=20 * seed + n)) for n in range(20)]  # 640 KiB
        return submission(prompt(3), readouts=probes, max_tokens=1)

    with start(tiny_llama, memory_budget_mb=1) as worker, connect(worker.address) as call:
        for seed in range(2):
            call.send(message := large(seed))
            assert call.wait(message)[0].failure is None
        call.send(large(0), large(1))
        assert "--memory-budget-mb" in str(failure_of(call.read))
