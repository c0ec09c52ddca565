"""One body goes to a real server and to the router, and the replies have the same shape and values."""

import base64
import io
import json

import httpx2
import numpy as np
import pytest

from rolltap.client import Client
from rolltap.router.config import OtherModel
from tests.engines.stock import servers
from tests.engines.stock.checks import PROMPT, assert_exact
from tests.engines.stock.servers import PROCESSED, RAW, SGLANG, on
from tests.support import trainer_bodies
from tests.support.canned import router
from tests.support.reference import TOLERANCE, assert_logprobs, solo
from tests.support.templates import template_path
from tests.worker.calls import start

IDS = PROMPT[:6]
GENERATE = "/inference/v1/generate"
GREEDY = {"temperature": 0, "max_tokens": 3}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
BY_ID = {"return_tokens_as_token_ids": True}
VLLM_BODIES = [
    (GENERATE, {"token_ids": IDS, "request_id": "a", "return_token_ids": True, "sampling_params": GREEDY}),
    (GENERATE, {"token_ids": IDS, "sampling_params": {**GREEDY, "logprobs": 2, "prompt_logprobs": 2}}),
    (GENERATE, {"token_ids": IDS, "sampling_params": {"max_tokens": 2, "top_k": 1, "n": 2, "logprobs": 0}}),
    (GENERATE, {"token_ids": IDS, "sampling_params": {"max_tokens": 1, "top_k": 1, "prompt_logprobs": 1}}),
    (GENERATE, {"token_ids": IDS[:4], "sampling_params": {**GREEDY, "stop_token_ids": [256], "logprobs": 0}}),
    (
        GENERATE,
        {
            "token_ids": IDS,
            "sampling_params": {**GREEDY, "prompt_logprob_start": 3, "prompt_logprob_token_ids": [[5], [6, 7]]}
            | {"prompt_logprobs": 0, "detokenize": False},
        },
    ),
    (
        GENERATE,
        {"token_ids": IDS, "stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
        | {"sampling_params": {**GREEDY, "logprobs": 1}},
    ),
    ("/v1/completions", {"prompt": [IDS, IDS[:2]], **GREEDY, **BY_ID, "logprobs": 0, "return_token_ids": True}),
    ("/v1/completions", {"prompt": [IDS, IDS[:1]], **GREEDY, "prompt_logprobs": 3, "cache_salt": "v3"}),
    ("/v1/completions", {"prompt": "Say it", **GREEDY, **BY_ID, "echo": True, "logprobs": 2}),
    ("/v1/completions", {"prompt": IDS, "max_tokens": 0, "echo": True, "logprobs": 0}),
    ("/v1/completions", {"prompt": IDS, **GREEDY, **BY_ID, "echo": True, "logprobs": 1, "return_token_ids": True}),
    ("/v1/chat/completions", {**CHAT, **GREEDY, "prompt_logprobs": 1, "return_token_ids": True}),
    ("/v1/chat/completions", {**CHAT, **GREEDY, **BY_ID, "logprobs": True, "top_logprobs": 2, "cache_salt": "v3"}),
    ("/v1/chat/completions", {**CHAT, **GREEDY, "echo": True}),
    ("/tokenize", {"prompt": "Hi é<|im_end|>", "return_token_strs": True}),
    ("/tokenize", CHAT),
    ("/tokenize", {**CHAT, "add_generation_prompt": False}),
    ("/detokenize", {"tokens": [0, 1, 2, *IDS]}),
]

SCORE = {"input_ids": IDS, "sampling_params": {"max_new_tokens": 0, "temperature": 0.5}, "return_logprob": True}
SAMPLE = {**SCORE, "sampling_params": {"max_new_tokens": 3, "temperature": 0}}
WIDE = {"top_logprobs_num": 2, "token_ids_logprob": [7, 5]}
SGLANG_BODIES = [
    ("/generate", body)
    for body in [
        {**SCORE, "logprob_start_len": 0},
        {**SCORE, **WIDE, "logprob_start_len": 2},
        {**SCORE, **WIDE},
        {**SCORE, "logprob_start_len": 5},
        {**SCORE, "return_logprob": False},
        {**SCORE, "logprob_start_len": 3, "token_ids_logprob_rows": [[], [7, 5]]},
        {**SCORE, "input_ids": [IDS, IDS[:3]], "logprob_start_len": 1},
        {**SAMPLE, **WIDE, "image_data": []},
        {**SAMPLE, **WIDE, "logprob_start_len": 0},
        {**SAMPLE, "logprob_start_len": 4, "top_logprobs_num": 2, "return_flat_raw_top_logprobs": True},
        {
            "input_ids": [IDS, IDS[:3], IDS[:4]],
            "sampling_params": [{"temperature": 0, "max_new_tokens": tokens} for tokens in (2, 3, 1)],
            "return_logprob": True,
            "logprob_start_len": [-1, 0, 2],
        },
    ]
]

BODIES = {SGLANG: SGLANG_BODIES, RAW: VLLM_BODIES, PROCESSED: []}
for trainer, request_of in trainer_bodies.SAMPLING.items():
    path, body = request_of(IDS, 0)
    # SkyRL always sends min_tokens, which only processed logprobs take into account.
    BODIES[SGLANG if path == "/generate" else PROCESSED if trainer == "skyrl" else RAW].append((path, body))

# What names one reply, times it, or depends on the cache.
_OWN = {"id", "model", "created", "system_fingerprint", "e2e_latency", "response_sent_to_client_ts", "max_model_len"}
_OWN |= {"prompt_tokens_details", "cached_tokens", "cached_tokens_details", "num_retractions", "reasoning_tokens"}
# This vLLM sends expert rows unasked. It counts offsets in the names of tokens, where the router counts in the text.
_OWN |= {"routed_experts", "text_offset"}
_OWN |= {"bytes"}  # vLLM gives none for a part of a character, where the router gives the token's own


def assert_same(ours, theirs, path, skipped):
    """The router may have more keys, and may leave out those that are null."""
    if isinstance(theirs, dict):
        if any(key.isdigit() or key.startswith("token_id:") for key in theirs):
            assert set(ours) == set(theirs), path
            assert not next(iter(theirs)).isdigit() or list(ours) == list(theirs), f"{path}: the own token is first"
        for key, value in theirs.items():
            if key not in skipped and value is not None and not _is_unstated(key, value):
                assert key in ours, f"{path} lacks {key}"
                assert_same(ours[key], value, f"{path}.{key}", skipped)
    elif isinstance(theirs, list):
        assert len(ours) == len(theirs), path
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{path}[{index}]", skipped)
    elif path.endswith("prompt_token_id_logprobs"):
        arrays = (np.load(io.BytesIO(base64.b64decode(each))) for each in (ours, theirs))
        np.testing.assert_allclose(*arrays, atol=TOLERANCE, strict=True)
    elif path.endswith("version"):  # after an update through a router, a server's version also has the update's id
        assert ours == theirs.partition("@")[0], path
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, abs=TOLERANCE), path
    elif isinstance(theirs, str):  # they differ in how they write a part of a character
        assert ours.replace("\ufffd", "") == theirs.replace("\ufffd", "") or "\ufffd" in ours, path
    else:
        assert ours == theirs, path


def _is_unstated(key, value):
    """SGLang gives a reply without tokens one empty span, and the router gives it none."""
    return key == "weight_versions" and value[-1]["end"] == 0


def answer(http, path, body):
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    # Where a stream is cut into events depends on timing, so the pieces are joined.
    *events, last = [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]
    pieces = [piece for event in events for piece in event["choices"]]
    token_ids = [token for piece in pieces for token in piece["token_ids"]]
    entries = [entry for piece in pieces if piece["token_ids"] for entry in piece["logprobs"]["content"]]
    return [events[0] | {"choices": [pieces[-1] | {"token_ids": token_ids, "logprobs": entries}]}, last]


@pytest.fixture(scope="module")
def torch_worker(weights):
    with start(weights[0], weight_version="default") as worker:
        yield f"grpc://{worker.address}"


@on(SGLANG, RAW, PROCESSED, stand_ins=False)
@pytest.mark.parametrize("behind", ["torch", "itself"])
def test_the_router_answers_as_the_real_server_does(server, direct, behind, torch_worker, subtests):
    settings = {"engine_token": servers.KEY, "health_timeout": 120, "chat_template": template_path("qwen3")}
    with (
        router(torch_worker if behind == "torch" else server, http_port=0, health_interval=0.5, **settings) as address,
        httpx2.Client(base_url=f"http://{address.http}", timeout=None, trust_env=False) as http,
    ):
        for path, body in BODIES[server.setup]:
            skipped = {*_OWN, *({"request_id"} - body.keys())}
            with subtests.test(f"{path} {body}"):
                assert_same(answer(http, path, body), answer(direct, path, body), "reply", skipped)


@on(SGLANG, RAW, stand_ins=False)
def test_a_stock_teacher_scores_while_the_policy_is_paused(server, weights, tiny_llama):
    settings = {"engine_token": servers.KEY, "health_timeout": 120, "http_port": 0}
    with (
        start(tiny_llama) as policy,
        router(f"grpc://{policy.address}", other_models={"teacher": OtherModel((server.url,))}, **settings) as address,
        Client(address) as client,
    ):
        [rollout] = client.generate([IDS], max_tokens=3, ignore_eos=True)
        assert_exact(tiny_llama, rollout)
        client.pause("keep")
        tokens = rollout.token_ids.tolist()
        body = {**SCORE, "input_ids": IDS + tokens, "logprob_start_len": len(IDS) - 1}
        with httpx2.Client(base_url=f"http://{address.http}/models/teacher", timeout=None, trust_env=False) as http:
            rows = answer(http, "/generate", body)["meta_info"]["input_token_logprobs"][1:]
    assert_logprobs(solo(weights[0], IDS, tokens).logprobs(), tokens, np.array([row[0] for row in rows]))
