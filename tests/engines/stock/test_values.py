"""Through the router, a stock server gives rolltap's values, or the request is refused by name."""

import math

import numpy as np
import pytest

from rolltap.client import Client, InvalidRequestError
from tests.engines.stock.checks import (
    PROMPT,
    assert_exact,
    assert_experts,
    assert_min_tokens_holds_the_end_of_turn,
    expected_logprobs,
    refused,
)
from tests.engines.stock.servers import CONTEXT, KEY, PROCESSED, RAW, SGLANG, on
from tests.support.canned import router
from tests.support.models import EOS, VOCAB_SIZE, tiny_tokenizer
from tests.support.reference import assert_close
from tests.support.templates import template_path
from tests.worker.backends.test_sampling import filtered

SHORT = {"max_tokens": 6, "ignore_eos": True, "seed": 1}


def all_but(*allowed):
    return {token: -math.inf for token in range(VOCAB_SIZE) if token not in allowed}


def whole_and_streamed(client, **options):
    """The same rollout in both of its forms."""
    [whole] = client.generate([PROMPT], **SHORT | options)
    # A stop string makes the router stream from the engine, and the client joins the pieces.
    [streamed] = client.generate([PROMPT], stop="never sampled", **SHORT | options)
    assert whole.token_ids.tolist() == streamed.token_ids.tolist()
    return whole, streamed


@on(SGLANG, RAW, PROCESSED)
def test_the_top_128_and_the_seeds(client, weights):
    for rollout in whole_and_streamed(client, top_logprobs=128):
        assert (rollout.top_logprobs.shape, rollout.finish_reason) == ((6, 128), "length")
        assert_exact(weights[0], rollout)
    first, second = client.generate([PROMPT], n=2, top_logprobs=1, **SHORT)
    assert rollout.token_ids.tolist() == first.token_ids.tolist() != second.token_ids.tolist()
    assert (second.top_token_ids[:, 0] != second.token_ids).any(), "a sample must fall outside the top k"
    assert_exact(weights[0], second)


@on(SGLANG, RAW)
def test_expert_rows_cover_a_cached_prefix(client, weights):
    for start in (0, 0, 7):
        [rollout] = client.generate([PROMPT * 7], routed_experts=True, routed_experts_start=start, **SHORT)
        assert_experts(weights[0], rollout, start=start)
    assert rollout.cached_tokens > 0


@on(SGLANG, PROCESSED)
def test_logprobs_come_after_the_penalties_the_bias_and_the_temperature(client, weights):
    bias = {5: 9.0, 6: -2.5, 7: -math.inf}
    options = {"temperature": 0.8, "logit_bias": bias, "frequency_penalty": 0.4, "presence_penalty": -0.7}
    [rollout] = client.generate([PROMPT], top_logprobs=16, **SHORT, **options)
    assert len(set(rollout.token_ids[:-1])) < 4, "a token must repeat, or frequency and presence look alike"
    assert_exact(weights[0], rollout, **options)


@on(SGLANG, PROCESSED)
def test_banned_candidates_are_minus_infinity(client):
    for rollout in whole_and_streamed(client, max_tokens=1, top_logprobs=2, logit_bias=all_but(9)):
        assert (rollout.top_token_ids.tolist(), rollout.top_logprobs.tolist()) == ([[9, -1]], [[0, -math.inf]])


@on(SGLANG, PROCESSED)
def test_logprobs_come_after_the_ban_of_min_tokens(client, weights):
    options = {"logit_bias": {EOS: 30}, "top_logprobs": 4, "engine_options": {"min_tokens": 2}}
    [rollout] = client.generate([PROMPT], max_tokens=6, **options)
    assert (len(rollout.token_ids), rollout.finish_reason) == (3, "stop")
    assert_exact(weights[0], rollout, slice(2), logit_bias={EOS: -math.inf})
    assert_exact(weights[0], rollout, slice(2, 3), logit_bias={EOS: 30})


@on(SGLANG, PROCESSED)
def test_min_tokens_holds_the_templates_end_of_turn_after_a_prefill(server, weights):
    settings = {"engine_token": KEY, "health_timeout": 120, "chat_template": template_path("qwen3")}
    with router(server, **settings) as address, Client(address, retry_seconds=0) as client:
        assert_min_tokens_holds_the_end_of_turn(client, weights[0])


@on(PROCESSED)
def test_logprobs_come_after_the_ban_of_allowed_token_ids(client, weights):
    [rollout] = client.generate([PROMPT], engine_options={"allowed_token_ids": [8, 9]}, **SHORT)
    assert_exact(weights[0], rollout, logit_bias=all_but(8, 9))


@on(SGLANG, RAW, PROCESSED, stand_ins=False)
def test_logprobs_come_after_a_grammar(client, weights):
    [rollout] = client.generate([PROMPT], max_tokens=1, top_logprobs=3, engine_options={"regex": "[0-1]"})
    allowed = tiny_tokenizer().convert_tokens_to_ids(["0", "1"])
    assert sorted(rollout.top_token_ids[0]) == [-1, *allowed]
    expected = expected_logprobs(weights[0], rollout, logit_bias=all_but(*allowed))
    assert_close(rollout.top_logprobs, -np.sort(-expected)[:, :3])


@on(SGLANG, RAW)
@pytest.mark.parametrize("filters", [{"top_k": 3}, {"top_p": 0.2}, {"min_p": 0.5}, {"top_k": 1}], ids=str)
def test_logprobs_come_before_the_filters(client, weights, filters):
    [rollout] = client.generate([PROMPT], top_logprobs=16, **SHORT, **filters)
    assert_exact(weights[0], rollout)
    survivors = filtered(expected_logprobs(weights[0], rollout), **{"top_k": VOCAB_SIZE, **filters})
    assert np.isfinite(survivors[range(6), rollout.token_ids]).all()


@on(SGLANG)
@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 20, "temperature": 0.06, "max_tokens": 40},  # SGLang's own mask has some short rows here
        {"top_k": 4096},
        {"top_k": 50, "min_p": 0.1, "temperature": 0.7},
        {"top_k": 1, "temperature": 0.8},
        {"temperature": 0},
    ],
    ids=str,
)
def test_a_mask_lists_what_our_rule_keeps(client, weights, options):
    supports = whole_and_streamed(client, sampling_mask="support", top_logprobs=2, **options)
    for rollout in [*supports, *client.generate([PROMPT], sampling_mask="selected", **SHORT | options)]:
        assert_exact(weights[0], rollout, **options)
        expected, mask = filtered(expected_logprobs(weights[0], rollout, **options), **options), rollout.sampling_mask
        rows, sizes = np.arange(len(expected)), np.diff(mask.offsets)
        assert sizes.tolist() == np.isfinite(expected).sum(1).tolist()
        listed = expected[np.repeat(rows, sizes), mask.ids]
        assert_close(listed, np.concatenate([-np.sort(-row[np.isfinite(row)]) for row in expected]), 5e-3)
        assert_close(mask.logprobs, listed if mask.mode == "support" else expected[rows, rollout.token_ids], 5e-3)


@on(SGLANG)
def test_candidates_that_underflow_in_sglang_are_refused(server, client, weights):
    for stop in ([], ["never sampled"]):
        with refused(server, "outputs.top_logprobs"):
            client.generate([PROMPT], temperature=0.02, top_logprobs=128, stop=stop, **SHORT)
    with refused(server, "outputs.sampling_mask"):
        client.generate([PROMPT], temperature=0.02, top_k=128, sampling_mask="support", **SHORT)
    [rollout] = client.generate([PROMPT], temperature=0.02, top_logprobs=1, **SHORT)
    assert_exact(weights[0], rollout, temperature=0.02)


@on(PROCESSED)
def test_vllm_keeps_unlikely_candidates(client, weights):
    [rollout] = client.generate([PROMPT], temperature=0.02, top_logprobs=128, **SHORT)
    assert rollout.top_logprobs.min() < -104
    assert_exact(weights[0], rollout, temperature=0.02)


@on(SGLANG)
def test_top_p_after_top_k_is_refused_and_sglangs_own_rule_can_be_asked_for(server, client, weights):
    options = {"temperature": 0.7, "top_k": 50, "sampling_mask": "selected", **SHORT}
    with refused(server, "sampling.top_p"):
        client.generate([PROMPT], top_p=0.8, **options)
    [rollout] = client.generate([PROMPT], engine_options={"top_p": 0.8}, **options)
    assert_exact(weights[0], rollout, temperature=0.7)
    nucleus = np.isfinite(filtered(expected_logprobs(weights[0], rollout, 0.7), VOCAB_SIZE, 0.8)).sum(1)
    assert np.diff(rollout.sampling_mask.offsets).tolist() == nucleus.clip(max=50).tolist()


@on(RAW, PROCESSED)
def test_what_neither_of_vllms_modes_can_give_is_refused(server, client):
    for name, value in (("top_p", 0.9), ("top_k", 1)):
        with refused(server, "sampling.temperature" if server.setup == RAW else f"sampling.{name}"):
            client.generate([PROMPT], temperature=0.8, **{name: value})
    with refused(server, "outputs.sampling_mask"):
        client.generate([PROMPT], top_k=5, sampling_mask="selected")


@on(RAW)
def test_bans_that_raw_logprobs_ignore_are_refused(client):
    for name, value in (("min_tokens", 2), ("bad_words", ["a"]), ("allowed_token_ids", [4])):
        with pytest.raises(InvalidRequestError, match="--logprobs-mode processed_logprobs") as caught:
            client.generate([PROMPT], engine_options={name: value})
        assert caught.value.field == f"engine_options[{name}]"


@on(SGLANG, RAW)
def test_the_server_takes_every_prompt_that_the_router_does(server, client, weights):
    context = CONTEXT - 5 if server.setup == SGLANG else CONTEXT
    prompt = [3 + position % 300 for position in range(context)]
    with pytest.raises(InvalidRequestError, match=f"length is {context} tokens.*no room for output") as caught:
        client.generate([prompt])
    assert caught.value.field.startswith("prompts[0]")
    for room in (1, 3):
        [rollout] = client.generate([prompt[:-room]], ignore_eos=True)
        assert (len(rollout.token_ids), rollout.finish_reason) == (room, "length")
        assert_exact(weights[0], rollout)
