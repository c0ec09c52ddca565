"""A worker whose engine is stuck or dead fails its health checks, and a dead thread or task fails its calls."""

import threading

import grpc
import pytest

from rolltap._wire.chunks import LENGTH
from rolltap.client import Client, UnavailableError
from rolltap.v1 import worker_pb2 as pb
from rolltap.v1.fleet_pb2 import PAUSE_MODE_WAIT
from rolltap.v1.worker_pb2_grpc import WorkerServiceStub
from rolltap.worker.backends.shared.backend import ThreadedBackend
from rolltap.worker.backends.torch.decode_loop import DecodeLoop
from rolltap.worker.backends.torch.runners.packed import PackedRunner
from rolltap.worker.rpc.service import WorkerService
from rolltap.worker.rpc.stream import ServeStream
from tests.support.canned import router
from tests.support.services import eventually
from tests.worker.calls import Call, failure_of, healthy, start
from tests.worker.harness import from_folder, prompt, submission, update_requests


@pytest.fixture
def channel(tiny_llama):
    with start(tiny_llama, max_step_seconds=0.5) as server, grpc.insecure_channel(server.address) as channel:
        yield channel


@pytest.fixture
def call(channel):
    call = Call(channel)
    yield call
    call.requests.put(None)


def fault(*_):
    raise ZeroDivisionError


def test_a_worker_is_unhealthy_while_a_step_is_stuck(channel, call, monkeypatch):
    unstuck, run = threading.Event(), PackedRunner.run
    monkeypatch.setattr(PackedRunner, "run", lambda *step: unstuck.wait(60) and run(*step))
    call.send(submission(prompt(3), max_tokens=1))
    eventually(lambda: not healthy(channel))
    unstuck.set()
    eventually(lambda: healthy(channel))


def test_a_router_checks_on_the_stream_and_still_learns_of_a_stuck_step(tiny_llama, monkeypatch):
    unstuck, run, asked, described = threading.Event(), PackedRunner.run, [], []
    monkeypatch.setattr(PackedRunner, "run", lambda *step: unstuck.wait(60) and run(*step))
    for owner, name, calls in ((ServeStream, "answer_check", asked), (WorkerService, "describe", described)):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, real=real, calls=calls: calls.append(1) or real(*given))
    with (
        start(tiny_llama, max_step_seconds=0.5) as server,
        router(f"grpc://{server.address}") as address,
        Client(address, retry_seconds=0) as client,
    ):
        eventually(lambda: len(asked) >= 5)
        assert len(described) == 1
        with pytest.raises(UnavailableError, match="not serving"):
            client.generate([[5]], max_tokens=1)
        unstuck.set()
        eventually(lambda: client.workers()[0].state == "serving")


def test_a_worker_is_unhealthy_once_its_device_is_broken(channel, call, monkeypatch):
    monkeypatch.setattr(PackedRunner, "run", fault)
    monkeypatch.setattr("rolltap.worker.backends.torch.decode_loop.device_works", lambda _: False)
    call.send(message := submission(prompt(3)))
    assert call.wait(message)[0].failure.reason == "INTERNAL"
    eventually(lambda: not healthy(channel))


def test_a_dead_decode_thread_fails_health_and_every_call(channel, call, monkeypatch, caplog, tiny_llama):
    stub = WorkerServiceStub(channel)
    call.send(submission(prompt(3), stream=True))
    call.read()
    monkeypatch.setattr(DecodeLoop, "pause", fault)
    later = [
        lambda: stub.ResumeWorker(pb.ResumeWorkerRequest()),
        lambda: stub.UpdateWorker(update_requests(from_folder(tiny_llama))),
        lambda: Call(channel).close(),
    ]
    for waiting in (lambda: stub.PauseWorker(pb.PauseWorkerRequest(mode=PAUSE_MODE_WAIT)), call.close, *later):
        assert failure_of(waiting).reason == "WORKER_LOST"
    eventually(lambda: not healthy(channel))
    assert "ZeroDivisionError" in caplog.text


def test_a_dead_health_check_fails_health_and_the_streams(channel, call, monkeypatch):
    monkeypatch.setattr(ThreadedBackend, "problem", fault)
    assert failure_of(call.read).reason == "WORKER_LOST"
    eventually(lambda: not healthy(channel))


@pytest.mark.parametrize(("owner", "method"), [(ThreadedBackend, "submit"), (ServeStream, "report")])
def test_a_fault_in_reading_or_writing_a_stream_fails_that_stream_alone(channel, call, monkeypatch, owner, method):
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, fault)
        call.send(submission(prompt(3), stream=True))
        assert failure_of(call.read).reason == "INTERNAL"
    other = Call(channel)
    other.send(message := submission(prompt(3), max_tokens=2))
    other.close()
    assert (other.wait(message)[0].finish_reason, healthy(channel)) == (LENGTH, True)
