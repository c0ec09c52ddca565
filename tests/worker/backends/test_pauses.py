"""The three modes of a pause."""

from rolltap._wire.chunks import ABORT, LENGTH
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PAUSE_MODE_WAIT
from tests.support import reference
from tests.support.services import eventually
from tests.worker.calls import healthy
from tests.worker.harness import prompt, submission, weight_parts


def test_a_waiting_pause_lets_rollouts_end_and_holds_later_ones(worker):
    message, _ = worker.stall(prompt(5))
    paused = worker.pause(PAUSE_MODE_WAIT)
    eventually(lambda: worker.describe().paused)
    worker.call.send(later := submission(prompt(3), max_tokens=2))
    worker.assert_holds_submissions()
    assert not paused.done()
    worker.sink.make_room()
    paused.result()
    worker.pause(PAUSE_MODE_ABORT).result()  # finds nothing under way
    assert worker.call.wait(message)[0].finish_reason == LENGTH
    worker.assert_holds_submissions()
    assert not worker.call.results[later.rollouts[0].key].chunks
    worker.resume()
    assert not worker.describe().paused
    assert worker.call.wait(later)[0].finish_reason == LENGTH


def test_a_resume_ends_the_wait(worker):
    message, [result] = worker.stall(prompt(5))
    paused = worker.pause(PAUSE_MODE_WAIT)
    eventually(lambda: worker.describe().paused)
    worker.resume()
    paused.result()
    worker.call.send(abort=[message.rollouts[0].key])
    worker.call.wait(message)
    assert result.finish_reason == ABORT


def test_a_kept_rollout_stands_still_through_a_flush_and_an_update(worker, tiny_llama):
    message, [result] = worker.stall(prompt(5), max_tokens=60)
    worker.pause(PAUSE_MODE_KEEP).result()
    worker.sink.make_room()
    worker.assert_holds_submissions()
    count = len(result.tokens)
    worker.flush()
    worker.update(weight_parts(reference.load(tiny_llama).state_dict()))
    worker.assert_holds_submissions()
    assert len(result.tokens) == count < 60
    assert (worker.describe().weight_version, worker.describe().paused, healthy(worker.channel)) == ("new", True, True)
    worker.resume()
    worker.call.wait(message)
    assert [chunk.weight_version for chunk in result.chunks] == ["0"] * count + ["new"] * (60 - count)
    worker.check(message)


def test_an_aborting_pause_ends_rollouts(worker):
    message, [result] = worker.stall(prompt(5))
    worker.pause(PAUSE_MODE_ABORT).result()
    worker.call.wait(message)
    assert result.finish_reason == ABORT
    worker.assert_holds_submissions()
