"""TRL's GRPOTrainer takes real steps. Its own metric compares its logprobs with the sampler's."""

import json
import os
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
from peft import LoraConfig
from transformers import TrainerCallback

from rolltap.client import ConflictError, InvalidRequestError, TelemetryClient
from tests.docs.pages import blocks
from tests.support.reference import TOLERANCE, load
from tests.trainers.policy import add, assert_sampled, save_policy, served
from tests.trainers.trl.training import DIFFERENCE, PROMPTS, logged, make_trainer

PROBE = list(range(40, 60))
CHATS = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return save_policy(tmp_path_factory.mktemp("policy"), markers=False)


@pytest.fixture
def recording(policy, telemetry):
    """A client of a router that has a telemetry service, with that service's `store`."""
    with served(policy, telemetry=telemetry) as client, TelemetryClient(telemetry) as client.store:
        yield client


def stored_groups(store, run):
    """For each step, its groups. A group is a list of each rollout's tokens and scores."""
    steps = defaultdict(lambda: defaultdict(list))
    for each in store.requests(labels={"run": run}):
        if each.scores:
            rollout = store.request(each.request_id).token_ids.tolist(), each.scores
            steps[int(each.labels["step"])][each.group_id].append(rollout)
    return {step: list(groups.values()) for step, groups in steps.items()}


def reward_of(ids):
    return sum(token % 7 for token in ids) / 10


def score(client, model=None):
    return client.score([PROBE[:1]], [PROBE[1:]], model=model)[0]


def assert_serves(client, folder, model=None):
    assert_sampled(str(folder), PROBE[:1], PROBE[1:], score(client, model).logprobs)


def assert_agree(differences, count):
    assert len(differences) == count and max(differences) < TOLERANCE


@pytest.mark.parametrize(("lora", "adapter"), [(False, None), (True, None), (True, "policy")])
def test_the_sampler_follows_each_step(policy, client, tmp_path, lora, adapter):
    scores = []

    class Probe(TrainerCallback):
        def on_step_end(self, *_, **__):
            scores.append(score(client, adapter))

    peft_config = LoraConfig(r=4, lora_alpha=16, target_modules="all-linear") if lora else None
    trainer = make_trainer(policy, client, tmp_path, peft_config=peft_config, adapter=adapter, callbacks=[Probe()])
    trainer.train()
    scores.append(score(client, adapter))

    assert_agree(logged(trainer, DIFFERENCE), 3)
    assert [each.weight_versions[0].version for each in scores] == ["step-0", "step-1", "step-2", "step-3"]
    assert np.abs(np.diff([each.logprobs for each in scores], axis=0)).max(1).min() > 100 * TOLERANCE
    (trainer.model.merge_and_unload() if lora else trainer.model).save_pretrained(tmp_path / "trained")
    assert_serves(client, tmp_path / "trained", adapter)
    if adapter:
        assert_serves(client, policy)


def test_the_guides_example(policy, client, tmp_path, monkeypatch):
    [code] = [block.text for block in blocks("guides/trl") if block.language == "python"]
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", policy).replace("127.0.0.1:7400", client.address)
    monkeypatch.chdir(tmp_path)
    exec(code.replace("max_steps=10", "max_steps=2, bf16=False"), names := {})
    names["client"].close()
    assert_agree(logged(names["trainer"], DIFFERENCE), 2)


def test_a_store_gets_the_run_its_groups_and_its_rewards(policy, recording, tmp_path):
    def odd(completion_ids, **_):
        return [1.0 if ids[0] % 2 else None for ids in completion_ids]

    config = {"run_name": tmp_path.name, "max_steps": 2, "reward_weights": [1, 3], "per_device_eval_batch_size": 16}
    trainer = make_trainer(policy, recording, tmp_path, config, more_rewards=[odd], store=recording.store)
    trainer.train()
    trainer.evaluate()
    steps = stored_groups(recording.store, tmp_path.name)
    assert steps.keys() == {0, 1}
    for step, groups in steps.items():
        sampled = trainer.sampled[step]
        assert sorted(sorted(ids for ids, _ in group) for group in groups) == sorted(
            map(sorted, [sampled[:4], sampled[4:]])
        )
        for ids, scores in (rollout for group in groups for rollout in group):
            expected = {"reward": reward_of(ids) + 3 * (ids[0] % 2), "reward/reward": reward_of(ids)}
            assert scores == pytest.approx(expected | ({"reward/odd": 1} if ids[0] % 2 else {}))
    assert [*map(len, stored_groups(recording.store, f"{tmp_path.name}/eval")[2])] == [4] * 4


def test_an_episode_with_tools_has_its_reward_on_its_first_request(policy, recording, tmp_path):
    config = {"max_steps": 1, "max_completion_length": 120, "max_tool_calling_iterations": 2}
    trainer = make_trainer(policy, recording, tmp_path, config, prompts=CHATS, tools=[add], store=recording.store)
    trainer.train()
    [groups] = stored_groups(recording.store, tmp_path.name).values()
    assert [*map(len, groups)] == [4, 4] and len(list(recording.store.requests(labels={"run": tmp_path.name}))) > 8
    for ids, scores in groups[0] + groups[1]:
        assert any(
            scores["reward"] == pytest.approx(reward_of(whole))
            for whole in trainer.sampled[0]
            if whole[: len(ids)] == ids
        )


def test_two_processes(policy, recording, telemetry, tmp_path):
    client = recording
    command = [sys.executable, "-m", "tests.trainers.trl.training", policy, client.address, telemetry, tmp_path]
    both = {**os.environ, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    ranks = [subprocess.Popen([*command, rank], env={**both, "RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(280) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    assert_agree(first["differences"], 3)
    assert all(ours != theirs for ours, theirs in zip(first["sampled"], second["sampled"], strict=True))
    assert_serves(client, tmp_path / "trained")
    for step, [group] in stored_groups(client.store, tmp_path.name).items():
        assert sorted(ids for ids, _ in group) == sorted(first["sampled"][step] + second["sampled"][step])
        assert all(scores == pytest.approx({"reward": reward_of(ids)}) for ids, scores in group)
    assert len(list(client.store.requests(labels={"run": tmp_path.name}))) == 12
    assert "absent" in first["error"] and first["error"] == second["error"]


def test_a_resumed_run_samples_as_the_first_did_even_without_its_evaluations(policy, client, tmp_path):
    evaluated = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 8, "num_generations_eval": 2}
    first = make_trainer(policy, client, tmp_path, {**evaluated, "save_strategy": "steps", "save_steps": 1})
    first.train()
    assert_agree(logged(first, f"eval_{DIFFERENCE}"), 3)

    resumed = make_trainer(policy, client, tmp_path / "resumed")
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_agree(logged(resumed, DIFFERENCE), 3)
    assert resumed.sampled == first.sampled[2::2]


def test_the_router_ends_on_the_best_checkpoint(policy, client, tmp_path):
    config = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "epoch", "greater_is_better": False}

    class Epoch(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_epoch"] = state.epoch

    make_trainer(policy, client, tmp_path, config | best, callbacks=[Epoch()]).train()
    assert_serves(client, tmp_path / "checkpoint-1")


@pytest.mark.parametrize("filters", [{}, {"top_k": 5, "top_p": 0.9, "min_p": 0.01}])
def test_chat_prompts_with_a_tool(policy, client, tmp_path, filters):
    config = {"max_steps": 2, "max_completion_length": 120, "max_tool_calling_iterations": 2, **filters}
    trainer = make_trainer(policy, client, tmp_path, config, prompts=CHATS, tools=[add])
    trainer.train()
    assert_agree(logged(trainer, DIFFERENCE), 2)
    texts = [trainer.processing_class.decode(ids) for batch in trainer.sampled for ids in batch]
    assert any("<tool_response>\n42\n</tool_response>" in text for text in texts)


def test_options_reach_the_sampler(policy, client, tmp_path):
    config = {"max_steps": 1, "generation_kwargs": {"logit_bias": {77: 100}}}
    trainer = make_trainer(policy, client, tmp_path, config, options={"stop_token_ids": [77]})
    trainer.train()
    assert trainer.sampled == [[[77]] * 8]


@pytest.mark.parametrize(
    ("config", "keywords", "name"),
    [
        ({"use_vllm": True}, {}, "use_vllm"),
        ({"top_p": 0.9}, {}, "top_k"),
        ({"repetition_penalty": 1.2}, {}, "repetition_penalty"),
        ({"generation_kwargs": {"temperature": 0.5}}, {}, "GRPOConfig.temperature"),
        ({"generation_kwargs": {"num_beams": 2}}, {}, "num_beams"),
        ({"vllm_structured_outputs_regex": "(?=a)", "top_k": 5}, {}, "look-around"),
        ({}, {"options": {"n": 2}}, "num_generations"),
        ({}, {"adapter": "policy"}, "PEFT"),
    ],
)
def test_refusals(policy, client, tmp_path, config, keywords, name):
    with pytest.raises((ValueError, InvalidRequestError), match=name):
        make_trainer(policy, client, tmp_path, config, **keywords).train()


def test_someone_elses_update_stops_the_run(policy, client, tmp_path):
    trainer = make_trainer(policy, client, tmp_path)
    trainer.evaluate()
    client.update_weights(load(policy).state_dict(), version="step-0")
    with pytest.raises(ConflictError) as raised:
        trainer.evaluate()
    assert raised.value.reason == "OTHER_WEIGHTS"
