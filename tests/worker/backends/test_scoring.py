"""Scoring returns the given tokens, with the logprobs and rows of a solo pass."""

import numpy as np
import pytest

from rolltap._wire.tensors import to_tensor
from tests.support.models import EOS, VOCAB_SIZE
from tests.support.reference import assert_chosen, assert_ranks, solo
from tests.worker.harness import prompt, submission


@pytest.mark.parametrize(("name", "longest"), [("worker", 300), ("cramped", 100), ("moe_worker", 40)])
def test_scores_equal_a_solo_pass_whatever_is_cached(request, backend, device, name, longest):
    worker = request.getfixturevalue(name)
    cases = [(prompt(p), [EOS, *prompt(t - 1, 1)]) for p, t in [(1, 1), (1, longest), (60, 40), (33, 2)]]
    for layers in ([0, 2], None, None):
        messages = [submission(tokens, k=8, scored=scored, layers=layers, temperature=0.6) for tokens, scored in cases]
        worker.call.send(*messages, neighbour := submission(prompt(20), 2, max_tokens=40))
        worker.check(neighbour)
        for message, (_, scored) in zip(messages, cases, strict=True):
            assert worker.check(message)[0].tokens == scored


def test_chosen_ids_and_ranks_equal_a_solo_pass_beside_requests_that_ask_for_others(cramped):
    tokens, scored = prompt(20), prompt(30, 1)
    rows = np.random.default_rng(0).integers(-1, VOCAB_SIZE, (30, 5), np.int32)
    rows[3, 2:] = -1
    cases = [
        (rows, {"scored": scored}),
        (np.int32([7, 4, 7]), {"scored": scored, "k": 2}),
        (np.int32([9, -1]), {"max_tokens": 12, "top_k": 4, "outputs": {"sampling_mask": "SAMPLING_MASK_MODE_SUPPORT"}}),
    ]
    messages = [submission(tokens, temperature=0.7, **options) for _, options in cases]
    for message, (chosen, _) in zip(messages, cases, strict=True):
        message.outputs.chosen_token_ids.CopyFrom(to_tensor(chosen))
        message.outputs.ranks = True
    cramped.call.send(*messages, neighbour := submission(prompt(9), max_tokens=12, k=3))
    cramped.check(neighbour)
    for message, (chosen, _) in zip(messages, cases, strict=True):
        [result] = cramped.check(message)
        expected = solo(cramped.model, tokens, result.tokens).logprobs(0.7)
        assert_chosen(expected, chosen, result["chosen_logprobs"])
        assert_ranks(expected, result.tokens, result["ranks"])
    assert result["mask_token_ids"].reshape(12, 4).tolist() == np.argsort(-expected)[:, :4].tolist()
