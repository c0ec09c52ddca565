"""Real workers that stop under a router."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from rolltap.client import Capture, Client, UnavailableError
from rolltap.serving.process.lifecycle import Lifecycle
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.support import reference
from tests.support.canned import router
from tests.support.services import eventually, in_process
from tests.support.valkey import free_port

pytestmark = pytest.mark.slow

OPTIONS = {"seed": 3, "ignore_eos": True, "max_tokens": 200, "capture": Capture(["resid_post"], [1])}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def worker(stack, tiny_llama, telemetry):
    """Starts a worker. It has `url` and `stop`."""

    def start(**lifecycle):
        config = WorkerConfig(tiny_llama, port=0, device="cpu", telemetry=telemetry, lifecycle=Lifecycle(**lifecycle))
        own = stack.enter_context(ExitStack())
        server = own.enter_context(in_process(serve(config)))
        server.url, server.stop = f"grpc://{server.address}", own.close
        return server

    return start


def begin_and_hold(client):
    """A stream whose rollout stands still on its worker, until `resume`."""
    while True:
        stream = client.stream([[5, 6, 7]], **OPTIONS)
        pieces = [next(stream)]
        client.pause("keep")
        if any(each.load for each in client.workers()):
            return stream, pieces
        client.resume()


def check(model, store, pieces):
    tokens = [token for piece in pieces for token in piece.token_ids]
    assert (len(tokens), pieces[-1].finish_reason) == (200, "length")
    alone = reference.solo(model, [5, 6, 7], tokens)
    reference.assert_close(store.read(pieces[0].request_id, "resid_post", 1, wait=60), alone.resid_post[1])
    return tokens


def test_a_stopping_worker_hands_its_rollouts_over(stack, worker, tiny_llama, telemetry, store):
    first, second = worker(), worker()
    client = stack.enter_context(Client(stack.enter_context(router(first, telemetry=telemetry, max_attempts=1))))
    stream, pieces = begin_and_hold(client)
    client.add_worker(second.url)
    first.stop()
    client.remove_worker(first.url)
    client.resume()
    pieces += stream
    [unmoved] = client.generate([[5, 6, 7]], **OPTIONS)
    assert check(tiny_llama, store, pieces) == unmoved.token_ids.tolist()
    assert store.request(pieces[0].request_id).workers == [first.url, second.url]
    assert store.recomputed(pieces[0].request_id, "resid_post", 1) == []


def test_a_clean_stop_logs_no_warning(stack, worker, caplog):
    caplog.set_level(logging.INFO, "rolltap")
    only = worker()
    client = stack.enter_context(Client(stack.enter_context(router(only))))
    client.generate([[5]], max_tokens=1)
    caplog.clear()
    only.stop()
    eventually(lambda: f"{only.url}: " in caplog.text)  # the router's note that it is down
    assert "Serve ended with UNAVAILABLE" in caplog.text
    assert {record.levelname for record in caplog.records if record.name.startswith("rolltap")} == {"INFO"}


def test_the_last_worker_finishes_its_rollouts_and_is_live_but_not_ready(stack, worker, tiny_llama, telemetry, store):
    port = free_port()
    only = worker(health_port=port, stop_seconds=600)
    stack.enter_context(in_process(only.probes()))
    probe = HealthStub(stack.enter_context(grpc.insecure_channel(f"127.0.0.1:{port}")))

    def serving():
        answers = (probe.Check(HealthCheckRequest(service=name)) for name in ("", "liveness"))
        return [answer.status == HealthCheckResponse.SERVING for answer in answers]

    client = stack.enter_context(Client(stack.enter_context(router(only, telemetry=telemetry)), retry_seconds=0))
    stream, pieces = begin_and_hold(client)
    assert serving() == [True, True]
    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(only.stop)
        eventually(lambda: client.workers()[0].detail == "it is stopping")
        assert serving() == [False, True]
        with pytest.raises(UnavailableError, match="it is stopping"):
            client.generate([[5]])
        client.resume()
        pieces += stream
        stopping.result()
    check(tiny_llama, store, pieces)


def test_a_rollout_that_outlasts_the_stop_fails_as_retryable(stack, worker, telemetry):
    only = worker(stop_seconds=0)
    client = stack.enter_context(Client(stack.enter_context(router(only, telemetry=telemetry))))
    stream, _ = begin_and_hold(client)
    only.stop()
    with pytest.raises(UnavailableError, match="--stop-seconds") as caught:
        list(stream)
    assert caught.value.reason == "STOPPING"


def test_work_that_reaches_a_stopping_worker_before_a_health_check_moves_on(stack, worker, tiny_llama, telemetry):
    first, second = worker(stop_seconds=600), worker()
    holder = stack.enter_context(Client(stack.enter_context(router(first, telemetry=telemetry))))
    unaware = router(first, second, health_interval=600, max_attempts=1, policy="round_robin")
    client = stack.enter_context(Client(stack.enter_context(unaware), retry_seconds=0))
    stream, _ = begin_and_hold(holder)
    with ThreadPoolExecutor() as pool:
        pool.submit(first.stop)
        eventually(lambda: holder.workers()[0].state == "draining")
        try:
            rollouts = client.generate([[5], [6], [7]], max_tokens=3, ignore_eos=True)
            assert [each.state for each in client.workers() if each.url == first.url] == ["draining"]
        finally:
            stream.close()
    for rollout in rollouts:
        alone = reference.solo(tiny_llama, rollout.prompt_token_ids, rollout.token_ids)
        reference.assert_logprobs(alone.logprobs(), rollout.token_ids, rollout.logprobs)
