import base64
import json

import numpy as np
import pytest
from transformers import AutoConfig, GenerationConfig

from rolltap._wire.errors import error
from tests.support.canned import canned_rows
from tests.support.models import SMALL, spell, tiny_tokenizer
from tests.support.services import in_process
from tests.support.sglang import FakeSglang
from tests.support.sglang_rollout import token_at

PROMPT = [4, 5, 6, 7]
TOKENIZER = tiny_tokenizer()


def post(client, params=(), **fields):
    return client.http.post("/generate", json={"input_ids": PROMPT, "sampling_params": dict(params), **fields})


def events(response):
    for line in response.iter_lines():
        if line:
            yield None if line == "data: [DONE]" else json.loads(line.removeprefix("data: "))


def flat(meta, key, dtype):
    if f"{key}_b64" not in meta:
        return np.array(meta[key], dtype)
    assert meta[f"{key}_b64_dtype"] == dtype
    return np.frombuffer(base64.b64decode(meta[f"{key}_b64"]), dtype)


def assert_same_bits(got, expected):
    assert np.asarray(got, expected.dtype).tobytes() == expected.tobytes()


@pytest.mark.parametrize("mode", ["selected", "support"])
def test_every_form_has_the_arrays_that_grpc_gives(serve, canned, mode):
    worker = canned()
    worker.weight_version = lambda token: "a" if token < 2 else "b"
    client = serve(worker)
    [want] = client.generate(
        [PROMPT], max_tokens=5, top_k=9, top_logprobs=128, sampling_mask=mode, routed_experts=True, indexer_topk=True
    )
    assert np.isneginf(want.top_logprobs[:, -1]).all()
    in_json = np.maximum(want.top_logprobs, np.float32(-9999))
    mask = want.sampling_mask
    mask_sizes = np.diff(mask.offsets).astype(np.int32)

    def ask(**fields):
        asked = {"return_logprob": True, "top_logprobs_num": 128, "sampling_logprobs_mode": mode}
        asked |= dict.fromkeys(["return_sampling_mask", "return_routed_experts", "return_indexer_topk"], True)
        response = post(client, {"max_new_tokens": 5, "top_k": 9}, routed_experts_start_len=2, **asked, **fields)
        reply = list(events(response))[-2] if fields.get("stream") else response.json()
        meta = reply["meta_info"]
        assert reply["text"] == want.text
        assert reply["output_ids"] == [row[1] for row in meta["output_token_logprobs"]] == want.token_ids.tolist()
        assert_same_bits([row[0] for row in meta["output_token_logprobs"]], want.logprobs)
        assert base64.b64decode(meta["routed_experts"]) == want.routed_experts[2:].astype("<i4").tobytes()
        assert base64.b64decode(meta["indexer_topk"]) == canned_rows(PROMPT + reply["output_ids"][:-1]).tobytes()
        assert (meta["prompt_tokens"], meta["completion_tokens"], meta["indexer_topk_num_layers"]) == (4, 5, 3)
        assert meta["finish_reason"] == {"type": "length", "length": 5}
        return meta

    for stream in (False, True):
        meta = ask(stream=stream)
        assert_same_bits([[entry[0] for entry in row] for row in meta["output_top_logprobs"]], in_json)
        assert [[entry[1] for entry in row] for row in meta["output_top_logprobs"]] == want.top_token_ids.tolist()
        assert list(map(len, meta["output_token_sampling_mask"])) == mask_sizes.tolist()
        assert_same_bits(np.hstack(meta["output_token_sampling_mask"]), mask.ids)
        assert_same_bits(np.hstack(meta["output_token_sampling_logprobs"]), mask.logprobs)
    assert meta["weight_versions"] == [{"version": "a", "start": 0, "end": 2}, {"version": "b", "start": 2, "end": 5}]

    for b64, top in ((None, in_json), (True, want.top_logprobs)):
        meta = ask(
            return_flat_raw_output_top_logprobs=True,
            return_flat_raw_top_logprobs_b64=b64,
            return_flat_raw_sampling_mask=True,
            return_flat_raw_sampling_mask_b64=b64,
        )
        assert not meta.keys() & {"output_top_logprobs", "output_token_sampling_mask"}
        assert meta["output_top_logprobs_shape"] == [5, 128]
        assert_same_bits(flat(meta, "output_top_logprobs_val_flat", "float32"), top)
        assert_same_bits(flat(meta, "output_top_logprobs_idx_flat", "int32"), want.top_token_ids)
        assert_same_bits(flat(meta, "output_token_sampling_mask_flat", "int32"), mask.ids)
        assert_same_bits(flat(meta, "output_token_sampling_mask_row_lengths", "int32"), mask_sizes)
        assert_same_bits(flat(meta, "output_token_sampling_logprobs_flat", "float32"), mask.logprobs)


def test_the_text_keeps_what_the_trainer_asks_for(client, worker):
    worker.says = "Hi<|im_start|> there<|im_end|>"
    ids = list(spell(TOKENIZER, worker.says))
    miles = {"top_k": -1, "temperature": 1, "stop": None, "spaces_between_special_tokens": False}
    miles |= {"skip_special_tokens": False, "no_stop_trim": True}
    for params, text, matched in (
        ({}, "Hi there", ids[-1]),
        ({"skip_special_tokens": False}, "Hi<|im_start|> there", ids[-1]),
        (miles, worker.says, ids[-1]),
        ({"stop": "the"}, "Hi ", "the"),
        ({"stop": ["<|im_start|> t"]}, "Hi", "<|im_start|> t"),
        ({"stop": ["x", "the"], "no_stop_trim": True}, "Hi the", "the"),
    ):
        params = {"stop_token_ids": ids[-1:], **params}
        reply = post(client, params, return_logprob=True, logprob_start_len=-1, return_text_in_logprobs=True).json()
        assert (reply["text"], reply["meta_info"]["finish_reason"]) == (text, {"type": "stop", "matched": matched})
        assert "".join(row[2] for row in reply["meta_info"]["output_token_logprobs"]).startswith("Hi<|im_start|> t")


def test_a_batch_is_a_list_and_its_stream_is_cumulative(client, worker):
    worker.says = "Take {}"
    asked = {"input_ids": None, "text": ["a", "bcd efg"]}
    replies = post(client, {"n": 2}, **asked).json()
    assert [reply["text"] for reply in replies] == ["Take 0", "Take 1"] * 2
    assert "output_token_logprobs" not in replies[0]["meta_info"]
    assert [reply["meta_info"]["prompt_tokens"] for reply in post(client, input_ids=[[4], [5, 6]]).json()] == [1, 2]
    *streamed, done = events(post(client, {"n": 2}, stream=True, **asked))
    assert done is None
    assert all(replies[event["index"]]["text"].startswith(event["text"]) for event in streamed)
    ended = {event["index"]: event["output_ids"] for event in streamed if event["meta_info"]["finish_reason"]}
    assert ended == {index: reply["output_ids"] for index, reply in enumerate(replies)}


def test_an_abort_ends_a_stream(client, worker):
    worker.held = True
    for rid, by in (("mine", "rid"), (None, "rid"), (None, "abort_all")):
        with client.http.stream("POST", "/generate", json={"input_ids": PROMPT, "stream": True, "rid": rid}) as live:
            stream = events(live)
            first = next(stream)
            name = first["meta_info"]["id"]
            assert name == (rid or name)
            assert client.http.post("/abort_request", json={by: name if by == "rid" else True}).status_code == 200
            last, _ = stream
        assert (last["meta_info"]["finish_reason"]["type"], last["output_ids"]) == ("abort", first["output_ids"])
    assert client.http.post("/abort_request", json={}).status_code == 400


def test_refusals_name_the_field(client, worker):
    for name, params, fields in (
        ("lora_id", {}, {"lora_id": "x"}),
        ("sampling_params.ebnf", {"ebnf": 'root ::= "a"'}, {}),
        ("sampling_params.temperature", {"temperature": "1"}, {}),
        ("sampling_params", {}, {"sampling_params": [{}, {}]}),
        ("sampling_params.n", {}, {"input_ids": [[4], [5]], "sampling_params": [{"n": 2}, {}]}),
        ("logprob_start_len", {}, {"return_logprob": True, "logprob_start_len": -2}),
        ("top_logprobs", {}, {"return_logprob": True, "top_logprobs_num": 129}),
        ("routed_experts_start", {}, {"return_indexer_topk": True, "routed_experts_start_len": -1}),
        ("rid", {"n": 2}, {"rid": "a"}),
        ("text", {}, {"text": "both"}),
        ("input_ids", {}, {"input_ids": []}),
    ):
        response = post(client, params, **fields)
        assert response.status_code == response.json()["error"]["code"] == 400
        assert name in response.json()["error"]["message"]
    assert not worker.submissions
    worker.failure = error("INTERNAL", "it broke")
    assert post(client, stream=True).status_code >= 500


def test_an_error_in_mid_stream_is_the_last_event(client, worker):
    worker.held = True
    with client.http.stream("POST", "/generate", json={"input_ids": PROMPT, "stream": True}) as live:
        stream = events(live)
        next(stream)
        worker.tamper = lambda _, arrays: {"token_ids": arrays["token_ids"]}
        worker.held = False
        failure, done = stream
    assert (failure["error"]["code"], done) == (502, None)
    assert "logprobs" in failure["error"]["message"]


def test_unknown_fields_reach_sglang_unchanged(serve, stack, tmp_path):
    AutoConfig.for_model("qwen3_moe", **SMALL, num_experts_per_tok=2).save_pretrained(tmp_path)
    GenerationConfig(eos_token_id=[2]).save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    server = stack.enter_context(in_process(FakeSglang(str(tmp_path)).listening()))
    novel = {"a": [1, 2.5, None, "é"]}
    reply = post(serve(server), {"max_new_tokens": 3, "regex": "a+"}, novel=novel).json()
    [body] = server.bodies
    assert (body["novel"], body["sampling_params"]["regex"]) == (novel, "a+")
    assert reply["output_ids"] == [token_at(position) for position in range(4, 7)]
