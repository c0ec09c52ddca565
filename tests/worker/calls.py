"""Starts a worker in this process, and calls it over its socket."""

import queue
from collections import defaultdict
from contextlib import contextmanager

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rolltap._wire import errors
from rolltap._wire.codec.worker_steps import unpack_step
from rolltap.v1.worker_pb2 import DescribeRequest, ServeRequest, StageUpdateRequest
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.support.services import eventually, in_process
from tests.worker.harness import Result


class Call:
    """A Serve call on a channel with gRPC's default limits."""

    def __init__(self, channel):
        self.requests = queue.SimpleQueue()
        self.replies = channel.stream_stream("/rolltap.v1.WorkerService/Serve")(iter(self.requests.get, None))
        self.results = defaultdict(Result)

    def send(self, *submissions, cancel=(), abort=(), extra=b""):
        self.requests.put(
            ServeRequest(submissions=submissions, cancel_keys=cancel, abort_keys=abort).SerializeToString() + extra
        )

    def read(self, data=None):
        chunks, failures = unpack_step(data or next(self.replies))
        for chunk in chunks:
            self.results[chunk.index].chunks.append(chunk)
        for failure in failures:
            for key in failure.keys or [None]:
                self.results[key].failure = errors.from_message(failure.error)

    def wait(self, message):
        results = [self.results[rollout.key] for rollout in message.rollouts] or [self.results[None]]
        while not all(result.ended for result in results):
            self.read()
        return results

    def close(self):
        self.requests.put(None)
        for data in self.replies:
            self.read(data)


class SteppedUpdate:
    """A StageUpdate call. Its methods raise the worker's refusal."""

    def __init__(self, stub, parts, **first):
        self._stub, self._requests = stub, queue.SimpleQueue()
        self._replies = stub.StageUpdate(iter(self._requests.get, None))
        self._requests.put(StageUpdateRequest(part=parts[0], **first))
        for part in parts[1:]:
            self._requests.put(StageUpdateRequest(part=part))

    def answer(self):
        reply = next(self._replies)
        if reply.HasField("error"):
            raise errors.from_message(reply.error)
        return reply

    def step(self, name):
        self._requests.put(StageUpdateRequest(step=f"UPDATE_STEP_{name}"))
        self.answer()

    def drop(self):
        self._replies.cancel()
        self._requests.put(None)
        eventually(lambda: not self._stub.Describe(DescribeRequest()).updating)


@contextmanager
def connect(address, *options):
    with grpc.insecure_channel(address, options) as channel:
        call = Call(channel)
        try:
            yield call
        finally:
            call.requests.put(None)


def start(model, device="cpu", **settings):
    return in_process(serve(WorkerConfig(model, port=0, device=device, **settings)))


def healthy(channel):
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def failure_of(call):
    """The error that `call()` gets from the worker."""
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return errors.from_rpc(caught.value, "worker")
