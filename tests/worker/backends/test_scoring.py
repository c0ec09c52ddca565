"""Scoring returns the given tokens, with the logprobs and rows of a solo pass."""

import pytest

from tests.support.models import EOS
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
