"""What the record knows of the sampler, beside its weights: its config, and inputs that were not token ids."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from rolltap.audit import audit
from rolltap.client import Capture, Client
from rolltap.tap import tap
from tests.audit.planting import PROMPT, perturb
from tests.support import vllm
from tests.support.canned import router
from tests.support.images import with_image
from tests.support.services import in_process
from tests.support.sglang import FakeSglang


def kinds(report):
    return [cause.kind for cause in report.causes]


@pytest.fixture(params=["worker", "tap"])
def request_id(request, telemetry, model):
    if request.param == "worker":
        return request.getfixturevalue("rollout").request_id
    with tap(model, telemetry, Capture(["resid_post"])) as taken:
        model.generate(torch.tensor([PROMPT]), max_new_tokens=4)
    return taken.request_ids[0]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
            "rope_theta is 1000000 in the model and 10000",
        ),
        ({"rms_norm_eps": 0.01}, "rms_norm_eps is 0.01 in the model and 1e-06"),
    ],
)
def test_another_config_is_named(store, request_id, tiny_llama, change, named):
    report = audit(store, request_id, AutoModelForCausalLM.from_pretrained(tiny_llama, **change))
    assert not report.clean and kinds(report) == ["model_settings"]
    assert named in report.verdict and "weights" not in report.verdict


def test_a_harmless_setting_does_not_excuse_other_weights(store, request_id, tiny_llama):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, attention_dropout=0.1, use_cache=False, pad_token_id=2)
    perturb(model.model.layers[1].mlp.down_proj.weight, 0.01)
    assert kinds(audit(store, request_id, model)) == ["weights"]


def test_a_given_version_leaves_nothing_out_of_a_tapped_request(store, telemetry, model):
    with tap(model, telemetry, Capture(["resid_post"], [0])) as taken:
        model(torch.tensor([PROMPT]))
    report = audit(store, taken.request_ids[0], model, weight_version="v1")
    assert report.clean and not report.left_out and [each.hook for each in report.comparisons] == ["resid_post"]


@pytest.mark.parametrize("call", ["forward", "generate"])
def test_a_missing_image_is_named(store, telemetry, call):
    model, inputs = with_image("gemma3", "eager")
    run = (lambda **given: model.generate(**given, max_new_tokens=3)) if call == "generate" else model
    text = torch.tensor([PROMPT])
    with tap(model, telemetry, Capture(["resid_post"])) as taken:
        run(**inputs)
        run(input_ids=text, token_type_ids=torch.zeros_like(text))
    report = audit(store, taken.request_ids[0], model)
    assert not report.clean and kinds(report) == ["other_inputs"]
    assert "image" in report.verdict and "weights" not in report.verdict
    assert {"pixel_values", "mm_encoder_outputs"} & {*store.request(taken.request_ids[0]).other_inputs}

    assert audit(store, taken.request_ids[1], model).clean
    perturb(model.model.language_model.layers[1].mlp.down_proj.weight, 0.1)
    assert kinds(audit(store, taken.request_ids[1], model)) == ["weights"]


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_an_engines_records_have_its_config_and_its_launch_flags(store, telemetry, tiny_llama, engine):
    overrides = {"rope_scaling": {"type": "linear", "factor": 2.0}}
    if engine == "sglang":
        serving = FakeSglang(tiny_llama, json_model_override_args=json.dumps(overrides)).listening()
    else:
        stand_in = vllm.StandIn(tiny_llama)
        stand_in.settings["model_config"]["hf_overrides"] = overrides
        serving = stand_in.serve()
    with (
        in_process(serving) as server,
        router(server.url, telemetry=telemetry, record_all=True) as address,
        Client(address) as client,
    ):
        [rollout] = client.generate([PROMPT[:3]], max_tokens=2)
        recorded = store.request(rollout.request_id, wait=30).model_settings
    assert recorded["rms_norm_eps"] == "1e-06"
    rope = {name.removeprefix("rope_parameters."): json.loads(recorded[name]) for name in recorded if "rope" in name}
    assert rope == {"rope_type": "linear", "factor": 2, "rope_theta": 10000}
