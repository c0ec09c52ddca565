"""What the servers do when they are called directly, which is why the adapters mend or refuse what they do.

If one of these fails on a newer release, the adapter may be able to do less.
"""

import base64
import json
import shutil

import numpy as np
from safetensors.torch import load_file, save_file

from tests.engines.stock.checks import PROMPT
from tests.engines.stock.servers import CONTEXT, RAW, SGLANG, on
from tests.support import reference
from tests.support.models import EOS
from tests.support.sglang_rollout import LOWEST


def sglang(direct, params, prompt=PROMPT, **fields):
    params = {"max_new_tokens": 6, "ignore_eos": True, "sampling_seed": 1, **params}
    return direct.post("/generate", json={"input_ids": prompt, "sampling_params": params, **fields})


def sglang_meta(direct, params, **fields):
    reply = sglang(direct, params, return_logprob=True, **fields).raise_for_status().json()
    return reply["output_ids"], reply["meta_info"]


@on(SGLANG)
def test_sglang_loses_unlikely_candidates(direct):
    _, meta = sglang_meta(direct, {"temperature": 0.01}, top_logprobs_num=128)
    assert {row[-1][0] for row in meta["output_top_logprobs"]} == {LOWEST}


@on(SGLANG)
def test_sglang_keeps_fewer_than_top_k(direct):
    _, meta = sglang_meta(direct, {"temperature": 0.06, "top_k": 20, "max_new_tokens": 80}, return_sampling_mask=True)
    assert min(map(len, meta["output_token_sampling_mask"])) < 20


@on(SGLANG)
def test_sglang_leaves_the_temperature_out_at_top_k_1(direct, weights):
    tokens, meta = sglang_meta(direct, {"temperature": 0.8, "top_k": 1})
    logprobs = np.array([row[0] for row in meta["output_token_logprobs"]])
    reference.assert_logprobs(reference.solo(weights[0], PROMPT, tokens).logprobs(1), tokens, logprobs)


@on(SGLANG)
def test_sglang_refuses_a_prompt_within_six_tokens_of_its_context(direct):
    replies = [sglang(direct, {"max_new_tokens": 1}, [5] * (CONTEXT - room)) for room in (6, 5)]
    assert [reply.status_code for reply in replies] == [200, 400]


@on(SGLANG)
def test_sglang_loads_a_folder_that_lacks_a_tensor(direct, weights, tmp_path):
    tensors = load_file(f"{weights[0]}/model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, shutil.copytree(weights[0], tmp_path / "checkpoint") / "model.safetensors")
    for folder in (str(tmp_path / "checkpoint"), weights[0]):
        assert direct.post("/update_weights_from_disk", json={"model_path": folder}).json()["success"]


@on(SGLANG)
def test_sglang_sends_expert_rows_with_no_shape_from_the_start_that_was_asked_for(direct):
    _, meta = sglang_meta(direct, {}, return_routed_experts=True, routed_experts_start_len=7)
    assert len(base64.b64decode(meta["routed_experts"])) == (len(PROMPT) + 6 - 1 - 7) * 3 * 2 * 4
    version = direct.get("/model_info").json()["weight_version"]
    assert (meta["num_retractions"], meta["weight_versions"]) == (0, [{"version": version, "start": 0, "end": 6}])


@on(RAW)
def test_vllms_raw_logprobs_ignore_bans(direct, weights):
    params = {"max_tokens": 2, "temperature": 1, "logprobs": 0, "min_tokens": 2, "allowed_token_ids": [EOS, 9]}
    body = {"token_ids": PROMPT, "sampling_params": params, "stream": True, "request_id": "bans"}
    lines = direct.post("/inference/v1/generate", json=body).raise_for_status().text.splitlines()
    choices = [choice for line in lines if "{" in line for choice in json.loads(line[len("data:") :])["choices"]]
    rows = [row for choice in choices for row in choice["logprobs"]["content"]]
    assert [row["token_id"] for row in rows] == [9, 9]
    expected = reference.solo(weights[0], PROMPT, [9, 9]).logprobs()
    reference.assert_logprobs(expected, [9, 9], np.array([row["logprob"] for row in rows]))
