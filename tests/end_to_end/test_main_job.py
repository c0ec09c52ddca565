"""Client, router, two workers and ClickHouse, against a plain forward pass of each request alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from transformers import AutoTokenizer

from rolltap.client import Capture, Client, NotFoundError, TelemetryClient
from tests.support.models import SMOLLM2, VOCAB_SIZE
from tests.support.reference import assert_close, assert_logprobs, solo
from tests.support.services import up

EVERY_LAYER = Capture(["resid_post"])


def random_prompt(length, seed=0):
    return np.random.default_rng([length, seed]).integers(3, VOCAB_SIZE, length).tolist()


def assert_equals_solo(model, rollout, store, layers, temperature=1.0, tolerance=5e-4):
    alone = solo(model, rollout.prompt_token_ids, rollout.token_ids)
    arrays = (rollout.token_ids, rollout.logprobs, rollout.top_token_ids, rollout.top_logprobs)
    assert_logprobs(alone.logprobs(temperature), *arrays, tolerance)
    for layer in layers:
        stored = store.read(rollout.request_id, "resid_post", layer=layer, wait=60)
        scale = np.abs(alone.resid_post[layer]).max(axis=1, keepdims=True)
        assert_close(stored / scale, alone.resid_post[layer] / scale, tolerance)


def test_overlapping_uneven_requests_equal_their_solo_passes(tiny_llama, client, store):
    jobs = [
        ([random_prompt(1), random_prompt(5), random_prompt(3)], {"n": 3, "max_tokens": 40, "temperature": 0.7}),
        ([random_prompt(1300), "The quick brown fox"], {"n": 2, "max_tokens": 7, "top_k": 5}),
        ([random_prompt(70)], {"max_tokens": 1, "temperature": 0}),
        ([random_prompt(33), random_prompt(16)], {"n": 4, "max_tokens": 90, "temperature": 1.3, "top_p": 0.9}),
    ]
    with ThreadPoolExecutor(len(jobs)) as pool:
        calls = [pool.submit(client.generate, p, top_logprobs=128, capture=EVERY_LAYER, seed=1, **o) for p, o in jobs]
    for call, (prompts, options) in zip(calls, jobs, strict=True):
        assert len(call.result()) == len(prompts) * options.get("n", 1)
        for rollout in call.result():
            assert_equals_solo(tiny_llama, rollout, store, range(3), options.get("temperature", 1))


def test_a_reused_prefix_leaves_no_hole(tiny_llama, client, store):
    prompt = random_prompt(300)
    plain = [client.generate([prompt], max_tokens=3, top_logprobs=8)[0] for _ in range(3)]
    assert plain[0].cached_tokens == 0 < plain[2].cached_tokens  # two workers take turns
    assert_equals_solo(tiny_llama, plain[2], store, [])
    for _ in range(3):
        [captured] = client.generate([prompt], max_tokens=3, top_logprobs=8, capture=Capture(["resid_post"], [1]))
        assert_equals_solo(tiny_llama, captured, store, [1])


def test_a_seed_gives_the_same_samples_on_any_worker_streamed_or_not(client):
    options = {"n": 4, "max_tokens": 20, "seed": 7, "ignore_eos": True}
    first = [rollout.token_ids.tolist() for rollout in client.generate(["abc"], **options)]
    beside_others = client.generate([random_prompt(50), "abc", "abc"], **options)
    assert [rollout.token_ids.tolist() for rollout in beside_others[4:8]] == first
    assert all(rollout.token_ids.tolist() not in first for rollout in beside_others[8:])
    assert len(set(map(tuple, first))) == 4
    streamed = [[] for _ in range(4)]
    for piece in client.stream(["abc"], **options):
        streamed[piece.index] += piece.token_ids.tolist()
    assert streamed == first


def test_text_is_the_tokenizers_and_a_stop_token_stays_out_of_it(tiny_llama, client):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    [free] = client.generate(["The dog"], max_tokens=30, seed=3, ignore_eos=True)
    assert free.prompt_token_ids.tolist() == tokenizer("The dog").input_ids
    assert free.text == tokenizer.decode(free.token_ids, skip_special_tokens=True)

    ids = free.token_ids.tolist()
    end = ids.index(ids[9]) + 1
    [stopped] = client.generate(["The dog"], max_tokens=30, seed=3, ignore_eos=True, stop_token_ids=[ids[9]])
    assert (stopped.finish_reason, stopped.token_ids.tolist()) == ("stop", ids[:end])
    assert stopped.text == tokenizer.decode(ids[: end - 1], skip_special_tokens=True)


def test_the_record_holds_the_rollout(tiny_llama, client, store):
    capture = Capture(["resid_post"], [2])
    _, rollout = client.generate([random_prompt(6)], n=2, max_tokens=5, top_logprobs=4, capture=capture)
    record = store.request(rollout.request_id, wait=60)
    assert (record.model, record.finish_reason) == (tiny_llama, rollout.finish_reason)
    assert record.weight_versions == rollout.weight_versions == [("0", 0, len(rollout.token_ids))]
    for name in ("prompt_token_ids", "token_ids", "logprobs"):
        np.testing.assert_array_equal(getattr(record, name), getattr(rollout, name))
    for name in ("top_token_ids", "top_logprobs"):
        np.testing.assert_array_equal(store.read(rollout.request_id, name, wait=60), getattr(rollout, name))
    with pytest.raises(NotFoundError, match="resid_post"):
        store.read(rollout.request_id, "resid_post", layer=0)


def test_a_cancelled_rollout_is_stored_as_far_as_it_got(tiny_llama, client, store):
    stream = client.stream([random_prompt(9)], ignore_eos=True, capture=EVERY_LAYER)
    request_id = [next(stream) for _ in range(5)][-1].request_id
    stream.close()
    record = store.request(request_id, wait=60)
    assert record.finish_reason == "abort"
    assert len(record.token_ids) >= 5
    alone = solo(tiny_llama, record.prompt_token_ids, record.token_ids)
    assert_close(store.read(request_id, "resid_post", layer=0, wait=60), alone.resid_post[0])


@pytest.mark.slow
def test_a_real_model_through_rolltap_up(tmp_path):
    prompts = ["Hi", "The capital of France is", "One, two, three, " * 12]
    with (
        up("--model", SMOLLM2, "--data-dir", tmp_path, ROLLTAP_DEVICE="cpu") as services,
        Client(services.router) as client,
        TelemetryClient(services.telemetry) as store,
    ):
        capture = Capture(["resid_post"], [0, 11, 29])
        rollouts = client.generate(prompts, n=2, max_tokens=8, temperature=0.7, top_logprobs=128, capture=capture)
        for rollout in rollouts:
            assert_equals_solo(SMOLLM2, rollout, store, capture.layers, 0.7, tolerance=2e-3)
        assert "Paris" in client.generate(prompts[1], max_tokens=2, temperature=0)[0].text
