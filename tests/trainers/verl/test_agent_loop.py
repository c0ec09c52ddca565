"""verl's agent loops and weight updates, against plain forward passes."""

import asyncio
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from verl import DataProto
from verl.utils.fsdp_utils import collect_lora_params, replace_lora_wrapper
from verl.workers.engine.fsdp.utils import unfuse_moe_params
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient

from rolltap.client import InvalidRequestError
from tests.support.reference import assert_close, load, routed_experts, solo
from tests.support.services import run

MESSAGES = [{"role": "user", "content": "count every token"}]


def sample(verl, count=4, **meta_info):
    prompts = np.empty(count, object)
    prompts[:] = [MESSAGES] * count
    batch = DataProto(non_tensor_batch={"raw_prompt": prompts, "priority": np.arange(count)}, meta_info=meta_info)
    return run(verl.agents.generate_sequences(batch))


def update(verl, weights, **keywords):
    asyncio.run(verl.sender.update_weights(weights, **keywords))  # it blocks, so not on the router's loop


def rows(output):
    """Yields each row's prompt, response, loss mask and logprobs, without padding."""
    for row in output.batch:
        before, after = row["attention_mask"].bool().split([len(row["prompts"]), len(row["responses"])])
        yield (
            row["prompts"][before].tolist(),
            row["responses"][after].tolist(),
            row["response_mask"][after].bool().numpy(),
            row["rollout_log_probs"][after].numpy(),
        )


def assert_exact(folder, output, temperature=0.8):
    for prompt, response, sampled, logprobs in rows(output):
        expected = solo(str(folder), prompt, response).logprobs(temperature)[np.arange(len(response)), response]
        assert sampled.any()
        assert_close(logprobs, np.where(sampled, expected, 0))


def test_a_single_turn(policy, launch):
    verl = launch("rollout.response_length=3")
    output = sample(verl, 16)
    assert_exact(policy, output)
    tokenizer, responses = verl.agents.tokenizer, [response for _, response, _, _ in rows(output)]
    assert next(rows(output))[0] == tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert {response[-1] == tokenizer.eos_token_id or len(response) for response in responses} == {True, 3}
    assert len(set(map(tuple, responses))) > 4
    assert torch.equal(sample(verl, 16).batch["responses"], output.batch["responses"])  # full_determinism


def test_validation_is_greedy(policy, launch):
    for prompt, response, _, _ in rows(sample(launch(), validate=True)):
        assert solo(policy, prompt, response).logits.argmax(-1).tolist() == response


def test_the_tool_loop_with_routed_experts(policy, launch):
    settings = [
        "agent.default_agent_loop=tool_agent",
        f"multi_turn.function_tool_path={Path(__file__).with_name('tools.py')}",
        "multi_turn.max_assistant_turns=3",
        "response_length=100",
        "enable_rollout_routing_replay=True",
    ]
    verl = launch(*(f"rollout.{each}" for each in settings))
    output = sample(verl, 8)
    assert_exact(policy, output)
    assert output.non_tensor_batch["__num_turns__"].max() >= 4
    given = [verl.agents.tokenizer.decode(np.array(response)[~sampled]) for _, response, sampled, _ in rows(output)]
    assert any("<tool_response>\n42\n</tool_response>" in text for text in given)
    for row, (prompt, response, _, _) in zip(output.batch, rows(output), strict=True):
        stored = row["routed_experts"][row["attention_mask"].bool()][:-1].numpy()
        agree = np.sort(stored) == np.sort(routed_experts(policy, (prompt + response)[:-1]))
        assert agree.mean() > 0.999  # a near-tie may fall either way


@pytest.mark.parametrize("share_gpus", [False, True])
def test_a_step_of_the_synchronous_trainer(new_policy, client, launch, share_gpus):
    trained = new_policy(1)
    verl = launch(f"rollout.engine_kwargs.rolltap.share_gpus={share_gpus}")
    for replica in verl.servers.get_replicas():
        run(replica.sleep())
    asyncio.run(verl.sender.resume(tags=["weights"]))
    weights = unfuse_moe_params(load(trained).state_dict().items())
    update(verl, weights, peft_config=None, base_sync_done=True, global_steps=7)
    assert (client.workers()[0].state == "serving") != share_gpus
    asyncio.run(verl.sender.resume(tags=["kv_cache"]))
    output = sample(verl)
    assert_exact(trained, output)
    assert {*output.non_tensor_batch["min_global_steps"], *output.non_tensor_batch["max_global_steps"]} == {7}


def test_lora(new_policy, launch, tmp_path):
    config = LoraConfig(r=4, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(new_policy(1)), config)
    base = collect_lora_params(model, layered_summon=False, base_sync_done=False)
    base = unfuse_moe_params((replace_lora_wrapper(name, config), tensor) for name, tensor in base.items())
    adapter = collect_lora_params(model, layered_summon=False, base_sync_done=True).items()
    verl = launch("model.lora_rank=4")
    update(verl, base, peft_config=config.to_dict(), base_sync_done=False, global_steps=1)
    update(verl, adapter, peft_config=config.to_dict(), base_sync_done=True, global_steps=1)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_exact(tmp_path / "merged", sample(verl))


@pytest.mark.parametrize("share_gpus", [False, True])
def test_rollouts_wait_through_an_update_of_the_asynchronous_trainer(policy, client, launch, share_gpus):
    verl = launch(f"rollout.engine_kwargs.rolltap.share_gpus={share_gpus}")
    replicas = verl.servers.get_replicas()
    request = {"request_id": "a", "prompt_ids": [5, 6], "sampling_params": {"max_new_tokens": 3, "ignore_eos": True}}

    async def step():
        await asyncio.gather(*(replica.abort_all_requests() for replica in replicas))
        await asyncio.gather(*(replica.sleep() for replica in replicas))
        plain = asyncio.create_task(verl.servers.get_client().generate(**request))
        while not plain.done():
            await asyncio.to_thread(client.abort_all)
        resuming = asyncio.create_task(verl.servers.get_client(FullyAsyncLLMServerClient).generate(**request))
        await asyncio.to_thread(update, verl, load(policy).state_dict().items(), global_steps=2)
        await asyncio.to_thread(asyncio.run, verl.sender.resume(tags=["kv_cache"]))
        await asyncio.gather(*(replica.resume_generation() for replica in replicas))
        return await plain, await resuming

    aborted, resumed = run(step())
    assert (aborted.stop_reason, aborted.token_ids) == ("aborted", [])
    assert (len(resumed.token_ids), resumed.extra_fields["min_global_steps"]) == (3, 2)


@pytest.mark.parametrize(
    ("keywords", "name"),
    [
        ({"sampling_params": {"best_of": 2}}, "best_of"),
        ({"sampling_params": {"n": 2}}, "n must be 1"),
        ({"sampling_params": {}, "image_data": [b"image"]}, "image_data"),
    ],
)
def test_a_call_is_refused(launch, keywords, name):
    with pytest.raises((ValueError, InvalidRequestError), match=name):
        run(launch().servers.get_client().generate("a", prompt_ids=[5], **keywords))


def test_a_misspelt_setting_is_refused(launch):
    with pytest.raises(ValueError, match="unknown key adress"):
        launch("rollout.engine_kwargs.rolltap.adress=a")
