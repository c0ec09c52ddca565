"""The independent answer for every hook: each block's arithmetic, written out step by step with no hooks at all."""

import math
from functools import cache

import numpy as np
import torch

from tests.support import reference
from tests.support.models import tiny_model

# The model types that `solo_activations` knows. The mixture of experts has a plain MLP on layer 1.
MODELS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "llama": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [1]},
}
WITHOUT_NORM = {"token_ids", "attn_scores", "attn_pattern", "router_experts"}


def hooked_model(folder, model_type):
    """A tiny model whose norms and biases are random too, as ones and zeros would hide a hook on their wrong side."""
    model = reference.load.__wrapped__(tiny_model(folder, model_type, **MODELS[model_type]))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return str(folder)


def solo_activations(model_folder, token_ids):
    """{(hook, layer): array} with a row for each token. Attention is [heads, positions, positions]."""
    return dict(_solo_activations(str(model_folder), tuple(map(int, token_ids))))


def narrowed(hook, array, start, end):
    """The positions [start, end) of one of those arrays."""
    return array[:, start:end, start:end] if hook in ("attn_scores", "attn_pattern") else array[start:end]


def every_hook(model_folder):
    """The named hooks that the model must have, and their norms."""
    return sorted({hook for hook, _ in solo_activations(model_folder, [1])})


def assert_stored(store, request_id, model_folder, token_ids, hooks, layers=None, window=None):
    """Reads `hooks` on `layers` from a TelemetryClient, and compares them with a solo run of `token_ids`."""
    start, end = (window.start, window.stop) if window else (0, None)
    solo = solo_activations(model_folder, token_ids)
    sites = [(hook, layer) for hook, layer in solo if hook in hooks and (not layers or layer in (None, *layers))]
    assert {hook for hook, _ in sites} == set(hooks)
    for hook, layer in sites:
        stored = store.read(request_id, hook, layer, wait=60)
        assert_same(stored, narrowed(hook, solo[hook, layer], start, end), (hook, layer))


def assert_same(actual, expected, site=None, tolerance=reference.TOLERANCE):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), site
    tolerance = tolerance if expected.dtype.kind == "f" else 0
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance, err_msg=str(site))


@cache
@torch.no_grad()
def _solo_activations(folder, token_ids):
    model, ids = reference.load(folder), torch.tensor(token_ids)
    base, positions = model.base_model, torch.arange(len(ids))
    embed = model.get_input_embeddings()(ids)
    found = {("token_ids", None): ids.int(), ("embed", None): embed}
    if model.config.model_type == "gpt2":
        x, blocks, last_norm, run, extra = embed + base.wpe(positions), base.h, base.ln_f, _gpt2_block, None
    else:
        x, blocks, last_norm, run = embed, base.layers, base.norm, llama_block
        extra = [each[0, :, None] for each in base.rotary_emb(embed, positions[None])]
    for layer, block in enumerate(blocks):
        values = run(block, x, extra)
        norms = [module for name, module in block.named_children() if "ln_" in name or "norm" in name]
        values |= _around_norm("ln1", norms[0], x) | _around_norm("ln2", norms[1], values["resid_mid"])
        values |= {"attn_in": values["ln1"], "attn_raw": values["attn_out"], "mlp_raw": values["mlp_out"]}
        found.update({(hook, layer): value for hook, value in values.items()})
        x = values["resid_post"]
    found |= {(hook, None): value for hook, value in _around_norm("final_ln", last_norm, x).items()}
    found["final_ln", None] = last_norm(x)
    found["final_logits", None] = model.lm_head(found["final_ln", None])

    plain = model(ids[None], use_cache=False, output_attentions=True)
    assert_same(found["final_logits", None].numpy(), plain.logits[0].numpy())
    assert len(plain.attentions) == len(blocks)
    for layer, pattern in enumerate(plain.attentions):
        assert_same(found["attn_pattern", layer].numpy(), pattern[0].numpy())

    for (hook, layer), value in [*found.items()]:
        if hook not in WITHOUT_NORM:
            found[f"{hook}:norm", layer] = value.flatten(1).square().sum(1).sqrt()
    return {site: value.numpy() for site, value in found.items()}


def _around_norm(name, norm, x):
    """The norm's input, and its output with the weight and the bias taken out again."""
    return {f"{name}_in": x, f"{name}_normalized": (norm(x) - getattr(norm, "bias", 0)) / norm.weight}


def _gpt2_block(block, resid_pre, _):
    attention, mlp = block.attn, block.mlp
    ln1 = block.ln_1(resid_pre)
    q, k, v = (each.unflatten(1, (-1, attention.head_dim)) for each in attention.c_attn(ln1).chunk(3, 1))
    scale = attention.head_dim**-0.5 / (attention.layer_idx + 1 if attention.scale_attn_by_inverse_layer_idx else 1)
    values = {"resid_pre": resid_pre, "ln1": ln1, "q": q, "k": k, "v": v, **_attend(q, k, v, scale)}
    values["attn_out"] = attention.c_proj(values["z"].flatten(1))
    values["resid_mid"] = resid_pre + values["attn_out"]
    values["ln2"] = values["mlp_in"] = block.ln_2(values["resid_mid"])
    values["mlp_post"] = mlp.act(mlp.c_fc(values["mlp_in"]))
    values["mlp_out"] = mlp.c_proj(values["mlp_post"])
    return {**values, "resid_post": values["resid_mid"] + values["mlp_out"]}


def llama_block(block, resid_pre, rotation):
    attention, mlp = block.self_attn, block.mlp
    ln1 = block.input_layernorm(resid_pre)
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    q, k, v = (projection(ln1).unflatten(1, (-1, attention.head_dim)) for projection in projections)
    normed = (attention.q_norm(q), attention.k_norm(k)) if hasattr(attention, "q_norm") else (q, k)
    turned = [_rotate(each, *rotation) for each in normed]
    values = {"resid_pre": resid_pre, "ln1": ln1, "q": q, "k": k, "v": v}
    values |= _attend(*turned, v, attention.head_dim**-0.5)
    values["attn_out"] = attention.o_proj(values["z"].flatten(1))
    values["resid_mid"] = resid_pre + values["attn_out"]
    x = values["ln2"] = values["mlp_in"] = block.post_attention_layernorm(values["resid_mid"])
    values |= mlp_values(mlp, x)
    return {**values, "resid_post": values["resid_mid"] + values["mlp_out"]}


def mlp_values(mlp, x):
    if hasattr(mlp, "experts"):
        return _mixture(mlp, x)
    mlp_post = mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)
    return {"mlp_post": mlp_post, "mlp_out": mlp.down_proj(mlp_post)}


def _rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _attend(q, k, v, scale):
    """Takes [positions, heads, head size]. Neighbouring query heads share a key head."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    future = torch.ones(len(q), len(q), dtype=torch.bool).triu(1)
    scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(future, -math.inf)
    pattern = scores.softmax(2)
    return {"attn_scores": scores, "attn_pattern": pattern, "z": torch.einsum("hqk,khd->qhd", pattern, v)}


def _mixture(mlp, x):
    logits = x @ mlp.gate.weight.T
    weights, chosen = logits.softmax(1).topk(mlp.gate.top_k)
    if mlp.gate.norm_topk_prob:
        weights = weights / weights.sum(1, keepdim=True)
    gate, up = torch.einsum("tkoi,ti->tko", mlp.experts.gate_up_proj[chosen], x).chunk(2, -1)
    outputs = torch.einsum("tkoi,tki->tko", mlp.experts.down_proj[chosen], mlp.experts.act_fn(gate) * up)
    routing = {"router_logits": logits, "router_experts": chosen.int(), "router_weights": weights}
    return {**routing, "mlp_out": (weights[..., None] * outputs).sum(1)}
