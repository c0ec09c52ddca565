"""Planted faults, each between a real worker's stored rollout and a model in this process."""

import json

import numpy as np
import pytest
import torch

from rolltap.audit import audit
from rolltap.client import Capture
from rolltap.tap import tap
from tests.audit.planting import PROMPT, load, perturb, sample, sampler
from tests.support import reference
from tests.support.models import tiny_model
from tests.support.services import one_line_error, run_command


def place(report):
    return report.first_hook, report.first_layer, report.first_position


def causes(report):
    return [(cause.kind, cause.value) for cause in report.causes]


def test_an_identical_model_is_clean(store, rollout, model):
    report = audit(store, rollout.request_id, model)
    assert report.clean and place(report) == (None, None, None) and not report.causes and not report.notes
    assert len(report.logprob_gaps) == 12 and report.max_logprob_gap < 1e-4 and report.expert_flip_share is None


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_one_changed_layer(store, rollout, model, layer):
    perturb(model.model.layers[layer].mlp.down_proj.weight, 0.001)
    report = audit(store, rollout.request_id, model)
    assert not report.clean and place(report) == ("resid_post", layer, 0) and causes(report) == [("weights", None)]


@pytest.mark.parametrize(
    ("path", "hook"),
    [("self_attn.k_proj", "attn_pattern"), ("self_attn.v_proj", "z"), ("self_attn.o_proj", "attn_out")],
)
def test_first_goes_by_the_order_of_computation(store, client, model, path, hook):
    rollout = sample(client, capture=Capture(["attn_out", "attn_pattern", "mlp_out", "resid_post", "z"], [1]))
    perturb(model.model.layers[1].get_submodule(path).weight, 0.01)
    assert place(audit(store, rollout.request_id, model))[:2] == (hook, 1)


def test_one_changed_embedding_is_found_at_its_token(store, rollout, model):
    perturb(model.model.embed_tokens.weight[PROMPT[5]], 0.1)
    assert place(audit(store, rollout.request_id, model)) == ("resid_post", 0, 5)


def test_stale_weights(store, client, rollout, model, tmp_path):
    for weight in model.parameters():
        perturb(weight, 0.05)
    model.save_pretrained(tmp_path)
    report = audit(store, rollout.request_id, model)
    assert place(report) == ("resid_post", 0, 0) and "'v1'" in report.verdict

    ours = reference.solo(str(tmp_path), PROMPT, rollout.token_ids).logprobs(0.7)
    gaps = ours[np.arange(12), rollout.token_ids] - rollout.logprobs
    np.testing.assert_allclose(report.logprob_gaps, gaps, atol=1e-4)
    assert report.max_logprob_gap == pytest.approx(np.abs(gaps).max(), abs=1e-4)
    assert (report.kl_estimator, report.kl) == ("k3", pytest.approx(np.mean(np.exp(gaps) - 1 - gaps), rel=1e-2))


def test_candidates_give_nearly_the_exact_kl(store, client, tiny_llama, model, tmp_path):
    rollout = sample(client, top_logprobs=128, temperature=0.5)
    perturb(model.lm_head.weight, 0.1)
    model.save_pretrained(tmp_path)
    p, q = (reference.solo(name, PROMPT, rollout.token_ids).logprobs(0.5) for name in (tiny_llama, str(tmp_path)))
    report = audit(store, rollout.request_id, model)
    assert (report.kl_estimator, report.kl) == ("top_k", pytest.approx((np.exp(p) * (p - q)).sum(1).mean(), rel=0.02))
    assert report.first_hook is None and report.first_logprob_position == len(PROMPT)


def test_a_wrong_temperature(store, rollout, model):
    report = audit(store, rollout.request_id, model, temperature=1.0)
    assert not report.clean and report.first_layer is None
    assert causes(report) == [("temperature", pytest.approx(0.7, rel=1e-3))]


def test_faults_in_the_trainers_own_logprobs(store, rollout, tiny_llama, model):
    solo = reference.solo(tiny_llama, PROMPT, rollout.token_ids)
    right, unscaled = (solo.logprobs(each)[np.arange(12), rollout.token_ids] for each in (0.7, 1))
    for logprobs, expected in [
        (right, []),
        (np.roll(right, -1), [("logprob_shift", 1)]),
        (np.roll(right, 1), [("logprob_shift", -1)]),
        (unscaled, [("temperature", pytest.approx(1, rel=1e-3))]),
        (right - 1, [("trainer", None)]),
    ]:
        report = audit(store, rollout.request_id, model, logprobs=logprobs)
        assert causes(report) == expected and report.clean == (not expected)
        np.testing.assert_allclose(report.logprob_gaps, logprobs - rollout.logprobs, atol=1e-6)


def test_a_trainer_whose_position_ids_jump_after_the_prompt(store, rollout, model):
    def jump(_module, args, options):
        ids = options["position_ids"]
        return args, {**options, "position_ids": ids + 3 * (ids >= len(PROMPT))}

    model.model.register_forward_pre_hook(jump, with_kwargs=True)
    report = audit(store, rollout.request_id, model)
    assert place(report) == ("resid_post", 0, len(PROMPT)) and causes(report) == [("position_ids", 0)]


def test_a_sampler_whose_position_ids_start_at_one(store, telemetry, tmp_path):
    model = load(tiny_model(tmp_path, "gpt2"))
    with tap(model, telemetry, Capture(["resid_post"])) as taken:
        model(input_ids=torch.tensor([PROMPT]), position_ids=torch.arange(1, len(PROMPT) + 1)[None])
    report = audit(store, taken.request_ids[0], model)
    assert place(report) == ("resid_post", 0, 0) and causes(report) == [("position_ids", 1)]
    assert report.max_logprob_gap is None and "no logprobs" in report.notes[0]


def test_weights_that_change_in_mid_request(store, telemetry, tiny_llama, model):
    newer = load(tiny_llama)
    perturb(newer.model.layers[1].mlp.down_proj.weight, 0.1)
    with sampler(tiny_llama, telemetry) as client:
        stream = client.stream([PROMPT], ignore_eos=True, seed=1, capture=Capture(["resid_post"], [1]))
        pieces = [next(stream)]
        client.pause("keep")
        client.update_weights(newer.state_dict(), version="v2")
        client.resume()
        while pieces[-1].weight_versions[-1].version == "v1":
            pieces.append(next(stream))
        client.abort(pieces[0].request_id)
        pieces += stream
    name = pieces[0].request_id
    change = store.request(name, wait=30).weight_versions[1].start
    for version, weights in (("v1", model), ("v2", newer)):
        report = audit(store, name, weights)
        assert report.clean and report.weight_version == version and report.max_logprob_gap < 1e-3
        assert causes(report) == [("weight_update", None)] and f"'v2' from output token {change}" in report.verdict
    assert report.logprob_positions[0] == len(PROMPT) + change
    report = audit(store, name, model, weight_version="v2")
    assert place(report) == ("resid_post", 1, len(PROMPT) + change - 1) and report.causes[0].kind == "weights"


def test_a_temperature_is_found_in_bfloat16(store, client, tiny_llama):
    rollout = sample(client, max_tokens=64)
    report = audit(store, rollout.request_id, load(tiny_llama, torch.bfloat16), temperature=1.15)
    assert not report.clean and causes(report) == [("temperature", pytest.approx(1, rel=0.02))], report.comparisons


def test_a_nan_is_found_and_the_json_stays_strict(store, rollout, model):
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = torch.nan
    report = json.loads(audit(store, rollout.request_id, model).to_json(), parse_constant=pytest.fail)
    assert (report["first_layer"], report["max_logprob_gap"], report["logprob_gaps"][0]) == (1, "NaN", "NaN")


def test_a_bfloat16_sampler_is_recognised(store, telemetry, tiny_llama, model):
    with sampler(tiny_llama, telemetry, dtype="bfloat16") as client:
        rollout = sample(client, capture=Capture(["resid_post"], dtype="float32"))
        norms = sample(client, ["resid_post:norm"])
        report = audit(store, rollout.request_id, model)
        assert report.clean and report.sampler_dtype == "bfloat16"
        assert "A sampler in bfloat16 would explain" in audit(store, norms.request_id, model).notes[-1]
        assert audit(store, norms.request_id, model, sampler_dtype=torch.bfloat16).clean


@pytest.mark.slow
def test_the_command(telemetry, rollout, tiny_llama, model, tmp_path):
    perturb(model.model.layers[1].mlp.down_proj.weight, 0.01)
    model.save_pretrained(tmp_path)
    command = ("audit", "--telemetry", telemetry, "--device", "cpu", "--model")
    report = json.loads(run_command(*command, tmp_path, rollout.request_id, "--json").stdout)
    assert report["first_layer"] == 1 and report["max_logprob_gap"] > 1e-3
    assert (
        "fit temperature 0.7, not 1" in run_command(*command, tiny_llama, rollout.request_id, "--temperature", 1).stdout
    )
    assert "no records" in one_line_error(run_command(*command, tiny_llama, "--session", "unknown"))
