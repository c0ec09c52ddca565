"""Masks, penalties, bias and scoring, against a solo pass and transformers' own logits processors."""

import math

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from rolltap.client import InvalidRequestError
from tests.support.models import EOS, VOCAB_SIZE
from tests.support.reference import assert_close, assert_logprobs, solo
from tests.worker.harness import prompt, submission

SELECTED, SUPPORT = ({"sampling_mask": f"SAMPLING_MASK_MODE_{mode}"} for mode in ("SELECTED", "SUPPORT"))


def filtered(logprobs, top_k=1, top_p=1.0, min_p=0.0, **_):
    scores = torch.from_numpy(logprobs)
    # generate() leaves out a top-p of 1, which would drop the tokens whose probability rounds to 0.
    for warper in [TopKLogitsWarper(top_k), *[TopPLogitsWarper(top_p)] * (top_p < 1), MinPLogitsWarper(min_p)]:
        scores = warper(None, scores)
    return scores.log_softmax(-1).numpy()


@pytest.mark.parametrize("stream", [False, True])
def test_masks_list_what_survives_each_filter(make_bench, stream):
    bench = make_bench()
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
            (case, mode, bench.submit(submission(tokens, 2, max_tokens=6, outputs=mode, stream=stream, **case)))
            for case in cases
            for mode in (SELECTED, SUPPORT)
        ]
        neighbour = bench.submit(submission(prompt(9), max_tokens=6, top_p=0.5, k=3))
        bench.finish()
        bench.check(neighbour)
        assert bool(requests[0][2].cached_tokens) == cached
        for case, mode, request in requests:
            tolerance = 5e-4 / (case.get("temperature") or 1)
            for result in bench.of(request):
                alone = solo(bench.model, tokens, result.tokens)
                expected = filtered(alone.logprobs(case.get("temperature", 1)), **case)
                assert result["mask_sizes"].tolist() == np.isfinite(expected).sum(1).tolist()
                rows = np.repeat(np.arange(6), result["mask_sizes"])
                listed = expected[rows, result["mask_token_ids"]]
                assert_close(listed, np.concatenate([-np.sort(-row[np.isfinite(row)]) for row in expected]), tolerance)
                if mode is SUPPORT:
                    assert_close(result["mask_support_logprobs"], listed, tolerance)
                else:
                    assert_close(result["mask_selected_logprobs"], expected[range(6), result.tokens], tolerance)


def test_penalties_and_bias_come_before_the_temperature(make_bench):
    bench = make_bench()
    tokens, bias = prompt(30), {5: 6.0, 6: -2.5, 7: -math.inf}
    options = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.7, "logit_bias": bias}
    request = bench.submit(submission(tokens, 3, k=16, max_tokens=25, temperature=0.8, **options))
    neighbour = bench.submit(submission(tokens, k=4, max_tokens=25))
    bench.finish()
    bench.check(neighbour)
    for result in bench.of(request):
        assert len(set(result.tokens)) < 25, "a token must repeat, or frequency and presence look alike"
        logits = torch.from_numpy(solo(bench.model, tokens, result.tokens).logits)
        for row in range(25):
            before = result.tokens[:row]
            logits[row] = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([tokens + before]), logits[None, row])
            for token in set(before):
                logits[row, token] -= 0.4 * before.count(token) - 0.7
        logits[:, list(bias)] += torch.tensor(list(bias.values()))
        arrays = [result[name] for name in ("token_ids", "logprobs", "top_token_ids", "top_logprobs")]
        assert_logprobs((logits / 0.8).log_softmax(-1).numpy(), *arrays)


def test_a_certain_token_has_the_candidates_zero_and_minus_infinity(make_bench):
    banned = {token: -math.inf for token in range(VOCAB_SIZE) if token != 9}
    [result] = make_bench().run(submission(prompt(3), k=2, max_tokens=1, top_k=5, logit_bias=banned, outputs=SUPPORT))
    assert (result["top_token_ids"].tolist(), result["top_logprobs"].tolist()) == ([[9, -1]], [[0, -math.inf]])
    assert (result["mask_token_ids"].tolist(), result["mask_support_logprobs"].tolist()) == ([9], [0])


@pytest.mark.parametrize("pages", [256, 27])
def test_scores_equal_a_solo_pass_whatever_is_cached(make_bench, pages):
    bench = make_bench(pages=pages, max_step_tokens=100)
    shapes = [(1, 1), (1, 300), (70, 40), (33, 2)]
    for layers in ([0, 2], None, None):
        requests = [
            bench.submit(submission(prompt(p), k=8, scored=[EOS, *prompt(t - 1, 1)], layers=layers, temperature=0.6))
            for p, t in shapes
        ]
        neighbour = bench.submit(submission(prompt(20), 2, max_tokens=40))
        bench.finish()
        for request in [*requests, neighbour]:
            bench.check(request)
        for request in requests:
            assert bench.of(request)[0].tokens == request.scored.tolist()


def test_scoring_never_holds_logits_for_the_whole_sequence(make_bench):
    bench = make_bench(pages=1024)
    rows = []
    bench.module.get_output_embeddings().register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
    for seed in range(3):
        bench.submit(submission(prompt(1000, seed), scored=prompt(2000)))
    bench.finish()
    assert sum(rows) == 6000
    assert max(rows) <= 128 + 3


def test_capture_may_start_after_a_cached_prefix(make_bench):
    bench = make_bench()
    tokens = prompt(50)
    bench.run(submission(tokens[:40], max_tokens=1))
    for start in (37, 50):
        message = submission(tokens, max_tokens=4, layers=[1])
        message.capture_start = start
        [result] = bench.run(message)
        rows = np.concatenate(bench.sink.series(message.rollouts[0].request_id, 1, start))
        assert_close(rows, solo(bench.model, tokens, result.tokens).resid_post[1, start:])
        assert 32 <= result.chunks[-1].cached_tokens <= start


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
def test_what_cannot_be_honoured_is_named(make_bench, arguments, field):
    with pytest.raises(InvalidRequestError) as caught:
        make_bench().submit(submission([1, 2], **arguments))
    assert caught.value.field == field
