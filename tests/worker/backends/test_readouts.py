"""Row r of a readout is from the pass that chose output token r, whatever the scheduler does."""

import numpy as np
import pytest

from rolltap.client import Readout
from tests.support import reference
from tests.support.edited_passes import SITES, entropy, vector
from tests.support.models import VOCAB_SIZE
from tests.worker.harness import prompt, submission

ONE = Readout("one", "resid_post", 1, weight=vector(32), bias=0.5)
MANY = Readout("many", "mlp_out", 2, weight=vector(256, 32), bias=vector(256))
ALL = ["entropy", ONE, MANY]


def test_each_request_gets_its_own_probes_on_every_hook(dense_or_moe):
    probes = [Readout(f"p{n}", *site, weight=vector(n + 1, 32), bias=n) for n, site in enumerate(SITES)]
    cases = [probes, [], ALL, [probes[3]], ["entropy"], [ONE, Readout("same", "resid_post", 1, weight=vector(32))]]
    messages = [submission(prompt(5 + 3 * n), readouts=own, max_tokens=5) for n, own in enumerate(cases)]
    dense_or_moe.call.send(*messages)
    for message in messages:
        dense_or_moe.check_edited(message)


def test_samples_that_share_a_chunked_prefill_and_are_preempted(cramped):
    cramped.check_edited(cramped.submit(submission(prompt(20), n=3, readouts=ALL, max_tokens=45, temperature=0.7)))


def test_a_cached_prompt_still_gives_the_first_token_its_row(worker):
    worker.run(submission(prompt(48), max_tokens=1))
    [result] = worker.check_edited(worker.submit(submission(prompt(48), readouts=ALL, max_tokens=3, stream=True)))
    assert result.chunks[0].cached_tokens >= 32


def test_scoring(dense_or_moe):
    message = submission(prompt(11), scored=prompt(30), readouts=ALL, temperature=1.5)
    dense_or_moe.check_edited(dense_or_moe.submit(message))


def test_rows_are_neither_lost_nor_repeated_when_the_cache_is_flushed(worker):
    message, _ = worker.stall(prompt(20), n=2, readouts=ALL)
    worker.flush()
    worker.sink.make_room()
    worker.check_edited(message)


def test_a_rollout_that_is_aborted_before_its_first_token_has_empty_readouts(worker):
    worker.pause("PAUSE_MODE_KEEP").result()
    message = worker.submit(submission(prompt(5), readouts=ALL))
    worker.call.send(abort=[message.rollouts[0].key])
    [result] = worker.wait(message)
    assert [result[f"readout/{name}"].shape for name in ("entropy", "one", "many")] == [(0,), (0,), (0, 256)]


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.5, "top_k": 2, "top_p": 0.5, "min_p": 0.5}])
def test_entropy_is_unscaled_when_greedy_and_ignores_the_filters(worker, sampling):
    outputs = {"ranks": True, "sampling_mask": "SAMPLING_MASK_MODE_SUPPORT"}
    message = submission(prompt(9), k=3, readouts=["entropy"], outputs=outputs, max_tokens=6, **sampling)
    [result] = worker.check_edited(worker.submit(message))
    assert result["ranks"].max() <= 2


@pytest.mark.parametrize("allowed", [1, 40])
def test_entropy_is_after_bias_and_penalties_and_takes_banned_tokens(worker, allowed):
    bias = {3: 2.0} | dict.fromkeys([0, 1, 2, *range(3 + allowed, VOCAB_SIZE)], -np.inf)
    message = submission(prompt(9), readouts=["entropy"], logit_bias=bias, presence_penalty=1.5, max_tokens=6)
    [result] = worker.run(message)
    logits = reference.solo(worker.model, prompt(9), result.tokens).logits
    logits[:, [*bias]] += np.float32([*bias.values()])
    for row in range(6):
        logits[row, [*{*result.tokens[:row]}]] -= 1.5
    reference.assert_close(result["readout/entropy"], entropy(logits))
