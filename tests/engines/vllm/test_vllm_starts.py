"""The real vLLM's hooks on more model families and under torch.compile, and its refusals at start."""

import json
import pickle
import re
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from rolltap.tap._points import find_layers, named_points
from tests.engines.processes import environment, needs, program
from tests.support.activations import assert_same
from tests.support.models import tiny_model
from tests.support.reference import assert_logprobs, load, routed_experts, solo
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


def transformers_rows(folder, token_ids):
    """{(hook, layer): rows} of a plain transformers pass, at the places where the torch backend captures."""
    model, found = load.__wrapped__(folder), {}

    def keep(site, point, _module, inputs, output):
        value = output if point.argument is None else inputs[point.argument]
        found[site] = (value[0] if isinstance(value, tuple) else value)[0].numpy()

    for site, point in named_points(model, find_layers(model, model.config.num_hidden_layers)):
        if site.hook in HOOKS:
            point.module.register_forward_hook(partial(keep, tuple(site), point))
    with torch.no_grad():
        model(torch.tensor([token_ids]), use_cache=False)
    return found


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
def test_logprobs_and_every_offered_hook_equal_a_solo_pass_also_after_an_update(outcomes, models, case, family, hooks):
    assert isinstance(outcomes[case], list), outcomes[case]
    for outcome, model in zip(outcomes[case], models[family], strict=True):
        tokens = outcome["tokens"]
        assert_logprobs(solo(model, PROMPT, tokens).logprobs(), tokens, outcome["logprobs"])
        expected = transformers_rows(model, PROMPT + tokens[:-1])
        assert {site for site in expected if site[0] in hooks} <= outcome["rows"].keys()
        for site, values in outcome["rows"].items():
            assert_same(values, expected[site], site)
        if family == "qwen3_moe":
            assert np.array_equal(np.concatenate(outcome["experts"]), routed_experts(model, PROMPT + tokens[:-1]))


@pytest.mark.parametrize("refusal", REFUSED)
def test_a_bad_setting_is_refused_in_one_line_that_names_it(outcomes, refusal):
    assert re.fullmatch(f".*{refusal}.*", outcomes[refusal])
