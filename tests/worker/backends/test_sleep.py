"""Sleeping and waking. On a CPU the engines free nothing, so only tests/gpu measures memory."""

import numpy as np

from tests.worker.backends.test_updates import assert_serves, checked
from tests.worker.calls import failure_of, healthy
from tests.worker.harness import from_folder, prompt, submission


def test_a_rollout_stands_still_through_a_sleep_and_values_are_as_before(moe_worker):
    worker = moe_worker
    [before] = worker.run(submission(prompt(40), k=8, max_tokens=3))
    message, [result] = worker.stall(prompt(5), max_tokens=12)
    worker.sleep()
    worker.sleep()
    worker.sink.make_room()
    worker.resume()  # it does not end a sleep
    worker.assert_holds_submissions()
    count = len(result.tokens)
    worker.flush()
    worker.assert_holds_submissions()
    assert (len(result.tokens), worker.describe().asleep, healthy(worker.channel)) == (count, True, True)
    assert count < 12
    worker.wake()
    assert not worker.describe().asleep
    worker.check(message)
    [after] = worker.check(worker.submit(submission(prompt(40), k=8, max_tokens=3)))
    assert after.chunks[0].cached_tokens <= 5
    np.testing.assert_allclose(*(each.chunks[0].arrays["top_logprobs"][0] for each in (before, after)), atol=1e-5)


def test_updates_take_effect_in_a_sleep_and_leave_the_worker_asleep(moe_worker, moe):
    moe_worker.sleep()
    assert failure_of(lambda: moe_worker.update(checked(moe[1], moe[0]))).reason == "WEIGHT_CHECK_FAILED"
    moe_worker.assert_holds_submissions()
    moe_worker.wake()
    assert_serves(moe_worker, moe[0], "0")
    for parts, model in ((checked(moe[1], moe[1]), moe[1]), (from_folder(moe[0]), moe[0])):
        moe_worker.sleep()
        moe_worker.update(parts)
        moe_worker.assert_holds_submissions()
        assert moe_worker.describe().asleep
        moe_worker.wake()
        assert_serves(moe_worker, model, "new")
