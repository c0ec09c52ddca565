import math

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rolltap.worker.backends.shared.sampling.noise import gumbel, noise_stream
from rolltap.worker.backends.shared.sampling.sampler import Draw, SamplingOptions, sample


def draw(logits, device, count=1, **options):
    """Samples from one row, varying both the stream and the position."""
    draws = [Draw(0, SamplingOptions(**options), noise_stream(3, index % 100), index // 100) for index in range(count)]
    return list(sample(torch.as_tensor(logits, device=device)[None], draws))


def random_logits(size, scale):
    return torch.randn(size, generator=torch.Generator().manual_seed(0)) * scale


def warped(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = logits[None].double()
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or len(logits)),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    return scores[0].softmax(0).numpy()


@pytest.mark.parametrize(
    ("size", "scale", "options"),
    [
        (600, 2, {}),
        (600, 2, {"temperature": 0.6}),
        (600, 2, {"top_k": 7}),
        (600, 2, {"top_p": 0.6}),
        (600, 2, {"min_p": 0.1}),
        (600, 2, {"temperature": 1.7, "top_k": 40, "top_p": 0.8, "min_p": 0.2}),
        (1600, 0.3, {"top_p": 0.85}),  # a nucleus of more than 1,024 tokens
        (1600, 0.3, {"top_k": 1200}),
    ],
)
def test_the_distribution_is_that_of_transformers_warpers(device, size, scale, options):
    count = 4000
    logits = random_logits(size, scale)
    tokens = draw(logits, device, count, **options)
    ids = [token.id for token in tokens]
    seen, expected = np.bincount(ids, minlength=size), warped(logits, **options) * count
    assert not seen[expected == 0].any()
    assert seen[expected > 15].all()

    common = expected >= 5
    seen, expected = (np.append(each[common], each[~common].sum()) for each in (seen, expected))
    chi_squared, degrees = ((seen - expected) ** 2 / np.maximum(expected, 1)).sum(), len(seen) - 1
    assert chi_squared < degrees + 4 * math.sqrt(2 * degrees)
    unfiltered = (logits / options.get("temperature", 1)).log_softmax(0)[ids]
    np.testing.assert_allclose([token.logprob for token in tokens], unfiltered, atol=1e-5)


def test_a_row_is_the_same_in_any_batch_and_on_any_device(device):
    logits = random_logits((6, 3000), 1).round()  # full of ties
    options = [
        SamplingOptions(top_k=5, top_logprobs=3),
        SamplingOptions(top_p=0.99, top_logprobs=128),
        SamplingOptions(top_p=0.2),
        SamplingOptions(top_k=2000, top_p=0.5, top_logprobs=17),
        SamplingOptions(min_p=0.3, temperature=2),
        SamplingOptions(),
    ]
    draws = [
        Draw(row, each, noise_stream(row, 0), position) for position in range(20) for row, each in enumerate(options)
    ]
    for one, together in zip(draws, sample(logits.to(device), draws), strict=True):
        (alone,) = sample(logits, [one])
        assert (together.id, together.top_ids.tolist()) == (alone.id, alone.top_ids.tolist())


@pytest.mark.parametrize("options", [{"top_k": 3}, {"top_p": 0.03 - 1e-4}])
def test_ties_at_the_edge_go_to_the_lowest_ids(device, options):
    tokens = draw([0.0] * 100, device, 200, top_logprobs=4, **options)
    assert {token.id for token in tokens} == {0, 1, 2}
    assert tokens[0].top_ids.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("size", [4096, 4001])
@pytest.mark.parametrize("possible", [3, 4000])
def test_the_candidates_of_a_large_vocabulary_are_those_of_a_stable_sort(device, size, possible):
    logits = random_logits(size, 1).round()  # full of ties
    logits[:-possible] = -math.inf
    (token,) = draw(logits, device, top_logprobs=50)
    values, ids = logits.sort(descending=True, stable=True)
    assert token.top_ids.tolist() == ids.masked_fill(values.isneginf(), -1)[:50].tolist()
    np.testing.assert_allclose(token.top_logprobs, values.log_softmax(0)[:50], atol=1e-5)


def test_impossible_and_missing_candidates_are_padding(device):
    (token,) = draw([-math.inf, 2.0, -math.inf], device, top_logprobs=5)
    assert (token.id, token.logprob) == (1, 0)
    assert token.top_ids.tolist() == [1, -1, -1, -1, -1]
    assert token.top_logprobs.tolist() == [0, *[-math.inf] * 4]
    assert (token.top_ids.dtype, token.top_logprobs.dtype) == (np.int32, np.float32)


@pytest.mark.parametrize("temperature", [5e-324, 1e-30])
def test_a_tiny_temperature_is_greedy(device, temperature):
    tokens = draw([1.0, 30.0, -math.inf, 29.9], device, 50, temperature=temperature, top_p=0.9, top_logprobs=4)
    assert len(tokens) == 50
    for token in tokens:
        assert (token.id, token.logprob) == (1, 0)
        assert not np.isnan(token.top_logprobs).any()


@pytest.mark.parametrize(("top_k", "expected"), [(2, {1, 3}), (2**31 - 1, {0, 1, 3})])
def test_a_huge_temperature_is_uniform_and_keeps_the_order(device, top_k, expected):
    tokens = draw([1.0, 30.0, -math.inf, 29.9], device, 100, temperature=1e308, top_k=top_k, top_logprobs=4)
    assert {token.id for token in tokens} == expected
    assert tokens[0].top_ids.tolist() == [1, 3, 0, -1]
    assert tokens[0].logprob == pytest.approx(-math.log(3))


@pytest.mark.parametrize("options", [{"top_p": 5e-324}, {"min_p": 1.0}, {"top_k": 1}])
def test_the_tightest_filters_keep_the_best_token(device, options):
    assert {token.id for token in draw([1.0, 1.1, 0.9], device, 50, **options)} == {1}


@pytest.mark.parametrize("bad", [[0, math.nan], [0, math.inf], [-math.inf, -math.inf]])
def test_a_row_that_is_no_distribution_gives_no_token(device, bad):
    options = SamplingOptions(top_p=0.5, top_logprobs=2)
    failed, good = sample(torch.tensor([bad, [0, 9.0]], device=device), [Draw(row, options, 0, 0) for row in (0, 1)])
    assert (failed, good.id) == (None, 1)


def test_noise_is_splitmix64(device):
    zero = torch.zeros(1, 1, dtype=torch.int64, device=device)
    # The generator's first outputs from state 0.
    uniform = np.array([0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F], np.float64) / 2**64
    np.testing.assert_allclose(gumbel(zero, zero, 3)[0].cpu(), -np.log(-np.log(uniform)), rtol=1e-6)
