"""Each captured row is stored once, under its request and position, and equals that of a solo pass."""

import numpy as np
import pytest

from rolltap.client import Capture
from tests.support.activations import assert_same, solo_activations
from tests.support.reference import assert_close, solo
from tests.worker.harness import prompt, submission

# Every backend has these. It may have more.
HOOKS = ["embed", "resid_pre", "attn_out", "mlp_out", "resid_post", "final_ln"]


def test_each_request_gets_its_own_hooks_layers_and_positions(dense_or_moe):
    worker = dense_or_moe
    cases = [  # each with its positions, for a prompt of 20 tokens
        (Capture(HOOKS, [0, 1, 2]), slice(0, None)),
        (Capture(HOOKS, [2], tokens="prompt"), slice(0, 20)),
        (Capture(HOOKS, [0, 2], tokens="output"), slice(20, None)),
        (Capture(["mlp_out"], [1], tokens=range(7, 23)), slice(7, 23)),
    ]
    messages = [submission(prompt(20, seed), capture=case[0], max_tokens=6) for seed, case in enumerate(cases)]
    worker.call.send(plain := submission(prompt(13), max_tokens=6), *messages)
    worker.check(plain)
    for seed, (message, (capture, window)) in enumerate(zip(messages, cases, strict=True)):
        [result] = worker.wait(message)
        expected = solo_activations(worker.model, prompt(20, seed) + result.tokens[:-1])
        stored = worker.sink.read(window.start, message.rollouts[0].request_id)
        assert {*stored} == {
            site for site in expected if site[0] in capture.hooks and site[1] in (None, *capture.layers)
        }
        for site, values in stored.items():
            assert_same(values, expected[site][window], site)
    assert plain.rollouts[0].request_id not in {rows.request_id for rows in worker.sink.sent}


def test_samples_that_share_a_prompt_and_are_preempted_store_each_row_once(cramped):
    cramped.check(cramped.submit(submission(prompt(20), n=3, k=2, layers=[0, 2], max_tokens=45)))


def test_capture_may_start_after_a_cached_prefix(worker):
    tokens = prompt(50)
    worker.run(submission(tokens[:40], max_tokens=1))
    for start in (37, 50):
        message = submission(tokens, max_tokens=4, layers=[1])
        message.capture_start = start
        [result] = worker.run(message)
        rows = np.concatenate(worker.sink.series(message.rollouts[0].request_id, 1, start))
        assert_close(rows, solo(worker.model, tokens, result.tokens).resid_post[1, start:])
        assert 32 <= result.chunks[-1].cached_tokens <= start


@pytest.mark.parametrize("end", [0, 7, 10, 12])
def test_recomputed_rows_are_marked_and_never_mixed_with_others(cramped, end):
    message = submission(prompt(10), max_tokens=6, layers=[0])
    message.recomputed_end = end
    cramped.check(cramped.submit(message))
    marks = [rows.recomputed for rows in cramped.sink.sent for piece in rows.tensors["resid_post", 0] for _ in piece]
    np.testing.assert_array_equal(marks, np.arange(15) < end)


def test_a_full_sender_holds_only_the_rollouts_that_capture(worker):
    capturing, [result] = worker.stall(prompt(5))
    worker.check(worker.submit(submission(prompt(9), max_tokens=30)))
    assert not result.ended
    worker.sink.make_room()
    worker.check(capturing)
