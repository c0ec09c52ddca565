"""Pauses, aborts, resumed rollouts and health."""

import queue
import threading
import time

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rolltap._wire import errors
from rolltap._wire.chunks import ABORT, LENGTH
from rolltap.v1 import worker_pb2 as pb
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PAUSE_MODE_WAIT
from rolltap.v1.worker_pb2_grpc import WorkerServiceStub
from rolltap.worker.backends.torch.runners.packed import PackedRunner
from tests.support import reference
from tests.support.services import eventually
from tests.worker.harness import prompt, submission, update_requests, weight_parts
from tests.worker.rpc.test_service import Call, start


class Worker:
    """A worker over its socket, whose forward passes are slow, and hang unless `unstuck` is set."""

    def __init__(self, channel):
        self.stub, self.call = WorkerServiceStub(channel), Call(channel)
        self.health = health_pb2_grpc.HealthStub(channel)
        self.unstuck = threading.Event()
        self.unstuck.set()

    def describe(self):
        return self.stub.Describe(pb.DescribeRequest())

    def healthy(self):
        return self.health.Check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING

    def pause(self, mode):
        return self.stub.PauseWorker.future(pb.PauseWorkerRequest(mode=mode), timeout=60)

    def resume(self):
        self.stub.ResumeWorker(pb.ResumeWorkerRequest())

    def begin(self, tokens=60):
        self.call.send(message := submission(prompt(5), max_tokens=tokens, stream=True))
        result = self.call.results[message.rollouts[0].key]
        while not result.tokens:
            self.call.read()
        return message, result

    def assert_holds_submissions(self):
        self.call.send(late := submission(prompt(4), max_tokens=1, timeout=0.1))
        [result] = self.call.wait(late)
        assert (result.failure.reason, result.chunks) == ("DEADLINE_EXCEEDED", [])


@pytest.fixture
def worker(tiny_llama, monkeypatch):
    run = PackedRunner.run

    def slowly(self, *step):
        time.sleep(0.01)
        assert worker.unstuck.wait(60)
        return run(self, *step)

    monkeypatch.setattr(PackedRunner, "run", slowly)
    with start(tiny_llama, max_step_seconds=0.5) as server, grpc.insecure_channel(server.address) as channel:
        worker = Worker(channel)
        yield worker
        worker.unstuck.set()
        worker.call.requests.put(None)


def test_a_waiting_pause_lets_rollouts_end_and_holds_later_ones(worker):
    message, _ = worker.begin()
    paused = worker.pause(PAUSE_MODE_WAIT)
    eventually(lambda: worker.describe().paused)
    worker.call.send(later := submission(prompt(3), max_tokens=2))
    paused.result()
    worker.pause(PAUSE_MODE_ABORT).result()  # finds nothing under way
    assert worker.call.wait(message)[0].finish_reason == LENGTH
    worker.assert_holds_submissions()
    assert not worker.call.results[later.rollouts[0].key].chunks
    worker.resume()
    assert not worker.describe().paused
    assert worker.call.wait(later)[0].finish_reason == LENGTH


def test_a_resume_ends_the_wait(worker):
    message, result = worker.begin(tokens=200)
    paused = worker.pause(PAUSE_MODE_WAIT)
    eventually(lambda: worker.describe().paused)
    worker.resume()
    paused.result()
    worker.call.requests.put(pb.ServeRequest(abort_keys=[0, message.rollouts[0].key]).SerializeToString())
    worker.call.wait(message)
    assert result.finish_reason == ABORT


def test_a_kept_rollout_stands_still_through_a_flush_and_an_update(worker, tiny_llama):
    message, result = worker.begin()
    worker.pause(PAUSE_MODE_KEEP).result()
    worker.assert_holds_submissions()
    count = len(result.tokens)
    worker.stub.FlushWorker(pb.FlushWorkerRequest())
    worker.stub.UpdateWorker(update_requests(weight_parts(reference.load(tiny_llama).state_dict())))
    worker.assert_holds_submissions()
    assert len(result.tokens) == count < 60
    assert (worker.describe().weight_version, worker.describe().paused, worker.healthy()) == ("new", True, True)
    worker.resume()
    worker.call.wait(message)
    assert [chunk.weight_version for chunk in result.chunks] == ["0"] * count + ["new"] * (60 - count)
    expected = reference.solo(tiny_llama, prompt(5), result.tokens).logprobs()
    reference.assert_logprobs(expected, result["token_ids"], result["logprobs"])


def test_an_aborting_pause_ends_rollouts(worker):
    message, result = worker.begin(tokens=200)
    worker.pause(PAUSE_MODE_ABORT).result()
    worker.call.wait(message)
    assert result.finish_reason == ABORT
    worker.assert_holds_submissions()


def test_one_update_at_a_time_and_a_cancelled_one_changes_nothing(worker, tiny_llama):
    def refusal():
        with pytest.raises(grpc.RpcError) as caught:
            worker.stub.UpdateWorker(iter([]))
        return errors.from_rpc(caught.value, "worker").reason

    requests = queue.SimpleQueue()
    for request in update_requests(weight_parts(reference.load(tiny_llama).state_dict())[:-1]):
        requests.put(request)
    first = worker.stub.UpdateWorker.future(iter(requests.get, None))
    eventually(requests.empty)
    eventually(lambda: refusal() == "UPDATE_UNDER_WAY")
    first.cancel()
    requests.put(None)
    eventually(lambda: refusal() == "INVALID_FIELD")
    assert worker.describe().weight_version == "0"


def test_a_worker_is_unhealthy_while_a_step_is_stuck(worker):
    worker.unstuck.clear()
    worker.call.send(submission(prompt(3), max_tokens=1))
    eventually(lambda: not worker.healthy())
    worker.unstuck.set()
    eventually(worker.healthy)


def test_a_worker_is_unhealthy_once_its_device_is_broken(worker, monkeypatch):
    monkeypatch.setattr(PackedRunner, "run", lambda *_: 1 / 0)
    monkeypatch.setattr("rolltap.worker.backends.torch.decode_loop.device_works", lambda _: False)
    worker.call.send(message := submission(prompt(3)))
    assert worker.call.wait(message)[0].failure.reason == "INTERNAL"
    eventually(lambda: not worker.healthy())


def test_a_pause_sends_unsent_tokens_and_an_abort_ends_with_whole_arrays(make_bench):
    bench = make_bench(max_running=2)
    requests = [bench.submit(submission(prompt(5, seed), k=3, max_tokens=9, layers=[0])) for seed in range(3)]
    for _ in range(4):
        bench.step()
    bench.engine.abort(requests[0].rollouts)
    bench.engine.pause(PAUSE_MODE_KEEP)
    bench.step()
    results = [bench.of(request)[0] for request in requests]
    assert [(len(each.tokens), each.ended) for each in results] == [(4, True), (4, False), (0, False)]
    bench.engine.abort([*requests[1].rollouts, *requests[2].rollouts])
    bench.step()
    assert [(each.finish_reason, each["top_logprobs"].shape) for each in results] == [
        (ABORT, (count, 3)) for count in (4, 4, 0)
    ]
    for request in requests[:2]:
        request.max_tokens = 4
        bench.check(request)
    bench.finish()


def test_a_resumed_rollout_with_penalties_equals_an_uninterrupted_one(make_bench):
    bench, options = make_bench(), {"frequency_penalty": -0.7, "presence_penalty": -1, "repetition_penalty": 1.2}
    [whole] = bench.run(submission(prompt(6), max_tokens=30, **options))
    message = submission(prompt(6) + whole.tokens[:12], max_tokens=18, **options)
    message.resumed_tokens = 12
    [rest] = bench.run(message)
    assert rest.tokens == whole.tokens[12:]
    reference.assert_close(rest["logprobs"], whole["logprobs"][12:])
    message.resumed_tokens = 19
    with pytest.raises(errors.InvalidRequestError, match="resumed_tokens"):
        bench.submit(message)


@pytest.mark.parametrize("end", [0, 7, 10, 12])
def test_recomputed_rows_are_marked_and_never_mixed_with_others(make_bench, end):
    bench, message = make_bench(max_step_tokens=4), submission(prompt(10), max_tokens=6, layers=[0])
    message.recomputed_end = end
    request = bench.submit(message)
    bench.finish()
    bench.check(request)
    marks = [rows.recomputed for rows in bench.sink.sent for piece in rows.tensors["resid_post", 0] for _ in piece]
    np.testing.assert_array_equal(marks, np.arange(15) < end)


def test_unstored_seconds_counts_gathered_and_unacknowledged_rows(make_bench):
    bench = make_bench()
    bench.submit(submission(prompt(5), max_tokens=4, layers=[0]))
    assert bench.engine.describe().unstored_seconds == 0
    bench.step()
    bench.step()
    assert bench.engine.describe().unstored_seconds > 0
    bench.finish()
    assert bench.engine.describe().unstored_seconds == 0
    bench.sink.oldest_unacknowledged = bench.sink.sent[0].since - 100
    assert bench.engine.describe().unstored_seconds > 100
