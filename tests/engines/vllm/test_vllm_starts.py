"""The real vLLM's hooks and edits on more model families and under torch.compile, and its refusals at start."""

import json
import pickle
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from rolltap.tap._points import find_layers, named_points
from tests.engines.processes import environment, needs, program
from tests.support.activations import assert_same
from tests.support.models import tiny_model
from tests.support.reference import assert_logprobs, load, routed_experts
from tests.worker.backends.test_capture import HOOKS
from tests.worker.harness import FAMILIES, prompt

pytestmark = needs("vllm")

PROMPT = prompt(20)
# Each family's settings, and the hooks that it must have. Any other hook that passes the trial must be right too.
MODELS = {
    "qwen3": (FAMILIES["qwen3"], HOOKS),
    "gemma2": (FAMILIES["gemma2"], HOOKS),  # norms after each block, a scaled embedding and capped logits
    "gpt2": ({}, ["resid_pre", "resid_post", "attn_out", "mlp_out", "final_ln"]),
    "granite": ({"residual_multiplier": 0.5, "embedding_multiplier": 3.0, "logits_scaling": 2.0}, ["resid_post"]),
    "cohere": (
        {},
        ["resid_pre", "resid_post", "final_ln"],
    ),  # its layers return a residual that is already in their output
    "qwen3_moe": (FAMILIES["qwen3_moe"], HOOKS),
}
# vLLM traces the whole model, keeps no guard, and splits it at attention. Its CI variable leaves out code generation.
COMPILED = {"TORCHDYNAMO_DISABLE": "0", "VLLM_CPU_CI_ENV": "1"}
REFUSED = {
    "vLLM has no argument no_such_option": {"backend_options": {"no_such_option": 1}},
    "tensor_parallel_size cannot be 'two'": {"backend_options": {"tensor_parallel_size": "two"}},
    "no_such_field": {"backend_options": {"compilation_config": {"no_such_field": 1}}},
    "speculative_config is refused": {"backend_options": {"speculative_config": {"method": "ngram"}}},
    "pipeline_parallel_size is refused": {"backend_options": {"pipeline-parallel-size": 2}},
    "load_format must be safetensors": {"backend_options": {"load_format": "pt"}},
    "model is refused: use --model": {"backend_options": {"model": "other"}},
    "no device 'cuda:99'": {"device": "cuda:99"},
    "raise --kv-cache-mb": {"kv_cache_mb": 0.001},
}


def on_two_ranks(name):
    """The options that serve Qwen3 with a class of deferred_sums.py."""
    return {"tensor_parallel_size": 2, "model_class_overrides": {"Qwen3ForCausalLM": f"deferred_sums:{name}"}}


def transformers_pass(folder, token_ids, edits):
    """The logprobs, and {(hook, layer): rows} at the places where the torch backend captures, under plain hooks."""
    model, found = load.__wrapped__(folder), {}

    def visit(site, value):
        rows = (value[0] if isinstance(value, tuple) else value).flatten(0, -2)
        for edit in (edit for edit in edits if edit.site == site):
            vector, own = torch.tensor(edit.change.array.values), rows[edit.window.start :]
            is_steer = edit.change.kind == "steer"
            own += edit.change.scale * vector if is_steer else -torch.outer(own @ vector, vector) / (vector @ vector)
        found[tuple(site)] = rows.numpy().copy()

    for site, point in named_points(model, find_layers(model, model.config.num_hidden_layers)):
        if site.hook in HOOKS and point.argument is not None:
            point.module.register_forward_pre_hook(lambda _, inputs, s=site, p=point: visit(s, inputs[p.argument]))
        elif site.hook in HOOKS:
            point.module.register_forward_hook(lambda _, __, output, s=site: visit(s, output))
    with torch.no_grad():
        return model(torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(1).numpy(), found


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two versions of each family."""
    return {
        name: [tiny_model(tmp_path_factory.mktemp(name), name, seed, **own) for seed in (0, 1)]
        for name, (own, _) in MODELS.items()
    }


@pytest.fixture(scope="module")
def outcomes(models, tmp_path_factory):
    def case(family, **fields):
        first, second = models[family]
        return {"model": first, "update": second, "prompt": PROMPT, "kv_cache_mb": 1, "max_step_tokens": 12, **fields}

    cases = {
        **{name: case(name) for name in models},
        "compiled": case("qwen3_moe", variables=COMPILED | {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))}),
        **{name: case("qwen3", backend_options=on_two_ranks(name)) for name in ("Declared", "Hidden")},
        **{refusal: case("qwen3", **fields) for refusal, fields in REFUSED.items()},
    }
    file, script = tmp_path_factory.mktemp("outcomes") / "pickle", Path(__file__).with_name("start_many.py")
    subprocess.run([program("vllm", "python"), script, json.dumps(cases), file], env=environment("vllm"), check=True)
    return pickle.loads(file.read_bytes())


@pytest.mark.parametrize(
    ("case", "family", "hooks"),
    [
        *((name, name, hooks) for name, (_, hooks) in MODELS.items()),
        ("compiled", "qwen3_moe", HOOKS),
        ("Declared", "qwen3", HOOKS),
        ("Hidden", "qwen3", ["final_ln"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_logprobs_and_every_hook_equal_a_solo_pass_also_with_an_update_and_edits(outcomes, models, case, family, hooks):
    assert isinstance(outcomes[case], list), outcomes[case]
    for outcome, model in zip(outcomes[case], models[family], strict=True):
        tokens = outcome["tokens"]
        logprobs, expected = transformers_pass(model, PROMPT + tokens[:-1], outcome["edits"])
        assert_logprobs(logprobs[len(PROMPT) - 1 :], tokens, outcome["logprobs"])
        assert {site for site in expected if site[0] in hooks} <= outcome["rows"].keys()
        for site, values in outcome["rows"].items():
            assert_same(values, expected[site], site)
        if family == "qwen3_moe" and not outcome["edits"]:
            assert np.array_equal(np.concatenate(outcome["experts"]), routed_experts(model, PROMPT + tokens[:-1]))
    assert {*outcome["edit_sites"]} == outcome["rows"].keys()


@pytest.mark.parametrize("refusal", REFUSED)
def test_a_bad_setting_is_refused_in_one_line_that_names_it(outcomes, refusal):
    assert re.fullmatch(f".*{refusal}.*", outcomes[refusal])
