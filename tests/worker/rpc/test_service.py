"""The checks and limits that the worker's gRPC side applies for every backend."""

import math

import grpc
import numpy as np
import pytest

from rolltap._wire import errors
from rolltap._wire.chunks import LENGTH
from rolltap._wire.tensors import to_tensor
from rolltap.v1.worker_pb2 import DescribeRequest
from rolltap.v1.worker_pb2_grpc import WorkerServiceStub
from rolltap.worker.backends.shared.requests import FIELDS
from rolltap.worker.backends.torch.decode_loop import DecodeLoop
from tests.support.models import EOS, VOCAB_SIZE
from tests.support.services import eventually, one_line_error, process, run_command
from tests.worker.calls import connect, start
from tests.worker.harness import submission

UNKNOWN_FIELD = b"\xf8\x07\x01"  # field 127


@pytest.fixture(scope="module")
def worker(tiny_llama):
    with start(tiny_llama) as server:
        yield server.address


@pytest.fixture
def call(worker):
    with connect(worker) as call:
        yield call


@pytest.fixture
def cancelled(monkeypatch):
    """The keys that decode loops have been told to drop."""
    keys, cancel = [], DecodeLoop.cancel

    def watch(self, rollouts):
        rollouts = list(rollouts)
        cancel(self, rollouts)
        keys.extend(rollout.key for rollout in rollouts)

    monkeypatch.setattr(DecodeLoop, "cancel", watch)
    return keys


@pytest.mark.slow
def test_the_command_describes_itself_serves_and_stops(tiny_llama):
    flags = ["--model", tiny_llama, "--weight-version", "step-3", "--max-running", 5, "--kv-cache-mb", 1]
    with process("worker", *flags, "--device", "cpu") as child:
        with grpc.insecure_channel(child.address) as channel:
            reply = WorkerServiceStub(channel).Describe(DescribeRequest())
        with connect(child.address) as call:
            call.send(message := submission([5], max_tokens=2))
            assert call.wait(message)[0].chunks[-1].weight_version == reply.weight_version == "step-3"
    assert child.process.returncode == 0
    model, capabilities = reply.model, reply.capabilities
    assert (model.name, model.vocab_size, model.layer_count, model.eos_token_ids) == (tiny_llama, VOCAB_SIZE, 3, [EOS])
    assert model.context_length == 2720
    assert (capabilities.max_running, capabilities.max_top_logprobs, capabilities.hooks) == (5, 128, [])
    assert set(capabilities.fields) == FIELDS


def test_a_busy_port_gets_one_line(worker, tiny_llama):
    assert "is in use" in one_line_error(run_command("worker", "--model", tiny_llama, "--port", worker.split(":")[1]))


def test_a_step_of_over_four_mib_is_cut(call):
    call.send(message := submission([5], n=4200, k=128, max_tokens=1))
    call.close()
    assert all(result["top_logprobs"].shape == (1, 128) for result in call.wait(message))


def changed(message, **fields):
    for name in fields:
        message.ClearField(name)
    message.MergeFrom(type(message)(**fields))
    return message


def with_unknown_field(message):
    message.sampling.MergeFromString(UNKNOWN_FIELD)
    return message


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        (submission([]), "prompt_token_ids"),
        (submission([VOCAB_SIZE]), "prompt_token_ids"),
        (submission([5] * 8192), "prompt_token_ids"),
        (changed(submission([5]), prompt_token_ids=to_tensor(np.ones(2, np.float32))), "prompt_token_ids"),
        (changed(submission([5]), prompt_token_ids={"dtype": 5, "shape": [2], "data": b"x"}), "prompt_token_ids.data"),
        (submission([5], temperature=math.nan), "sampling.temperature"),
        (submission([5], k=129), "outputs.top_logprobs"),
        (submission([5], layers=[0]), "capture"),
        (submission([5], timeout=math.nan), "timeout_seconds"),
        (submission([5], n=0), "rollouts"),
        (changed(submission([5]), rollouts=[{"key": 0}, {"key": 0}]), "rollouts"),
        (changed(submission([5]), engine_options={"fast": "true"}), "engine_options[fast]"),
        (with_unknown_field(submission([5])), "sampling.127"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_submission_fails_alone(call, bad, field):
    call.send(before := submission([5], max_tokens=3), bad, after := submission([5], max_tokens=3))
    refused = call.wait(bad)[0]
    assert (refused.failure.code, refused.failure.field, refused.chunks) == (
        grpc.StatusCode.INVALID_ARGUMENT,
        field,
        [],
    )
    assert len(call.wait(before)[0].tokens) == len(call.wait(after)[0].tokens) == 3


def test_bad_capture_is_refused(tiny_llama, worker):
    cases = [
        (changed(submission([5]), capture={"hooks": ["router_logits"]}), "capture.hooks"),
        (submission([5], layers=[3]), "capture.layers"),
        (changed(submission([5], layers=[]), request_time=None), "request_time"),
        (changed(submission([5], layers=[]), request_time={"seconds": -1}), "request_time"),
        (changed(submission([5], layers=[]), rollouts=[{"key": 0}]), "rollouts[0].request_id"),
    ]
    # Nothing is captured, so the other worker's address will do for a telemetry service.
    with start(tiny_llama, telemetry=worker) as server, connect(server.address) as call:
        call.send(*(message for message, _ in cases))
        assert [call.wait(message)[0].failure.field for message, _ in cases] == [field for _, field in cases]


def test_an_unknown_field_beside_submissions_fails_them_and_not_the_stream(call):
    call.send(refused := submission([5], max_tokens=1), extra=UNKNOWN_FIELD)
    call.send(served := submission([5], max_tokens=1))
    assert call.wait(refused)[0].failure.reason == "UNKNOWN_FIELD"
    assert call.wait(served)[0].finish_reason == LENGTH


def test_a_key_in_use_is_refused(call, cancelled):
    call.send(message := submission([5]), message)
    call.close()
    assert "in use" in str(call.wait(message)[0].failure)
    eventually(lambda: message.rollouts[0].key in cancelled)


def test_a_broken_stream_cancels_its_rollouts(call, cancelled):
    call.send(message := submission([5], n=2, stream=True))
    call.read()
    call.replies.cancel()
    eventually(lambda: {rollout.key for rollout in message.rollouts} <= set(cancelled))


def test_the_queue_is_bounded(tiny_llama):
    with start(tiny_llama, max_running=1, max_waiting=2) as server, connect(server.address) as call:
        call.send(held := submission([5], n=2), extra := submission([5], n=2), huge := submission([5], n=4))
        for message, reason in ((extra, "OVERLOADED"), (huge, "INVALID_FIELD")):
            failure = call.wait(message)[0].failure
            assert failure.reason == reason
            assert "--max-waiting" in str(failure)
        call.send(cancel=[rollout.key for rollout in held.rollouts])
        call.send(later := submission([5], n=3, max_tokens=2))
        assert [result.finish_reason for result in call.wait(later)] == [LENGTH] * 3


def test_a_slow_reader_is_dropped_and_stalls_no_one(tiny_llama, cancelled, monkeypatch):
    monkeypatch.setattr("rolltap.worker.rpc.stream.STALL_SECONDS", 0.05)
    with (
        start(tiny_llama, max_unsent_mb=1) as server,
        connect(server.address, ("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)) as slow,
        connect(server.address) as other,
    ):
        slow.send(message := submission([5], n=200, k=128, stream=True))
        eventually(lambda: message.rollouts[0].key in cancelled)
        other.send(served := submission([5], max_tokens=2))
        assert other.wait(served)[0].finish_reason == LENGTH
        with pytest.raises(grpc.RpcError) as raised:
            slow.close()
    failure = errors.from_rpc(raised.value, server.address)
    assert failure.reason == "SLOW_READER"
    assert "--max-unsent-mb" in str(failure)
