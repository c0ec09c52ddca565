"""Drives a worker of any backend through its gRPC contract, with a stand-in for its telemetry sender."""

import math

import numpy as np

from rolltap._wire.tensors import from_vector
from rolltap.v1 import worker_pb2 as pb
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT
from rolltap.v1.worker_pb2_grpc import WorkerServiceStub
from tests.support.activations import assert_same
from tests.support.services import eventually
from tests.worker.calls import Call, SteppedUpdate
from tests.worker.harness import (
    Sink,
    assert_edited,
    assert_rollout,
    prompt,
    submission,
    update_requests,
)


class StallingSink(Sink):
    """Becomes full once it has been sent the rows before the position `full_at` of every request in `awaited`."""

    full_at, awaited = math.inf, frozenset()

    def send_rows(self, rows):
        super().send_rows(rows)
        if rows.start + max(rows.lengths) >= self.full_at:
            self.awaited -= {rows.request_id}
            self.full = not self.awaited

    def make_room(self):
        self.full_at, self.full = math.inf, False

    def close(self, timeout):
        self.make_room()


class Driver:
    """One Serve call and the control calls, to a worker that serves `model` and captures into `sink`."""

    def __init__(self, channel, model, sink):
        self.channel, self.model, self.sink = channel, model, sink
        self.stub, self.call = WorkerServiceStub(channel), Call(channel)
        self._updates = []

    def reset(self):
        """Leaves the worker as it started, for the next test."""
        self.call.replies.cancel()
        self.call.requests.put(None)
        for update in self._updates:
            update.drop()
        self.pause(PAUSE_MODE_ABORT).result()
        self.wake()
        if self.describe().weight_version != "0":
            self.update([{"source": {"version": "0", "folder": self.model}}])
        for name in self.describe().adapters:
            self.remove_adapter(name)
        self.flush()
        self.resume()
        self.sink.make_room()
        self.sink.sent.clear()

    def describe(self):
        return self.stub.Describe(pb.DescribeRequest())

    def pause(self, mode):
        return self.stub.PauseWorker.future(pb.PauseWorkerRequest(mode=mode), timeout=60)

    def resume(self):
        self.stub.ResumeWorker(pb.ResumeWorkerRequest())

    def sleep(self):
        self.stub.SleepWorker(pb.SleepWorkerRequest())

    def wake(self):
        self.stub.WakeWorker(pb.WakeWorkerRequest())

    def flush(self):
        self.stub.FlushWorker(pb.FlushWorkerRequest())

    def update(self, parts):
        self.stub.UpdateWorker(update_requests(parts))

    def remove_adapter(self, name, version=None):
        version = version or self.describe().adapters[name]
        self.stub.RemoveWorkerAdapter(pb.RemoveWorkerAdapterRequest(adapter=name, weight_version=version))

    def stage(self, parts, **first):
        """Starts a StageUpdate call, and sends it all the parts."""
        self._updates.append(SteppedUpdate(self.stub, parts, **first))
        return self._updates[-1]

    def submit(self, message):
        self.call.send(message)
        return message

    def wait(self, message):
        """Returns each rollout's result, once they have all ended and their rows have reached the sink."""
        results = self.call.wait(message)
        if message.HasField("capture"):
            eventually(lambda: not self.describe().unstored_seconds)
        return results

    def run(self, message):
        return self.wait(self.submit(message))

    def stall(self, tokens, n=1, **options):
        """Starts streamed rollouts, and lets back-pressure stop them after about four tokens, until `sink.make_room`.

        A test can then act in mid-rollout without racing the model. Returns the submission and its results so far.
        """
        message = submission(tokens, n, **{"layers": [1], "stream": True, "max_tokens": 20, **options})
        # Rows that are marked as recomputed are sent without waiting for later rows, which fills the sink on time.
        # On an engine, one rollout may be a pass behind its sibling.
        self.sink.awaited = {rollout.request_id for rollout in message.rollouts}
        message.recomputed_end = self.sink.full_at = len(tokens) + 3
        self.submit(message)
        eventually(lambda: self.sink.full)
        results = [self.call.results[rollout.key] for rollout in message.rollouts]
        while not all(len(result.tokens) >= 4 for result in results):
            self.call.read()
        return message, results

    def assert_holds_submissions(self):
        """It also reads everything that the worker had sent before."""
        [result] = self.call.wait(self.submit(submission(prompt(4), max_tokens=1, timeout=0.1)))
        assert (result.failure.reason, result.chunks) == ("DEADLINE_EXCEEDED", [])

    def rows(self, message, rollout, layer):
        length = message.prompt_token_ids.shape[0]
        return self.sink.rollout_rows(message.rollouts[0].request_id, rollout.request_id, length, layer)

    def check_edited(self, message):
        """Like `check`, for a submission with readouts or edits. It compares the first rollout's captured rows."""
        results = self.wait(message)
        solos = [assert_edited(self.model, message, result) for result in results]
        if message.HasField("capture"):
            stored = self.sink.read(0, message.rollouts[0].request_id)
            assert {hook for hook, _ in stored} == {*message.capture.hooks}
            for site, values in stored.items():
                assert_same(values, solos[0].rows[site], site)
        return results

    def check(self, message, model=None):
        """Waits for a submission, and compares all that it gave with a solo forward pass. Returns the results."""
        tokens, sampling = from_vector(message.prompt_token_ids, np.int32, "prompt"), message.sampling
        results = self.wait(message)
        for rollout, result in zip(message.rollouts, results, strict=True):
            assert len(result.tokens) == (sampling.max_tokens or message.scored_token_ids.shape[0])
            rows = {layer: self.rows(message, rollout, layer) for layer in message.capture.layers}
            assert_rollout(
                model or self.model, tokens, result, sampling.temperature, message.outputs.top_logprobs, rows
            )
        return results
