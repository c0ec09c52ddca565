"""TRL's clients of a vLLM server, unchanged, against the router."""

import numpy as np
import pytest
import torch
from accelerate import PartialState
from transformers import AutoTokenizer
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.generation.vllm_client import VLLMClient

from tests.support.reference import assert_close, assert_logprobs, solo
from tests.trainers.policy import add, assert_sampled, save_adapter

PROMPTS = [[11, 12, 13], [21, 22, 23, 24, 25]]


@pytest.fixture
def vllm(client):
    return VLLMClient(client.url)


def assert_exact(folder, output, n, temperature=1.0):
    """For `logprobs=0`, where each token's list holds the token alone."""
    assert len(output["completion_ids"]) == n * len(output["prompt_ids"])
    for index, ids in enumerate(output["completion_ids"]):
        assert output["logprob_token_ids"][index] == [[token] for token in ids]
        logprobs = [each for [each] in output["logprobs"][index]]
        assert_sampled(str(folder), output["prompt_ids"][index // n], ids, logprobs, temperature)


def test_generate(policy, vllm):
    output = vllm.generate(PROMPTS, n=3, temperature=0.8, generation_kwargs={"stop_token_ids": [2]})
    assert output["prompt_ids"] == PROMPTS
    assert_exact(policy, output, 3, 0.8)

    output = vllm.generate(["the lazy dog"], logprobs=None)
    assert output["prompt_ids"] == [AutoTokenizer.from_pretrained(policy).encode("the lazy dog")]
    assert output["logprobs"] is None


def test_candidates(policy, vllm):
    output = vllm.generate(PROMPTS[:1], logprobs=4)
    expected = solo(policy, PROMPTS[0], output["completion_ids"][0]).logprobs()
    for row, ids, logprobs in zip(expected, output["logprob_token_ids"][0], output["logprobs"][0], strict=True):
        assert_close(np.array(logprobs), row[ids])
        assert_close(np.array(logprobs[:4]), -np.sort(-row)[:4])


def test_logprobs_are_normalised_over_the_sampling_mask(policy, vllm):
    masks = {"return_sampling_mask": True}
    output = vllm.generate(PROMPTS, n=2, top_k=5, temperature=0.8, generation_kwargs={**masks, "seed": 1}, **masks)
    assert len(output["completion_ids"]) == 4
    for index, ids in enumerate(output["completion_ids"]):
        best = torch.from_numpy(solo(policy, PROMPTS[index // 2], ids).logits / 0.8).topk(5)
        expected = torch.full((len(ids), 1000), -torch.inf).scatter(1, best.indices, best.values.log_softmax(-1))
        assert_logprobs(expected.numpy(), ids, np.array(output["logprobs"][index])[:, 0])
        assert [sorted(mask) for mask in output["sampling_mask"][index]] == best.indices.sort().values.tolist()


def test_chat(policy, vllm):
    messages, options = [{"role": "user", "content": "count every token"}], {"enable_thinking": False}
    output = vllm.chat([messages], n=2, tools=[add], chat_template_kwargs=options)
    template = AutoTokenizer.from_pretrained(policy).apply_chat_template
    assert output["prompt_ids"] == [template(messages, [add], add_generation_prompt=True, **options)["input_ids"]]
    assert_exact(policy, output, 2)


def test_a_teachers_logprobs(policy, vllm):
    sequence = list(range(40, 50))
    output = {key: np.array(value[0]) for key, value in vllm.get_sequence_logprobs([sequence], [4]).items()}
    expected = solo(policy, sequence[:4], sequence[4:]).logprobs()
    actual = output["actual_logprobs"][:, 0]
    assert_logprobs(expected, sequence[4:], actual, output["logprob_token_ids"], output["logprobs"])


def test_what_the_trainers_ask_of_a_server(client, vllm):
    PartialState(cpu=True)  # for TRL's logger
    control = AsyncVLLMClient(client.url)
    control.wait_for_server_ready()
    assert (control.get_max_model_len(), control.get_dtype(), vllm.get_world_size()) == (8192, "torch.float32", 1)
    assert vllm.get_server_info()["model_config"]["logprobs_mode"] == "processed_logprobs"

    control.pause()
    assert client.workers()[0].state == "paused"
    control.resume()
    prompt = list(range(10, 200))
    assert [client.generate([prompt], max_tokens=1)[0].cached_tokens > 0 for _ in range(2)] == [False, True]
    vllm.reset_prefix_cache()
    assert client.generate([prompt], max_tokens=1)[0].cached_tokens == 0


def test_an_adapter(policy, client, vllm, tmp_path):
    adapter, merged = save_adapter(policy, tmp_path)
    control = AsyncVLLMClient(client.url)
    info = control.get_server_info()
    assert info["lora_config"]["max_lora_rank"] >= 4 and info["lora_config"]["max_loras"] >= 6
    assert info["parallel_config"]["data_parallel_size"] == 1
    control.load_lora_adapter("policy-v1", adapter)
    assert_exact(policy, vllm.generate(PROMPTS), 1)
    vllm.model = "policy-v1"
    assert_exact(merged, vllm.generate(PROMPTS), 1)
    control.unload_lora_adapter("policy-v1")
    assert client.adapters() == []
    with pytest.raises(Exception, match="Request failed: 404"):
        vllm.generate(PROMPTS)
