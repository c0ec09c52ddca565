"""Placement, health and cancellation."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from rolltap.client import Capture, DeadlineError, InvalidRequestError, UnavailableError
from tests.support.services import eventually, run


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
    client = connect(first, second)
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


def test_a_hung_worker_fails_its_rollouts_and_the_other_goes_on(canned, connect):
    hung, sound = canned(), canned()
    hung.held = True
    client = connect(hung, sound, health_timeout=1)
    stream = started(client)
    hung.hung = True
    with pytest.raises(UnavailableError, match=hung.url) as caught:
        list(stream)
    assert (caught.value.reason, caught.value.metadata) == ("WORKER_LOST", {"worker": hung.url})
    client.generate([[1]] * 4)
    assert (len(hung.submissions), len(sound.submissions)) == (1, 4)
    hung.hung = False


def test_a_worker_with_another_model_gets_nothing(canned, connect):
    ours, other = canned(), canned("some/other-model")
    other.hung = True
    client = connect(ours, other, health_timeout=1)
    other.hung = False
    for _ in range(50):
        client.generate([[1]] * 2)
    assert not other.submissions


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
