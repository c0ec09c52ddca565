"""A TransformerLens name gives the tensor that TransformerLens has under that name, in a capture and in a read."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from rolltap.client import Capture, InvalidRequestError, NotFoundError, TelemetryClient
from rolltap.tap import tap
from tests.support.activations import assert_same, hooked_model, solo_activations
from tests.support.models import tiny_model

TOKENS = [11, 12, 13, 14, 15]


@pytest.fixture(scope="module")
def store(telemetry):
    with TelemetryClient(telemetry) as client:
        yield client


@pytest.fixture
def stored(telemetry, store):
    """Captures the names in one pass. Returns a function that reads a name."""

    def run(model, names):
        with tap(model, telemetry, Capture(names)) as taken:
            model(torch.tensor([TOKENS]))
        return lambda name: store.read(taken.request_ids[0], name)

    return run


def family(folder, model_type, **settings):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(folder, model_type, **settings)).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def normalized(rows, centred, epsilon):
    rows = rows - rows.mean(1, keepdims=True) if centred else rows
    return rows / ((rows**2).mean(1, keepdims=True) + epsilon) ** 0.5


@pytest.mark.parametrize(("name", "centred", "epsilon"), [("llama", False, 1e-6), ("gpt2", True, 1e-5)])
def test_names_around_the_norms_and_the_blocks(tmp_path, stored, name, centred, epsilon):
    folder = hooked_model(tmp_path, name)
    solo = solo_activations(folder, TOKENS)
    expected = {
        "blocks.1.hook_in": solo["resid_pre", 1],
        "blocks.1.ln1.hook_in": solo["resid_pre", 1],
        "blocks.1.ln1.hook_normalized": normalized(solo["resid_pre", 1], centred, epsilon),
        "blocks.1.ln1.hook_out": solo["ln1", 1],
        "blocks.1.attn.hook_in": solo["ln1", 1],
        "blocks.1.attn.k.hook_out": solo["k", 1],
        "blocks.1.attn.hook_out": solo["attn_out", 1],
        "blocks.1.hook_mlp_in": solo["resid_mid", 1],
        "blocks.1.ln2.hook_normalized": normalized(solo["resid_mid", 1], centred, epsilon),
        "blocks.1.mlp.hook_in": solo["ln2", 1],
        "blocks.1.mlp.hook_out": solo["mlp_out", 1],
        "blocks.1.hook_out": solo["resid_post", 1],
        "ln_final.hook_normalized": normalized(solo["resid_post", 2], centred, epsilon),
        "ln_final.hook_out": solo["final_ln", None],
    }
    read = stored(AutoModelForCausalLM.from_pretrained(folder), [*expected])
    for spelling, values in expected.items():
        assert_same(read(spelling), values, spelling)


def test_a_read_never_gives_another_tensor_of_a_similar_name(tmp_path, stored):
    """The first release stored these three hooks for the three names."""
    folder = hooked_model(tmp_path, "llama")
    model = AutoModelForCausalLM.from_pretrained(folder)
    read = stored(model, ["mlp_in", "ln1", "final_ln"])
    for name in ("blocks.1.hook_mlp_in", "blocks.1.ln1.hook_normalized", "ln_final.hook_normalized"):
        with pytest.raises(NotFoundError):
            read(name)
    read = stored(model, ["mlp_in", "resid_mid"])
    assert_same(read("blocks.1.hook_mlp_in"), solo_activations(folder, TOKENS)["resid_mid", 1])


@pytest.mark.parametrize("model_type", ["gpt_neox", "phi"])
def test_the_mlp_of_a_parallel_block_takes_the_layers_input(tmp_path, stored, model_type):
    model = family(tmp_path, model_type)
    layer_input = model(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states[1][0]
    assert_same(stored(model, ["blocks.1.hook_mlp_in"])("blocks.1.hook_mlp_in"), layer_input.numpy())


def test_a_block_with_norms_after_it_and_weights_that_count_from_one(tmp_path, stored):
    model = family(tmp_path, "gemma2", head_dim=8)
    names = [f"blocks.1.{name}" for name in ("hook_mlp_in", "ln2.hook_normalized", "mlp.hook_out", "hook_mlp_out")]
    mlp_in, before_weight, raw, added = map(stored(model, names), names)
    layer = model.model.layers[1]
    assert_same(before_weight, normalized(mlp_in, False, 1e-6))
    assert_same(raw, layer.mlp(layer.pre_feedforward_layernorm(torch.from_numpy(mlp_in))).numpy())
    assert_same(added, layer.post_feedforward_layernorm(torch.from_numpy(raw)).numpy())


def test_a_norm_that_the_block_lacks_is_refused(tmp_path, stored):
    with pytest.raises(InvalidRequestError, match="no hook"):
        stored(family(tmp_path, "olmo2"), ["blocks.1.ln1.hook_normalized"])


@pytest.mark.parametrize(
    ("model_type", "settings"), [("granite", {"residual_multiplier": 0.3, "embedding_multiplier": 4.0}), ("bloom", {})]
)
def test_the_embedding_and_the_blocks_outputs_sum_to_the_residual_stream(tmp_path, stored, model_type, settings):
    model = family(tmp_path, model_type, **settings)
    names = ["hook_embed", "blocks.0.hook_attn_out", "blocks.0.hook_mlp_out"]
    first_output = model(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states[1][0]
    assert_same(sum(map(stored(model, names), names)), first_output.numpy())


def test_keys_include_their_multiplier(tmp_path, stored):
    mamba = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 4}
    model = family(tmp_path, "falcon_h1", key_multiplier=0.25, **mamba)
    names = ["blocks.0.attn.hook_k", "blocks.0.attn.k.hook_out"]
    keys, projected = map(stored(model, names), names)
    assert_same(keys, 0.25 * projected)
