"""Masks, experts and scores from a real mixture of experts, through the router to NumPy and ClickHouse."""

import base64

import httpx2
import numpy as np
import pytest
import torch

from rolltap.client import Capture, Client, InvalidRequestError
from tests.router.fronts.http.wire import bodies_of
from tests.support import reference
from tests.support.canned import router
from tests.support.reference import assert_close, assert_logprobs, solo


@pytest.fixture(scope="module")
def client(moe_worker, telemetry):
    with router(moe_worker, telemetry=telemetry, health_interval=1) as address, Client(address) as client:
        yield client


def solo_experts(model, rollout):
    return reference.routed_experts(model, [*rollout.prompt_token_ids, *rollout.token_ids[:-1]])


def test_replay_outputs_equal_a_solo_pass_with_and_without_a_cached_prefix(tiny_moe, client):
    prompt = list(range(10, 80))
    options = {"n": 2, "max_tokens": 12, "temperature": 0.8, "top_k": 7, "routed_experts": True, "seed": 5}
    for cached, start in ((False, 0), (True, 0), (True, 41)):
        rollouts = client.generate([prompt], sampling_mask="support", routed_experts_start=start, **options)
        assert len(rollouts) == 2
        pieces = list(client.stream([prompt], sampling_mask="selected", routed_experts_start=start, **options))
        for rollout in rollouts:
            assert bool(rollout.cached_tokens) == cached
            np.testing.assert_array_equal(rollout.routed_experts, solo_experts(tiny_moe, rollout)[start:])
            best = torch.from_numpy(solo(tiny_moe, prompt, rollout.token_ids).logprobs(0.8)).topk(7)
            mask = rollout.sampling_mask
            assert mask.offsets.tolist() == list(range(0, 7 * len(rollout.token_ids) + 1, 7))
            np.testing.assert_array_equal(mask.ids.reshape(-1, 7), best.indices)
            assert_close(mask.logprobs.reshape(-1, 7), best.values.log_softmax(1).numpy())

            own = [piece for piece in pieces if piece.index == rollout.index]
            np.testing.assert_array_equal(np.concatenate([p.routed_experts for p in own]), rollout.routed_experts)
            selected = mask.logprobs[mask.ids == np.repeat(rollout.token_ids, 7)]
            assert_close(np.concatenate([piece.sampling_mask.logprobs for piece in own]), selected)


def test_score_gives_what_sampling_would_have(tiny_moe, client, store):
    options = {"temperature": 0.5, "top_logprobs": 16, "routed_experts": True, "capture": Capture(["resid_post"], [1])}
    scored = client.score([[5], "The quick"], [list(range(300)), " brown fox"], **options)
    assert (scored[0].token_ids.tolist(), scored[1].text) == (list(range(300)), " brown fox")
    for rollout in scored:
        alone = solo(tiny_moe, rollout.prompt_token_ids, rollout.token_ids)
        arrays = (rollout.token_ids, rollout.logprobs, rollout.top_token_ids, rollout.top_logprobs)
        assert_logprobs(alone.logprobs(0.5), *arrays)
        assert_close(store.read(rollout.request_id, "resid_post", 1, wait=60), alone.resid_post[1])
        np.testing.assert_array_equal(rollout.routed_experts, solo_experts(tiny_moe, rollout))
        np.testing.assert_array_equal(store.read(rollout.request_id, "routed_experts", wait=60), rollout.routed_experts)


@pytest.mark.parametrize(
    ("completions", "options", "field"),
    [
        ([[]], {}, "items[0].completion.token_ids"),
        ([[1] * 8192], {}, "items[0].completion.token_ids"),
        ([[1], [2]], {}, "completions"),
        ([[1]], {"top_k": 3}, "top_k"),
        ([[1]], {"indexer_topk": True}, "outputs.indexer_topk"),
    ],
)
def test_a_bad_score_is_refused_by_name(client, completions, options, field):
    with pytest.raises(InvalidRequestError) as caught:
        client.score([[1]], completions, **options)
    assert caught.value.field == field


def test_chat_ends_at_the_templates_end_of_turn(client):
    reply = client.chat([{"role": "user", "content": "Hi"}], logit_bias={2: 100})
    assert (reply.message, reply.rollout.token_ids.tolist()) == ({"role": "assistant", "content": ""}, [2])


def test_many_samples_hold_their_prompts_rows_once_on_every_front(tiny_moe, moe_worker, connect):
    client = connect(moe_worker, max_unread_mb=1, http_port=0)
    prompt, options = [5, 6, 7] * 400, {"n": 64, "max_tokens": 2}  # 1.8 MB of rows, if each sample had its own
    rollouts = client.generate([prompt], routed_experts=True, **options)
    for rollout in rollouts[::21]:
        np.testing.assert_array_equal(rollout.routed_experts, solo_experts(tiny_moe, rollout))

    url, rows = f"http://{client.address.http}/generate", reference.routed_experts(tiny_moe, prompt[:40]).tobytes()
    body = {"input_ids": prompt[:40], "return_routed_experts": True, "sampling_params": {"n": 3, "max_new_tokens": 1}}
    for stream in (False, True):
        events = bodies_of(httpx2.post(url, json=body | {"stream": stream}, trust_env=False, timeout=60))
        last = [each["meta_info"] for each in (events if stream else events[0]) if each["meta_info"]["finish_reason"]]
        assert [base64.b64decode(each["routed_experts"]) for each in last] == [rows] * 3

    session = client.create_session(routed_experts=True)
    session.chat([{"role": "user", "content": "Hi"}], n=3, max_tokens=3)
    samples = session.samples()
    assert len(samples) == 3
    for sample in samples:
        np.testing.assert_array_equal(
            sample.routed_experts, reference.routed_experts(tiny_moe, sample.token_ids[:-1].tolist())
        )
