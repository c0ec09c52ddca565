"""A stock server scores, and gives the logprobs of chosen ids, with the values of a plain forward pass."""

import numpy as np

from tests.engines.stock.checks import PROMPT, assert_exact, expected_logprobs, refused
from tests.engines.stock.servers import CONTEXT, PROCESSED, RAW, SGLANG, on
from tests.support.models import EOS, VOCAB_SIZE
from tests.support.reference import assert_chosen, assert_ranks


@on(SGLANG, RAW, PROCESSED, stand_ins=False)
def test_scores_equal_a_forward_pass_whatever_is_cached(server, client, weights):
    prompts, completions = [PROMPT * 7, [4]], [[9, EOS, 10], [11]]
    chosen, ranks = [np.array([[3, 4], [5, -1], [7, 7]]), [8, 9, 8]], server.setup != SGLANG
    for _ in range(2):
        rollouts = client.score(prompts, completions, top_logprobs=128, chosen_token_ids=chosen, ranks=ranks)
        for rollout, tokens, ids in zip(rollouts, completions, chosen, strict=True):
            assert (rollout.token_ids.tolist(), rollout.weight_versions) == (tokens, [("default", 0, len(tokens))])
            assert_exact(weights[0], rollout)
            assert_chosen(expected := expected_logprobs(weights[0], rollout), ids, rollout.chosen_logprobs)
            if ranks:
                assert_ranks(expected, tokens, rollout.ranks)
    assert rollouts[0].cached_tokens > 0


@on(SGLANG, RAW, stand_ins=False)
def test_a_sequence_that_fills_the_context_is_scored_to_its_end(server, client, weights):
    tokens = np.arange(CONTEXT - 5 * (server.setup == SGLANG)) % (VOCAB_SIZE - 3) + 3
    chosen = np.array([[3, 4], [5, 6], [8, -1]])
    [rollout] = client.score([tokens[:-3]], [tokens[-3:]], top_logprobs=4, chosen_token_ids=[chosen])
    assert rollout.token_ids.tolist() == tokens[-3:].tolist()
    assert_exact(weights[0], rollout)
    assert_chosen(expected_logprobs(weights[0], rollout), chosen, rollout.chosen_logprobs)


@on(SGLANG, RAW)
def test_what_prompt_logprobs_cannot_give_points_to_the_backend(server, client):
    for field, option in (("temperature", {"temperature": 0.5}), ("outputs.routed_experts", {"routed_experts": True})):
        with refused(server, field):
            client.score([PROMPT], [[4, 5]], **option)


@on(SGLANG, PROCESSED)
def test_chosen_ids_of_a_sample_come_after_the_temperature(client, weights):
    chosen, options = [9, 3, -1, 9], {"temperature": 0.7, "max_tokens": 3, "ignore_eos": True}
    [rollout] = client.generate([PROMPT], chosen_token_ids=chosen, seed=1, **options)
    assert_chosen(expected_logprobs(weights[0], rollout, **options), chosen, rollout.chosen_logprobs)


@on(SGLANG, RAW, stand_ins=False)
def test_only_requests_with_equal_salts_share_cached_prefixes(client):
    client.flush_cache()
    salts = ["a/b" * 100, None, "é"] * 2
    cached = [client.generate([PROMPT * 7], max_tokens=1, cache_salt=salt)[0].cached_tokens > 0 for salt in salts]
    assert cached == [False] * 3 + [True] * 3


@on(SGLANG, RAW, stand_ins=False)
def test_equal_seeds_on_equal_prompts_give_equal_samples(client):
    rollouts = client.generate([PROMPT] * 3, seed=[4, 5, 4], max_tokens=5, ignore_eos=True)
    first, other, again = (rollout.token_ids.tolist() for rollout in rollouts)
    assert first == again != other
