"""Probes and edits on the hooks that only the torch backend has, and on models of other shapes."""

import gc
import weakref

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

from rolltap._wire.hooks import NAMES
from rolltap.client import Ablate, Capture, Readout, Steer
from rolltap.tap._edit_hooks import edited
from rolltap.tap._row_hooks import RowHooks
from rolltap.worker.backends.torch import build
from rolltap.worker.backends.torch.runners.cache_runner import CacheRunner
from tests.support import reference
from tests.support.activations import MODELS, assert_same, hooked_model, solo_activations
from tests.support.edited_passes import edited_pass, vector
from tests.support.models import tiny_model
from tests.worker.families import FAMILIES
from tests.worker.harness import Bench, assert_edited, prompt, submission

SCALED = {"embedding_multiplier": 3.0, "residual_multiplier": 0.25}
STEER = Steer("resid_post", 0, vector=vector(32), scale=3, start=4)


def last_sites(hooks):
    """Each named hook on its last layer, with its width."""
    return [(hook.name, max(hook.layers, default=None), hook.width) for hook in hooks if hook.name in NAMES]


def captured(bench, message):
    return bench.sink.read(0, message.rollouts[0].request_id)


@pytest.mark.parametrize("family", MODELS)
def test_a_probe_reads_every_hook_that_has_a_row(tmp_path, family):
    bench = Bench(hooked_model(tmp_path, family))
    sites = last_sites(bench.engine.description.capabilities.probe_hooks)
    probes = [Readout(hook, hook, layer, weight=vector(width) / width) for hook, layer, width in sites]
    [result] = bench.run(submission(prompt(9), readouts=probes, max_tokens=3))
    solo = solo_activations(bench.model, prompt(9) + result.tokens[:-1])
    rowless = {"token_ids", "router_experts", "attn_scores", "attn_pattern"}
    assert {probe.hook for probe in probes} == {hook for hook, _ in solo if hook in NAMES} - rowless
    for probe in probes:
        expected = solo[probe.hook, probe.layer][8:].reshape(3, -1) @ probe.weight
        assert_same(result[f"readout/{probe.name}"], expected, probe.hook)


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe", "granite", "olmo2", "gemma2", "bloom", "gpt_neox"])
def test_every_edit_hook_changes_its_own_rows_and_the_output(tmp_path, family):
    bench = Bench(tiny_model(tmp_path, family, **SCALED if family == "granite" else FAMILIES.get(family, {})))
    sites = last_sites(bench.engine.description.capabilities.edit_hooks)
    names = {hook for hook, *_ in sites}
    assert names >= {"embed", "resid_pre", "attn_out", "z", "mlp_out", "resid_post", "final_ln"}
    assert not names & {"router_logits", "ln1_normalized", "final_logits"}

    def scoring(hooks, edits=()):
        return submission(prompt(3), scored=prompt(3, 1), capture=Capture(hooks), edits=edits)

    plain, requests = scoring([*names]), []
    for hook, layer, width in sites:
        steer = Steer(hook, layer, vector=vector(width), scale=2, start=1, end=4)
        requests.append((steer, bench.submit(message := scoring([hook, "resid_post", "mlp_out"], [steer])), message))
    [unedited] = bench.run(plain)
    for steer, request, message in requests:
        site, rows = (steer.hook, steer.layer), captured(bench, message)
        expected = captured(bench, plain)[site].copy()
        expected[1:4] += 2 * steer.vector.reshape(expected.shape[1:])
        assert_same(rows[site], expected, site)
        assert np.abs(bench.of(request)[0]["logprobs"] - unedited["logprobs"]).max() > 1e-3, site
        if steer.hook == "resid_mid":  # the residual stream has the edit, and not only the MLP's input
            factor = SCALED["residual_multiplier"] if family == "granite" else 1
            assert_same(rows["resid_post", 2], expected + factor * rows["mlp_out", 2], family)


def test_other_spellings_and_module_paths(make_bench):
    bench, weight = make_bench(), vector(32)
    message = submission(
        prompt(6),
        edits=[Ablate("blocks.0.hook_attn_out"), Steer("model.layers.1.mlp.down_proj", vector=weight)],
        readouts=[Readout("p", "model.layers.*", 1, weight=weight)],
        max_tokens=3,
    )
    [result] = bench.run(message)
    edits = [Ablate("attn_out", 0), Steer("mlp_out", 1, vector=weight)]
    solo = edited_pass(bench.model, prompt(6), result.tokens, edits)
    reference.assert_logprobs(solo.logprobs(), result["token_ids"], result["logprobs"])
    assert_same(result["readout/p"], solo.readout(Readout("p", "resid_post", 1, weight=weight)), tolerance=2e-3)


@pytest.mark.parametrize("family", ["gemma2", "mamba"])
def test_the_cache_runner(tmp_path, device, family):
    bench = Bench(tiny_model(tmp_path, family, **FAMILIES[family]), device, pages=None, max_step_tokens=7)
    assert isinstance(bench.engine._runner, CacheRunner)
    readouts = ["entropy", Readout("p", "resid_post", 1, weight=vector(2, 32))]
    for options in ({"n": 2, "max_tokens": 3}, {"scored": prompt(12)}):
        for edits in ([STEER], []):
            message = submission(prompt(10), edits=edits, readouts=readouts, **options)
            for result in bench.run(message):
                assert_edited(bench.model, message, result)


def test_half_precision_probes_in_float32(make_bench):
    bench, probe = make_bench(dtype="bfloat16"), Readout("p", "resid_post", 0, weight=vector(32))
    message = submission(prompt(5), edits=[STEER], readouts=[probe], layers=[0], max_tokens=4)
    [result] = bench.run(message)
    rows = captured(bench, message)["resid_post", 0]
    assert rows.dtype.name == "bfloat16"
    assert_same(result["readout/p"], rows[4:].astype(np.float32) @ probe.weight)


def test_a_width_that_differs_between_layers_is_checked_for_its_layer(tiny_llama, monkeypatch):
    model = reference.load.__wrapped__(tiny_llama)
    model.set_attn_implementation("sdpa")
    model.model.layers[1].mlp = LlamaMLP(LlamaConfig(hidden_size=32, intermediate_size=16))
    monkeypatch.setattr(build, "load_model", lambda *_: model)
    bench = Bench(tiny_llama)
    wrong, right = (
        bench.submit(submission(prompt(4), edits=[Steer("mlp_post", 1, vector=vector(width))], max_tokens=2))
        for width in (64, 16)
    )
    bench.finish()
    assert "has 16 values" in str(bench.of(wrong)[0].failure)
    assert len(bench.of(right)[0].tokens) == 2


def test_arrays_are_freed_without_a_collection_and_plain_requests_get_no_hooks(make_bench):
    bench = make_bench()
    gc.disable()
    try:
        request = bench.submit(submission(prompt(5), n=2, edits=[STEER], max_tokens=3))
        array = weakref.ref(request.edits[0].change.array)
        bench.finish()
        assert array() is None
    finally:
        gc.enable()
    layer, counts = bench.module.model.layers[0], []
    layer.mlp.register_forward_hook(lambda *_: counts.append(len(layer._forward_hooks)))
    before = len(layer._forward_hooks)
    bench.run(submission(prompt(5), max_tokens=2))
    assert counts == [before] * 2


def test_a_plain_pass_under_a_records_edits(tiny_llama):
    model, edits = reference.load.__wrapped__(tiny_llama), [STEER, Ablate("attn_out", 1, tokens="output")]
    ids = torch.tensor([prompt(9), prompt(9, 1)])
    with edited(RowHooks(model), submission([1], edits=edits).edits, 6, ids.shape), torch.no_grad():
        logits = model(input_ids=ids).logits
    for row, own in zip(ids.tolist(), logits, strict=True):
        assert_same(own[5:].numpy(), edited_pass(tiny_llama, row[:6], [*row[6:], 0], edits).logits)
