"""Routed experts and indexer top-k equal a solo pass, on each kind of model.

The suite that all backends share covers qwen3_moe.
"""

import pytest
from transformers import AutoTokenizer

from rolltap.worker.backends.torch.runners.cache_runner import CacheRunner
from tests.support.models import tiny_model
from tests.worker.families import FAMILIES
from tests.worker.harness import Bench, assert_replay, prompt, submission

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODELS = ["granitemoe", "gpt_oss", "deepseek_v32", "glm_moe_dsa"]


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp(request.param), request.param, **FAMILIES[request.param])


def submit(bench, tokens, start=0, **options):
    indexed = bool(bench.engine.description.capabilities.indexer_topk)
    outputs = {"routed_experts": True, "indexer_topk": indexed, "routed_experts_start": start}
    return bench.submit(submission(tokens, outputs=outputs, **options))


def check(bench, request, start=0):
    able = bench.engine.description.capabilities
    for result in bench.of(request):
        assert_replay(bench.model, request.prompt.tolist(), result, start, able.indexer_topk)


def test_rows_of_overlapping_requests_with_chunked_prefill(model, device):
    bench = Bench(model, device, max_step_tokens=7)
    assert bench.engine.description.capabilities.experts_per_token == 2
    requests = [
        (submit(bench, prompt(length), start, n=2, max_tokens=tokens, stream=length == 5), start)
        for length, start, tokens in [(1, 0, 4), (37, 3, 3), (5, 0, 6), (9, 9, 3), (4, 4, 1)]
    ]
    bench.finish()
    for request, start in requests:
        check(bench, request, start)


def test_a_cached_prefix_leaves_no_hole(model, device):
    bench = Bench(model, device)
    (first,) = bench.run(submission(prompt(35), max_tokens=3))  # asks for no rows
    for start in (0, 20):
        request = submit(bench, prompt(35) + first.tokens + prompt(4, start), start, n=2, max_tokens=3)
        bench.finish()
        assert request.cached_tokens == 37
        check(bench, request, start)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen3_moe", *MODELS], indirect=True)
def test_preemption_repeats_and_loses_no_row(model, device):
    bench = Bench(model, device, pages=10)
    room = bench.engine.description.model.context_length
    requests = [submit(bench, prompt(3, seed), max_tokens=room // 2 + 16) for seed in range(2)]
    bench.finish()
    assert sum(bench.step_tokens) > sum(2 + request.max_tokens for request in requests)
    for request in requests:
        check(bench, request)


@pytest.mark.parametrize(
    ("family", "overrides"), [("llama", {}), ("llama4_text", {"head_dim": 8, "intermediate_size_mlp": 16})]
)
def test_experts_that_are_absent_or_cannot_be_seen_are_not_declared(tmp_path, family, overrides):
    able = Bench(tiny_model(tmp_path, family, **overrides)).engine.description.capabilities
    assert (able.experts_per_token, able.indexer_topk) == (0, 0)


@pytest.mark.slow
def test_granite_moe(device):
    bench = Bench(GRANITE, device, pages=8192, max_step_tokens=16)
    assert not isinstance(bench.engine._runner, CacheRunner)
    assert bench.engine.description.capabilities.experts_per_token == 8
    tokens = AutoTokenizer.from_pretrained(GRANITE).encode(
        "A mixture of experts sends each token to a few of its many small networks, and the reason for that is"
    )
    fresh = submit(bench, tokens, n=2, max_tokens=3)
    bench.finish()
    cached = submit(bench, tokens + bench.of(fresh)[0].tokens, 5, max_tokens=2)
    bench.finish()
    assert cached.cached_tokens == len(tokens) + 2
    check(bench, fresh)
    check(bench, cached, 5)
