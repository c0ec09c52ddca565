"""Sampling options and their order, top-k, masks and seeds, against a solo pass and transformers' logits processors."""

import math

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from rolltap._wire.chunks import LENGTH, STOP
from rolltap.client import InvalidRequestError
from tests.support import reference
from tests.support.models import EOS, VOCAB_SIZE
from tests.support.reference import assert_close, assert_logprobs, solo
from tests.worker.harness import (
    prompt,
    submission,
)

SELECTED, SUPPORT = ({"sampling_mask": f"SAMPLING_MASK_MODE_{mode}"} for mode in ("SELECTED", "SUPPORT"))


def filtered(logprobs, top_k=1, top_p=1.0, min_p=0.0, **_):
    scores = torch.from_numpy(logprobs)
    # generate() leaves out a top-p of 1, which would drop the tokens whose probability rounds to 0.
    for warper in [TopKLogitsWarper(top_k), *[TopPLogitsWarper(top_p)] * (top_p < 1), MinPLogitsWarper(min_p)]:
        scores = warper(None, scores)
    return scores.log_softmax(-1).numpy()


@pytest.mark.parametrize("stream", [False, True])
def test_masks_list_what_survives_each_filter(worker, stream):
    tokens = prompt(40)
    cases = [
        {"top_k": 20, "temperature": 0.7},
        {"top_k": 50, "top_p": 0.8},
        {"top_k": 4096, "min_p": 0.05},
        {"top_k": 4096},
        {"top_k": 30, "temperature": 0.01},  # most survivors have a weight that rounds to 0
        {"temperature": 0},
    ]
    for cached in (False, True):
        requests = [
            (case, mode, worker.submit(submission(tokens, 2, max_tokens=6, outputs=mode, stream=stream, **case)))
            for case in cases
            for mode in (SELECTED, SUPPORT)
        ]
        neighbour = worker.submit(submission(prompt(9), max_tokens=6, top_p=0.5, k=3))
        worker.check(neighbour)
        assert bool(worker.wait(requests[0][2])[0].chunks[-1].cached_tokens) == cached
        for case, mode, request in requests:
            tolerance = 5e-4 / (case.get("temperature") or 1)
            for result in worker.wait(request):
                alone = solo(worker.model, tokens, result.tokens)
                expected = filtered(alone.logprobs(case.get("temperature", 1)), **case)
                assert result["mask_sizes"].tolist() == np.isfinite(expected).sum(1).tolist()
                rows = np.repeat(np.arange(6), result["mask_sizes"])
                listed = expected[rows, result["mask_token_ids"]]
                assert_close(listed, np.concatenate([-np.sort(-row[np.isfinite(row)]) for row in expected]), tolerance)
                if mode is SUPPORT:
                    assert_close(result["mask_support_logprobs"], listed, tolerance)
                else:
                    assert_close(result["mask_selected_logprobs"], expected[range(6), result.tokens], tolerance)


def test_penalties_and_bias_come_before_the_temperature(worker):
    tokens, bias = prompt(30), {5: 6.0, 6: -2.5, 7: -math.inf}
    options = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.7, "logit_bias": bias}
    request = worker.submit(submission(tokens, 3, k=16, max_tokens=25, temperature=0.8, **options))
    neighbour = worker.submit(submission(tokens, k=4, max_tokens=25))
    worker.check(neighbour)
    for result in worker.wait(request):
        assert len(set(result.tokens)) < 25, "a token must repeat, or frequency and presence look alike"
        logits = torch.from_numpy(solo(worker.model, tokens, result.tokens).logits)
        for row in range(25):
            before = result.tokens[:row]
            logits[row] = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([tokens + before]), logits[None, row])
            for token in set(before):
                logits[row, token] -= 0.4 * before.count(token) - 0.7
        logits[:, list(bias)] += torch.tensor(list(bias.values()))
        arrays = [result[name] for name in ("token_ids", "logprobs", "top_token_ids", "top_logprobs")]
        assert_logprobs((logits / 0.8).log_softmax(-1).numpy(), *arrays)


def test_a_certain_token_has_the_candidates_zero_and_minus_infinity(worker):
    banned = {token: -math.inf for token in range(VOCAB_SIZE) if token != 9}
    [result] = worker.run(submission(prompt(3), k=2, max_tokens=1, top_k=5, logit_bias=banned, outputs=SUPPORT))
    assert (result["top_token_ids"].tolist(), result["top_logprobs"].tolist()) == ([[9, -1]], [[0, -math.inf]])
    assert (result["mask_token_ids"].tolist(), result["mask_support_logprobs"].tolist()) == ([9], [0])


def test_stop_tokens_and_end_of_text(worker):
    options = {"n": 60, "max_tokens": 20, "temperature": 50}
    free = worker.run(submission(prompt(9), **options))
    assert {(len(result.tokens), result.finish_reason) for result in free} == {(20, LENGTH)}
    assert any(EOS in result.tokens[:-1] for result in free)
    stop = free[0].tokens[-1]
    for ignore_eos, ends in ((True, {stop}), (False, {stop, EOS})):
        results = worker.run(submission(prompt(9), ignore_eos=ignore_eos, stop_token_ids=[stop], **options))
        for result, whole in zip(results, free, strict=True):
            end = next((index + 1 for index, token in enumerate(whole.tokens) if token in ends), None)
            assert (result.tokens, result.finish_reason) == (whole.tokens[:end], STOP if end else LENGTH)


def test_seeded_tokens_depend_on_neither_neighbours_nor_worker(worker, cramped):
    options = {"n": 3, "max_tokens": 40, "seed": -7, "top_p": 0.95, "temperature": 1.3}
    alone = [result.tokens for result in worker.run(submission(prompt(20), **options))]
    assert len(set(map(tuple, alone))) == 3

    neighbour = submission(prompt(30), n=2, k=128, max_tokens=30, top_k=3, min_p=0.1)
    cramped.call.send(neighbour, crowded := submission(prompt(20), **options))
    assert [result.tokens for result in cramped.wait(crowded)] == alone
    cramped.check(neighbour)

    worker.flush()
    rest = submission(prompt(20) + alone[2][:15], **{**options, "n": 1, "max_tokens": 25}, first_index=2)
    rest.resumed_tokens = 15
    assert worker.run(rest)[0].tokens == alone[2][15:]


def test_unseeded_requests_differ(worker):
    first, second = (worker.run(submission(prompt(5), max_tokens=30, seed=None))[0].tokens for _ in range(2))
    assert first != second


def test_a_resumed_rollout_with_penalties_equals_an_uninterrupted_one(worker):
    options = {"frequency_penalty": -0.7, "presence_penalty": -1, "repetition_penalty": 1.2}
    [whole] = worker.run(submission(prompt(6), max_tokens=30, **options))
    message = submission(prompt(6) + whole.tokens[:12], max_tokens=18, **options)
    message.resumed_tokens = 12
    [rest] = worker.run(message)
    assert rest.tokens == whole.tokens[12:]
    reference.assert_close(rest["logprobs"], whole["logprobs"][12:])
    message.resumed_tokens = 19
    message.rollouts[0].key += 1 << 20
    assert worker.run(message)[0].failure.field == "resumed_tokens"


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        ({"scored": [1], "n": 2}, "rollouts"),
        ({"scored": [1], "top_k": 2}, "sampling.top_k"),
        ({"scored": [VOCAB_SIZE]}, "scored_token_ids"),
        ({"stop": ["x"]}, "sampling.stop"),
        ({"outputs": {"routed_experts": True}}, "outputs.routed_experts"),
    ],
)
def test_what_cannot_be_honoured_is_named(worker, arguments, field):
    failure = worker.run(submission([1, 2], **arguments))[0].failure
    assert isinstance(failure, InvalidRequestError)
    assert failure.field == field


def test_min_tokens_bans_the_stop_tokens_and_counts_an_earlier_attempt(worker):
    for resumed, length in ((0, 4), (2, 2)):
        message = submission(prompt(10), max_tokens=9, min_tokens=3, stop_token_ids=[5], logit_bias={5: 50, EOS: 25})
        message.sampling.ignore_eos, message.resumed_tokens = False, resumed
        [result] = worker.run(message)
        assert (len(result.tokens), result.tokens[-1]) == (length, 5)
        logits = solo(worker.model, prompt(10), result.tokens).logits[:-1]
        logits[:, [5, EOS]] = -math.inf
        assert_logprobs(torch.from_numpy(logits).log_softmax(-1).numpy(), result.tokens[:-1], result["logprobs"][:-1])


def test_only_requests_with_equal_salts_share_cached_prefixes(worker):
    def is_cached(salt):
        message = submission(prompt(40), max_tokens=1)
        message.cache_salt = salt
        return worker.check(worker.submit(message))[0].chunks[-1].cached_tokens > 0

    salts = ["a/b", "", "é"]
    assert [is_cached(salt) for salt in salts * 2] == [False] * 3 + [True] * 3
