"""Placement, health and cancellation."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest

from rolltap.client import Capture, DeadlineError, InvalidRequestError, UnavailableError
from rolltap.router.fleet.worker import Worker
from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.v1.generation_pb2 import GenerateRequest
from rolltap.v1.generation_pb2_grpc import GenerationServiceStub
from tests.serving.monitoring.harness import Scrape
from tests.support.services import eventually, run
from tests.support.templates import template_path


def started(client, **options):
    """A stream whose first piece has arrived."""
    stream = client.stream([[1]], **options)
    next(stream)
    return stream


def serves(client):
    with suppress(UnavailableError):
        return client.generate([[1]])


def test_the_least_loaded_worker_gets_the_job(canned, connect):
    first, second = canned(), canned()
    first.held = second.held = True
    client = connect(first, second, policy="least_loaded")
    streams = [started(client, n=n) for n in (5, 1, 1, 2, 2, 1)]
    assert [len(submission.rollouts) for submission in first.submissions] == [5, 1]
    assert [len(submission.rollouts) for submission in second.submissions] == [1, 1, 2, 2]
    for stream in streams:
        stream.close()


def test_idle_workers_take_turns(canned, connect):
    workers = [canned() for _ in range(3)]
    client = connect(*workers)
    for _ in range(6):
        client.generate([[1]])
    assert [len(worker.submissions) for worker in workers] == [2, 2, 2]


def test_placing_a_prompt_checks_few_of_many_workers(canned, connect, monkeypatch):
    workers = [canned() for _ in range(24)]
    client, checked, refusal = connect(*workers), [], Worker._refusal
    monkeypatch.setattr(Worker, "_refusal", lambda worker, request: checked.append(worker) or refusal(worker, request))
    for token in range(24):
        client.generate([[token]])
    assert [len(worker.submissions) for worker in workers] == [1] * 24
    assert len(checked) <= 4 * 24


def test_small_jobs_do_not_pass_a_large_one_but_use_the_workers_that_it_cannot(canned, connect):
    wide, narrow = canned(max_running=2), canned(max_running=1, max_top_logprobs=0)
    wide.held = narrow.held = True
    client = connect(wide, narrow, monitoring=MonitoringConfig(0))

    def queued(count):
        return eventually(lambda: Scrape(client.address.metrics)("router_queued_calls") == count)

    with ThreadPoolExecutor(2) as threads:
        first = started(client, top_logprobs=1)
        large = threads.submit(client.generate, [[2]], n=4, top_logprobs=1)
        queued(1)
        small = threads.submit(client.generate, [[3]], top_logprobs=1)
        queued(2)
        started(client).close()
        assert (len(wide.submissions), len(narrow.submissions)) == (1, 1)
        wide.held = False
        assert (len(large.result()), len(small.result())) == (4, 1)
    first.close()
    assert [len(submission.rollouts) for submission in wide.submissions] == [1, 4, 1]


def test_closing_a_stream_cancels_its_rollouts_and_no_others(canned, connect):
    worker = canned()
    worker.held = True
    client = connect(worker)
    kept, closed = started(client), started(client, n=3)
    closed.close()
    eventually(lambda: len(worker.running) == 1)
    assert sorted(worker.cancelled) == [rollout.key for rollout in worker.submissions[1].rollouts]
    worker.held = False
    assert [piece.finish_reason for piece in kept] == [None, None, "length"]


def test_a_deadline_reaches_the_worker(canned, connect):
    worker = canned()
    worker.held = True
    with pytest.raises(DeadlineError):
        connect(worker).generate([[1]], timeout=1)
    eventually(lambda: worker.cancelled)
    assert worker.submissions[0].HasField("timeout_seconds")


def test_an_unhealthy_worker_leaves_the_rotation_and_returns(canned, connect):
    worker = canned()
    client = connect(worker)
    run(worker.server.set_healthy(False))
    eventually(lambda: not serves(client))
    with pytest.raises(UnavailableError, match=worker.url) as caught:
        client.generate([[1]])
    assert (caught.value.reason, caught.value.retry_after) == ("NO_WORKER", 1)
    run(worker.server.set_healthy(True))
    assert eventually(lambda: serves(client))[0].finish_reason == "length"


def test_a_worker_with_another_model_gets_nothing(canned, connect):
    ours, other = canned(), canned("some/other-model")
    client = connect(ours, other)
    client.generate([[1]] * 4)
    assert not other.submissions
    assert [each.detail for each in client.workers() if each.url == other.url] == [
        f"it serves 'some/other-model', and the fleet {ours.description.model.name!r}: "
        "if it has later weights of the same model, give it --served-name"
    ]


def test_round_robin_takes_no_notice_of_load(canned, connect):
    first, second = canned(), canned()
    first.held = second.held = True
    client = connect(first, second, policy="round_robin")
    streams = [started(client, n=n) for n in (9, 1, 2, 3)]
    assert [len(submission.rollouts) for submission in first.submissions] == [9, 2]
    for stream in streams:
        stream.close()


def test_a_prompt_goes_where_its_prefix_is_until_that_worker_is_overloaded(canned, connect):
    workers = [canned(), canned(), canned()]
    client = connect(*workers)
    for turn in range(1, 5):
        client.generate([[token] * (60 + 20 * turn) for token in (5, 6, 7)])
    assert [len({s.prompt_token_ids.data[:4] for s in worker.submissions}) for worker in workers] == [1, 1, 1]

    client.generate([[5] * 32 + [token] * 100 for token in (8, 9, 10)])  # a shared system prompt draws nothing
    assert [len(worker.submissions) for worker in workers] == [5, 5, 5]
    for worker in workers:
        worker.held = True
    stream = client.stream([[5] * 100] * 40)
    next(stream)
    eventually(lambda: sum(len(worker.running) for worker in workers) == 40)
    assert all(worker.running for worker in workers)
    stream.close()


def test_replicas_send_a_sessions_turns_to_one_worker(canned, connect, tmp_path):
    workers = [canned(), canned(), canned()]
    clients = [connect(*workers, data_dir=tmp_path, chat_template=template_path("qwen3")) for _ in range(2)]
    session = clients[0].create_session()
    for turn in range(6):
        clients[turn % 2].session(session.id).chat([{"role": "user", "content": str(turn)}])
    assert sorted(len(worker.submissions) for worker in workers) == [0, 0, 6]


def test_a_full_queue_refuses_new_calls_and_keeps_the_waiting_ones(canned, connect):
    worker = canned(max_running=1)
    worker.held = True
    client = connect(worker, max_queued_calls=1)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.generate, [[1], [2], [3], [4]])
        eventually(lambda: len(worker.submissions) == 2)
        with pytest.raises(UnavailableError, match="--max-queued-calls") as caught:
            client.generate([[1]])
        assert (caught.value.reason, caught.value.retry_after) == ("OVERLOADED", 1)
        worker.held = False
        assert [rollout.prompt_token_ids[0] for rollout in waiting.result()] == [1, 2, 3, 4]


def test_capture_goes_only_where_it_can_be_honoured(canned, connect, telemetry):
    plain, capturing = canned(), canned(hooks=["resid_post"])
    connect(plain, capturing, telemetry=telemetry).generate([[1]] * 4, capture=Capture(["resid_post"]))
    assert (len(plain.submissions), len(capturing.submissions)) == (0, 4)
    for client in (connect(plain, telemetry=telemetry), connect(capturing)):
        with pytest.raises(InvalidRequestError, match="--telemetry") as caught:
            client.generate([[1]], capture=Capture(["resid_post"]))
        assert (caught.value.reason, caught.value.field) == ("UNSUPPORTED_FIELD", "capture")


def test_a_call_does_not_wait_for_all_the_calls_that_another_caller_has_queued(canned, connect, stack):
    worker = canned(max_running=1)
    worker.held = True
    address, calls = connect(worker, monitoring=MonitoringConfig(metrics_port=0)).address, []

    def all_arrived():
        return Scrape(address.metrics)("router_queued_calls") == len(calls) - 2  # the worker has two

    for token, count in ((1, 22), (2, 1)):
        channel = stack.enter_context(grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]))
        request = GenerateRequest(prompts=[{"token_ids": {"ids": [token]}}])
        calls += [GenerationServiceStub(channel).Generate(request) for _ in range(count)]
        eventually(all_arrived)
    worker.held = False
    assert all(list(map(list, calls)))
    assert [submission.prompt_token_ids.data[0] for submission in worker.submissions] == [1, 1, 1, 2] + [1] * 19
