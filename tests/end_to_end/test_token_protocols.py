"""The bodies that trainers send to vLLM and SGLang, answered with the values of a plain forward pass."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from rolltap.client import Client
from tests.support import trainer_bodies
from tests.support.canned import router
from tests.support.models import EOS
from tests.support.reference import assert_chosen, assert_close, assert_logprobs, assert_ranks, routed_experts, solo
from tests.support.services import eventually
from tests.support.templates import template_path

IDS = list(range(40, 52))
GENERATE = "/inference/v1/generate"


@pytest.fixture(scope="module")
def http(torch_worker):
    with (
        router(torch_worker, http_port=0, chat_template=template_path("qwen3")) as address,
        httpx2.Client(base_url=f"http://{address.http}", timeout=120, trust_env=False) as http,
    ):
        http.grpc_address = address
        yield http


def post(http, path, **body):
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]


def refusal(http, path, **body):
    response = http.post(path, json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def scores_of(model, token_ids):
    return solo(model, token_ids[:1], token_ids[1:]).logprobs()


def assert_prompt_logprobs(model, token_ids, rows, k):
    expected, own = scores_of(model, token_ids), [next(iter(row.items())) for row in rows[1:]]
    assert (rows[0], [int(name) for name, _ in own]) == (None, token_ids[1:])
    assert_ranks(expected, token_ids[1:], np.array([entry["rank"] for _, entry in own]))
    for row, values, token in zip(rows[1:], expected, token_ids[1:], strict=True):
        assert set(map(int, row)) == {token, *np.argsort(-values)[:k].tolist()}
        assert_close(np.array([entry["logprob"] for entry in row.values()]), values[list(map(int, row))])


@pytest.mark.parametrize("trainer", trainer_bodies.SAMPLING)
def test_each_trainers_default_request_samples(http, tiny_llama, trainer):
    path, body = trainer_bodies.SAMPLING[trainer](IDS, 0.8)
    tokens, logprobs = trainer_bodies.read(path, post(http, path, **body))
    logits = torch.from_numpy(solo(tiny_llama, IDS, tokens).logits) / 0.8
    if trainer == "skyrl":  # its min_tokens of 1 bans the end token
        logits[0, EOS] = -torch.inf
    assert tokens
    assert_logprobs(logits.log_softmax(-1).numpy(), tokens, np.array(logprobs))


@pytest.mark.parametrize("trainer", ["areal-sglang", "prime-rl"])
def test_a_request_that_is_aborted_before_it_starts_has_empty_lists(http, trainer):
    path, body = trainer_bodies.SAMPLING[trainer](IDS, 1)
    with Client(http.grpc_address) as client, ThreadPoolExecutor(1) as pool:
        client.pause("keep")
        try:
            reply = pool.submit(post, http, path, **body)
            eventually(lambda: client.abort_all() or reply.done())
        finally:
            client.resume()
        assert trainer_bodies.read(path, reply.result()) == ([], [])


def test_vllms_token_route_returns_masks_with_logprobs_from_after_the_filters(http, tiny_llama):
    params = {"max_tokens": 4, "top_k": 3, "logprobs": 5, "ignore_eos": True, "return_sampling_mask": True}
    params["seed"] = 1
    [choice] = post(http, GENERATE, token_ids=IDS, sampling_params=params)["choices"]
    events = post(http, GENERATE, token_ids=IDS, sampling_params=params, stream=True)
    logprobs = solo(tiny_llama, IDS, choice["token_ids"]).logprobs()
    expected = np.argsort(-logprobs)[:, :3].tolist()
    streamed = [row for event in events for row in event["choices"][0]["sampling_mask"]]
    assert choice["sampling_mask"] == streamed == expected
    for entry, row, kept in zip(choice["logprobs"]["content"], logprobs, expected, strict=True):
        total = np.logaddexp.reduce(row[kept])
        filtered = {token: row[token] - total if token in kept else -9999 for token in np.argsort(-row)[:5].tolist()}
        listed = {each["token_id"]: each["logprob"] for each in entry["top_logprobs"]}
        assert listed == pytest.approx(filtered, abs=1e-4)
        assert entry["logprob"] == listed[entry["token_id"]]


# What TRL, verifiers and SkyRL put in `sampling_params`, besides their users' options.
@pytest.mark.parametrize(
    "params",
    [
        {"n": 2, "repetition_penalty": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "logprobs": 0, "output_kind": 2},
        {"stop_token_ids": [2], "logprobs": 1, "skip_special_tokens": False, "routed_experts_prompt_start": 3},
        {"skip_special_tokens": True, "include_stop_str_in_output": True, "top_k": -1, "logprobs": 3, "stop": None},
    ],
)
def test_vllms_token_route_whole_and_streamed(http, tiny_llama, params):
    params = {**params, "temperature": 0.8, "max_tokens": 5, "seed": 2**63 - 1, "ignore_eos": True}
    body = {"request_id": "mine", "token_ids": IDS, "features": None, "cache_salt": "v3", "sampling_params": params}
    reply, events = post(http, GENERATE, **body), post(http, GENERATE, **body, stream=True)
    assert (reply["request_id"], len(reply["choices"])) == ("generate-tokens-mine", params.get("n", 1))
    for choice in reply["choices"]:
        tokens, entries = choice["token_ids"], choice["logprobs"]["content"]
        pieces = [each for event in events for each in event["choices"] if each["index"] == choice["index"]]
        assert [token for piece in pieces for token in piece["token_ids"]] == tokens
        assert (
            pieces[-1]["weight_versions"] == choice["weight_versions"] == [{"version": "default", "start": 0, "end": 5}]
        )
        assert (choice["finish_reason"], choice["routed_experts"]) == ("length", None)
        assert [(each["token_id"], each["token"]) for each in entries] == [(t, f"token_id:{t}") for t in tokens]
        expected = solo(tiny_llama, IDS, tokens).logprobs(0.8)
        assert_logprobs(expected, tokens, np.array([each["logprob"] for each in entries]))
        assert_ranks(expected, tokens, np.array([each["rank"] for each in entries]))
        for entry, values in zip(entries, expected, strict=True):
            listed = [each["token_id"] for each in entry["top_logprobs"]]
            assert listed == list(dict.fromkeys([entry["token_id"], *np.argsort(-values)[: params["logprobs"]]]))
            assert_close(np.array([each["logprob"] for each in entry["top_logprobs"]]), values[listed])


def test_vllms_token_route_names_the_stop_and_gives_chosen_ids(http, tiny_llama):
    params = {"logit_bias": {"45": 50}, "max_tokens": 9}
    for more, reason, length in (({"stop_token_ids": [45], "min_tokens": 1}, 45, 2), ({"stop": "KK"}, "KK", 2)):
        [choice] = post(http, GENERATE, token_ids=IDS, sampling_params=params | more)["choices"]
        assert (choice["finish_reason"], choice["stop_reason"], len(choice["token_ids"])) == ("stop", reason, length)
    params = {"max_tokens": 1, "temperature": 0, "logprobs": 2, "logprob_token_ids": [7, 5]}
    [entry] = post(http, GENERATE, token_ids=IDS, sampling_params=params)["choices"][0]["logprobs"]["content"]
    assert [each["token_id"] for each in entry["top_logprobs"][1:]] == [7, 5]
    found = np.array([[each["logprob"] for each in entry["top_logprobs"][1:]]])
    assert_chosen(solo(tiny_llama, IDS, [0]).logprobs(), [7, 5], found)


def test_vllms_token_route_returns_expert_rows_when_asked(moe_worker, tiny_moe):
    params = {"max_tokens": 3, "n": 2, "ignore_eos": True, "return_routed_experts": True}
    body = {"token_ids": IDS, "sampling_params": params | {"routed_experts_prompt_start": 4, "seed": 1}}
    with (
        router(moe_worker, http_port=0) as address,
        httpx2.Client(base_url=f"http://{address.http}", timeout=120, trust_env=False) as http,
    ):
        whole, events = post(http, GENERATE, **body)["choices"], post(http, GENERATE, **body, stream=True)
    last = {each["index"]: each for event in events for each in event["choices"]}
    for choice in whole:
        rows = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
        expected = routed_experts(tiny_moe, IDS + choice["token_ids"][:-1])[4:]
        np.testing.assert_array_equal(np.sort(rows), np.sort(expected))
        assert last[choice["index"]]["routed_experts"] == choice["routed_experts"]


def test_prompt_logprobs_ignore_the_temperature_on_each_of_vllms_routes(http, tiny_llama):
    asked = {"max_tokens": 1, "temperature": 0.5, "prompt_logprobs": 3, "cache_salt": "new"}
    reply = post(http, "/v1/completions", prompt=[IDS, IDS[:1]], n=2, **asked)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0, "its own scoring does not count as a hit"
    assert [choice["prompt_logprobs"] for choice in reply["choices"][2:]] == [[None]] * 2
    assert_prompt_logprobs(tiny_llama, IDS, reply["choices"][1]["prompt_logprobs"], 3)
    reply = post(
        http, "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], **asked, return_token_ids=True
    )
    assert_prompt_logprobs(tiny_llama, reply["prompt_token_ids"], reply["prompt_logprobs"], 3)
    reply = post(http, GENERATE, token_ids=IDS, sampling_params={"max_tokens": 1, "prompt_logprobs": 1})
    assert_prompt_logprobs(tiny_llama, IDS, reply["prompt_logprobs"], 1)


@pytest.mark.parametrize(("max_tokens", "stream"), [(0, False), (0, True), (3, False), (3, True)])
def test_echo_puts_the_prompt_before_the_output(http, tiny_llama, max_tokens, stream):
    text = "Say é<|im_end|>it"
    prompt = AutoTokenizer.from_pretrained(tiny_llama).encode(text)
    options = {"logit_bias": {"45": 50}, "return_tokens_as_token_ids": True, "stream": stream}
    reply = post(http, "/v1/completions", prompt=text, echo=True, logprobs=1, max_tokens=max_tokens, **options)
    pieces = [event["choices"][0] for event in (reply if stream else [reply])]
    lists = {key: [item for piece in pieces for item in piece["logprobs"][key]] for key in pieces[0]["logprobs"]}
    assert ("".join(piece["text"] for piece in pieces), pieces[-1]["finish_reason"]) == (
        text + "K" * max_tokens,
        "length",
    )
    assert lists["tokens"] == [f"token_id:{token}" for token in prompt + [45] * max_tokens]
    assert (lists["token_logprobs"][0], lists["top_logprobs"][0], len(set(map(len, lists.values())))) == (None, None, 1)
    assert_logprobs(scores_of(tiny_llama, prompt), prompt[1:], np.array(lists["token_logprobs"][1 : len(prompt)]))
    assert lists["text_offset"][prompt.index(2)] == text.index("<|im_end|>")
    assert lists["text_offset"][len(prompt) :] == list(range(len(text), len(text) + max_tokens))


def test_chat_echoes_a_last_message_of_the_assistant(http):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]
    for sent, content in ((messages, "Well, KK"), (messages[:1], "KK")):
        reply = post(http, "/v1/chat/completions", messages=sent, echo=True, max_tokens=2, logit_bias={"45": 50})
        assert reply["choices"][0]["message"]["content"] == content


def test_distillation_in_slime_and_miles(http, tiny_llama):
    params = {"temperature": 0.7, "max_new_tokens": 0, "skip_special_tokens": False}
    body = {"input_ids": IDS, "sampling_params": params, "return_logprob": True, "logprob_start_len": 0}
    expected = scores_of(tiny_llama, IDS)

    def column(rows, at):
        assert rows[0] is None
        return np.array([[entry[at] for entry in row] for row in rows[1:]])

    meta = post(http, "/generate", **body, top_logprobs_num=4, token_ids_logprob=[9, 3])["meta_info"]
    logprobs, token_ids, _ = zip(*meta["input_token_logprobs"], strict=True)
    assert (logprobs[0], list(token_ids), meta["completion_tokens"]) == (None, IDS, 0)
    top = meta["input_top_logprobs"]
    assert_logprobs(expected, IDS[1:], np.array(logprobs[1:]), column(top, 1), column(top, 0))
    assert_chosen(expected, [9, 3], column(meta["input_token_ids_logprobs"], 0))

    positions = [[]] * 10 + [[5, 6], [7]]
    rows = post(http, "/generate", **body, token_ids_logprob_positions=positions)["meta_info"][
        "input_token_ids_logprobs"
    ]
    assert [[entry[1] for entry in row or ()] for row in rows] == positions
    assert_close(np.array([entry[0] for row in rows[10:] for entry in row]), expected[[9, 9, 10], [5, 6, 7]])


@pytest.mark.parametrize("stream", [False, True])
def test_slimes_top_p_gives_the_kept_tokens_and_logprobs_among_them(http, tiny_llama, stream):
    params = {"top_p": 0.6, "max_new_tokens": 4, "ignore_eos": True, "custom_params": {"return_top_p_token_ids": True}}
    body = {"input_ids": IDS, "return_logprob": True, "stream": stream}
    assert "--rollout-top-k" in refusal(http, "/generate", **body, sampling_params=params)
    reply = post(http, "/generate", **body, sampling_params=params | {"top_k": 8, "sampling_seed": 1})
    meta = (reply[-1] if stream else reply)["meta_info"]
    ids, offsets = (np.frombuffer(base64.b64decode(meta[f"top_p_token_{key}"]), "<i4") for key in ("ids", "offsets"))
    logprobs, tokens, _ = zip(*meta["output_token_logprobs"], strict=True)
    assert (offsets[0], offsets[-1], len(offsets)) == (0, len(ids), 5)
    for at, row in enumerate(np.exp(solo(tiny_llama, IDS, list(tokens)).logprobs())):
        best = np.argsort(-row)[:8]
        kept = best[: np.searchsorted(row[best].cumsum(), 0.6 * row[best].sum()) + 1]
        assert ids[offsets[at] : offsets[at + 1]].tolist() == kept.tolist()
        assert logprobs[at] == pytest.approx(np.log(row[tokens[at]] / row[kept].sum()), abs=1e-4)


def test_each_prompt_of_a_batch_has_its_own_sampling_params(http):
    def sampled(input_ids, params, **more):
        replies = post(http, "/generate", input_ids=input_ids, sampling_params=params, **more)
        return [(reply["output_ids"], reply["text"]) for reply in replies]

    seeded = {"sampling_seed": 1, "max_new_tokens": 6, "n": 2, "ignore_eos": True}
    stopped = {"n": 2, "logit_bias": {"45": 50}, "stop": "KK", "no_stop_trim": True}
    alone = sampled(IDS, seeded, image_data=[])
    batch = sampled([IDS] * 4, [seeded, {"max_new_tokens": 0, "n": 2}, stopped, seeded], image_data=[[], None, [], []])
    assert batch == [*alone, ([], ""), ([], ""), *[([45, 45], "KK")] * 2, *alone]


def test_sglangs_name_for_min_tokens(http):
    params = {"logit_bias": {"45": 50}, "stop_token_ids": [45], "min_new_tokens": 2}
    output_ids = post(http, "/generate", input_ids=IDS, sampling_params=params)["output_ids"]
    assert output_ids.index(45) == 2


def test_a_salt_separates_the_caches_on_every_route(http):
    text = "The same long prompt for each of the salts"
    for path, body in {
        "/v1/completions": {"prompt": text, "max_tokens": 1},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": text}], "max_tokens": 1},
        GENERATE: {"token_ids": IDS * 2, "sampling_params": {"max_tokens": 1}},
        "/generate": {"text": text, "sampling_params": {"max_new_tokens": 1}},
    }.items():
        replies = [post(http, path, **body, cache_salt=path + salt) for salt in "abab"]
        counts = [reply.get("meta_info") or reply["usage"]["prompt_tokens_details"] for reply in replies]
        assert [each["cached_tokens"] > 0 for each in counts] == [False, False, True, True]


def test_tokenize_and_detokenize(http, tiny_llama):
    tokenizer, text = AutoTokenizer.from_pretrained(tiny_llama), "é <|im_end|>" * 2100
    reply = post(http, "/tokenize", prompt=text, return_token_strs=True)
    assert (reply["tokens"], reply["token_strs"]) == (tokenizer.encode(text), tokenizer.tokenize(text))
    assert reply["count"] == len(reply["tokens"]) > reply["max_model_len"]
    assert post(http, "/detokenize", tokens=reply["tokens"]) == {"prompt": text}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"enable_thinking": False}}
    answered = post(http, "/v1/chat/completions", **chat, max_tokens=1, return_token_ids=True)
    assert post(http, "/tokenize", **chat)["tokens"] == answered["prompt_token_ids"]


def test_refusals_name_the_field(http):
    scoring = {"input_ids": IDS, "sampling_params": {"max_new_tokens": 0}, "return_logprob": True}
    for name, path, body in [
        ("token_ids", GENERATE, {"token_ids": [10**6]}),
        ("output_mode", GENERATE, {"token_ids": IDS, "output_mode": "text"}),
        ("sampling_params.bad_words", GENERATE, {"token_ids": IDS, "sampling_params": {"bad_words": ["a"]}}),
        ("prompt_logprobs", GENERATE, {"token_ids": IDS, "stream": True, "sampling_params": {"prompt_logprobs": 0}}),
        (
            "prompt_logprob_token_ids",
            GENERATE,
            {"token_ids": IDS, "sampling_params": {"prompt_logprob_token_ids": [[1]]}},
        ),
        ("cache_salt", GENERATE, {"token_ids": IDS, "cache_salt": "x" * 1025}),
        ("prompt_logprobs", "/v1/completions", {"prompt": IDS, "prompt_logprobs": -1}),
        ("prompt_logprobs", "/v1/completions", {"prompt": IDS, "prompt_logprobs": 1, "stream": True}),
        ("max_tokens", "/v1/completions", {"prompt": IDS, "max_tokens": 0}),
        ("logprob_start_len", "/generate", {**scoring, "logprob_start_len": 13}),
        ("max_new_tokens", "/generate", {**scoring, "return_routed_experts": True}),
        ("token_ids_logprob_rows", "/generate", {**scoring, "logprob_start_len": 0, "token_ids_logprob_rows": [[1]]}),
        ("input_ids", "/generate", {**scoring, "input_ids": []}),
        ("image_data", "/generate", {**scoring, "image_data": ["a.png"]}),
        ("prompt", "/tokenize", {}),
        ("chat_template", "/tokenize", {"prompt": "a", "chat_template": "b"}),
        ("tokens", "/detokenize", {"tokens": [-1]}),
    ]:
        assert name in refusal(http, path, **body)
    with Client(http.grpc_address) as client:
        session = client.create_session()
        body = {"messages": [{"role": "user", "content": "Hi"}], "prompt_logprobs": 0}
        refused = http.post(f"/sessions/{session.id}/v1/chat/completions", json=body)
        assert refused.json()["error"]["param"] == "prompt_logprobs"
