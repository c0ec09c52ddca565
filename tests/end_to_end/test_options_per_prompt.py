"""A seed for each prompt, and chosen token ids for each scored item, through the client."""

import numpy as np
import pytest

from rolltap.client import InvalidRequestError
from tests.support.reference import assert_chosen, assert_ranks, solo
from tests.support.templates import template_path

FIRST, SECOND = [4, 5, 6], [7, 8]


def test_each_prompt_gets_the_samples_of_a_call_of_its_own_with_its_seed(connect, torch_worker):
    client = connect(torch_worker)

    def sampled(prompts, seed):
        return [r.token_ids.tolist() for r in client.generate(prompts, seed=seed, n=2, max_tokens=8, ignore_eos=True)]

    first, other = sampled([FIRST], 4), sampled([FIRST], 5)
    assert first != other
    assert (
        sampled([FIRST, SECOND, FIRST, FIRST], np.array([4, 4, 5, 4])) == first + sampled([SECOND], 4) + other + first
    )
    for seeds in ([], [1], [1, 2.5]):
        with pytest.raises(InvalidRequestError) as caught:
            sampled([FIRST, SECOND], seeds)
        assert caught.value.field == "seed"


def test_each_scored_item_may_have_its_own_chosen_ids(connect, torch_worker, tiny_llama):
    client, completions = connect(torch_worker), [[9, 10, 11], [12]]
    own = [np.array([[3, 4], [5, -1], [6, 7]]), [8, 9, 10]]
    for given, each in ((own, own), ([3, 4], [[3, 4]] * 2)):
        rollouts = client.score([FIRST, SECOND], completions, chosen_token_ids=given, ranks=True)
        for rollout, chosen in zip(rollouts, each, strict=True):
            expected = solo(tiny_llama, rollout.prompt_token_ids, rollout.token_ids).logprobs()
            assert_chosen(expected, chosen, rollout.chosen_logprobs)
            assert_ranks(expected, rollout.token_ids, rollout.ranks)
    for bad, field in [
        ([[[3], [4]], [3]], "items[0].chosen_token_ids"),  # two rows for three tokens
        ([[3], [-2]], "items[1].chosen_token_ids"),
        ([[3]], "chosen_token_ids"),
        ([], "outputs.chosen_token_ids"),
        ([1.5], "outputs.chosen_token_ids"),
        ([3] * 32_769, "outputs.chosen_token_ids"),
    ]:
        with pytest.raises(InvalidRequestError) as caught:
            client.score([FIRST, SECOND], completions, chosen_token_ids=bad)
        assert caught.value.field == field


def test_a_session_refuses_the_arrays_that_its_samples_cannot_keep(connect, torch_worker):
    session = connect(torch_worker, chat_template=template_path("qwen3")).create_session()
    for name, value in (("ranks", True), ("chosen_token_ids", [3])):
        with pytest.raises(InvalidRequestError) as caught:
            session.chat([{"role": "user", "content": "Hi"}], max_tokens=1, **{name: value})
        assert caught.value.field == f"outputs.{name}"
