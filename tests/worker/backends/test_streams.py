"""How rollouts reach the router and end: streamed or not, cancelled, aborted, or past their deadline."""

from rolltap._wire.chunks import ABORT, LENGTH
from rolltap.v1.fleet_pb2 import PAUSE_MODE_KEEP, PAUSE_MODE_WAIT
from tests.worker.calls import connect
from tests.worker.harness import assert_rollout, prompt, submission


def test_rollouts_run_to_their_end_after_the_router_closes_its_side(worker):
    messages = {length: submission(prompt(length), n=2, k=128, max_tokens=20, stream=length < 9) for length in (3, 50)}
    worker.call.send(*messages.values())
    worker.call.close()
    for message in messages.values():
        assert [result.finish_reason for result in worker.check(message)] == [LENGTH] * 2
    assert len(worker.wait(messages[3])[0].chunks) == 20


def test_a_cancelled_rollout_gets_no_last_chunk_and_is_dropped(worker):
    message, [result] = worker.stall(prompt(5))
    key = message.rollouts[0].key
    worker.call.send(cancel=[key, key, 10**12])
    worker.call.close()
    assert not result.ended
    worker.pause(PAUSE_MODE_WAIT).result()  # it would wait for a rollout that the backend still held


def test_an_aborted_rollout_ends_with_whole_arrays_and_its_sibling_goes_on(worker):
    message, [aborted, sibling] = worker.stall(prompt(5), n=2, k=3)
    worker.call.send(abort=[0, message.rollouts[0].key])
    while not aborted.ended:
        worker.call.read()
    worker.sink.make_room()
    worker.wait(message)
    assert (aborted.finish_reason, sibling.finish_reason) == (ABORT, LENGTH)
    assert len(aborted.tokens) < len(sibling.tokens) == 20
    for rollout, result in zip(message.rollouts, (aborted, sibling), strict=True):
        assert_rollout(worker.model, prompt(5), result, 1, 3, {1: worker.rows(message, rollout, 1)})


def test_a_deadline_fails_its_rollouts(worker):
    worker.call.send(message := submission([5], n=2, timeout=0.05))
    assert [result.failure.reason for result in worker.call.wait(message)] == ["DEADLINE_EXCEEDED"] * 2


def test_a_router_that_is_behind_starts_nothing_new_and_keeps_its_stream(worker):
    with connect(worker.address, ("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)) as behind:
        behind.send(first := submission([5], n=16, k=128, max_tokens=30, stream=True))  # half a MiB
        behind.read()
        worker.pause(PAUSE_MODE_WAIT).result()
        worker.resume()
        behind.send(expiring := submission([6], max_tokens=1, timeout=1), later := submission([7], max_tokens=1))
        assert worker.run(submission([8], max_tokens=3))[0].finish_reason == LENGTH
        worker.pause(PAUSE_MODE_KEEP).result()  # so that reading does not start `expiring` before its deadline
        [expired] = behind.wait(expiring)
        assert (expired.failure.reason, expired.chunks) == ("DEADLINE_EXCEEDED", [])
        worker.resume()
        assert [len(result.tokens) for result in behind.wait(first) + behind.wait(later)] == [30] * 16 + [1]
