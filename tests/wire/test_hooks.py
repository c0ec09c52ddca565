"""What a Capture means, from a user's words to its series and positions."""

import math

import numpy as np
import pytest

from rolltap._wire import hooks
from rolltap._wire.hooks import Site
from rolltap.client import Capture, InvalidRequestError
from rolltap.client._capture import capture_message
from rolltap.v1 import generation_pb2, tensor_pb2

AVAILABLE = {
    "embed": [],
    "token_ids": [],
    "resid_post": [0, 1, 2],
    "attn_pattern": [1],
    "router_experts": [0, 2],
    "model.layers.*.mlp": [0, 1, 2],
    "model.layers.*.ffn.0": [0, 1],
    "model.heads.1": [],
}


def message(names=("resid_post",), layers=None, **options):
    checked = capture_message(Capture(names, layers, **options))
    hooks.check(checked)
    return checked


@pytest.mark.parametrize(
    ("layers", "numbers"),
    [
        (None, []),
        ([3, 0], [3, 0]),
        ([0, range(4, 7)], [0, 4, 5, 6]),
        (range(0, 6, 2), [0, 2, 4]),
        (np.arange(2), [0, 1]),
        ("5", [5]),
        (" 0, 4 - 6", [0, 4, 5, 6]),
    ],
)
def test_layers(layers, numbers):
    assert message(layers=layers).layers == numbers


@pytest.mark.parametrize(
    ("field", "options"),
    [
        *[("hooks", {"names": names}) for names in ([], [3], None, ["q"] * (hooks.MAX_HOOKS + 1))],
        *[("layers", {"layers": each}) for each in ([], "", "7-4", "1,,2", "-1", "a", [1.5], [range(0)], 3, [2**31])],
        ("layers", {"layers": [0] * 4096 + [1]}),
        *[("tokens", {"tokens": each}) for each in ("all", range(0, 8, 2), range(-1, 4), (0, 4), [1], range(2**32))],
        *[("end", {"tokens": each}) for each in (range(0), range(5, 5), range(5, 2))],
        *[("fraction", {"fraction": each}) for each in (0, -0.5, 1.01, math.nan, "half")],
        *[("dtype", {"dtype": each}) for each in ("int8", "float64", "")],
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_names_its_field(field, options):
    with pytest.raises(InvalidRequestError) as raised:
        message(**options)
    assert raised.value.field == f"capture.{field}"


def test_only_a_capture_is_one():
    with pytest.raises(InvalidRequestError, match="must be a Capture, not dict"):
        capture_message({"hooks": ["q"]})


def test_a_message_from_another_client_is_checked_too():
    with pytest.raises(InvalidRequestError, match="one of float32, float16, bfloat16"):
        hooks.check(generation_pb2.Capture(hooks=["q"], dtype=tensor_pb2.DATA_TYPE_INT32))


def test_unset_options_stay_unset_and_one_name_is_not_spelled_out():
    assert message("resid_post") == generation_pb2.Capture(hooks=["resid_post"])


@pytest.mark.parametrize("dtype", ["bfloat16", "torch.bfloat16"])
def test_dtype(dtype):
    assert message(dtype=dtype).dtype == tensor_pb2.DATA_TYPE_BFLOAT16


@pytest.mark.parametrize(
    ("name", "site"),
    [
        *[(f"blocks.11.hook_{name}", (name, 11)) for name in ("resid_pre", "resid_mid", "attn_out", "mlp_out")],
        ("blocks.4.hook_in", ("resid_pre", 4)),
        ("blocks.4.hook_out", ("resid_post", 4)),
        ("blocks.4.hook_mlp_in", ("ln2_in", 4)),
        ("blocks.4.mlp.hook_in", ("mlp_in", 4)),
        ("mlp_in", ("mlp_in", None)),
        ("blocks.4.hook_attn_in", None),
        *[(f"blocks.0.attn.hook_{name}", (name, 0)) for name in ("q", "k", "v", "z", "attn_scores")],
        ("blocks.4.attn.hook_pattern", ("attn_pattern", 4)),
        ("blocks.4.mlp.hook_post", ("mlp_post", 4)),
        ("blocks.4.mlp.hook_expert_indices", ("router_experts", 4)),
        ("blocks.4.ln2.hook_normalized", ("ln2_normalized", 4)),
        ("ln_final.hook_normalized", ("final_ln_normalized", None)),
        ("hook_resid_post", ("resid_post", None)),
        ("hook_tokens", ("token_ids", None)),
        *[(name, None) for name in ("", "blocks.4.", "blocks.4.attn.hook_rot_q", "hook_pos_embed", "Q", "q\n")],
    ],
)
def test_transformer_lens_spellings(name, site):
    assert hooks.resolve(name, [each for each in hooks.NAMES if not each.endswith("_scaled")]) == site


@pytest.mark.parametrize(
    ("names", "layers", "sites"),
    [
        (["router_experts", "attn_pattern"], None, [("attn_pattern", 1), ("router_experts", 0), ("router_experts", 2)]),
        (["resid_post", "embed", "hook_resid_post"], [2, 2], [("embed", None), ("resid_post", 2)]),
        (["blocks.1.hook_resid_post:norm", "resid_post"], [0], [("resid_post", 0), ("resid_post:norm", 1)]),
        (["model.layers.2.mlp", "model.layers.*.mlp"], [0], [("model.layers.*.mlp", 0), ("model.layers.*.mlp", 2)]),
        (["model.layers.1.ffn.0", "model.heads.1"], None, [("model.heads.1", None), ("model.layers.*.ffn.0", 1)]),
    ],
)
def test_sites(names, layers, sites):
    assert hooks.sites(message(names, layers), AVAILABLE) == tuple(sites)


@pytest.mark.parametrize(
    ("name", "layers", "problem"),
    [
        ("q", None, "no hook 'q'; it has token_ids, embed, attn_pattern, router_experts, resid_post, and the path"),
        ("x" * 256, None, "no hook 'x{256}';"),
        ("x" * 10_000, None, "at most 256 bytes"),
        ("resid_post:norm:norm", None, "no hook 'resid_post:norm'"),
        ("resid_post", [-1], r"no resid_post on layer -1, only on \[0, 1, 2\]"),
        ("attn_pattern", [0, 1], "no attn_pattern on layer 0"),
        ("blocks.3.hook_resid_post", None, "no resid_post on layer 3"),
        ("blocks.0.hook_embed", None, "no embed on layer 0"),
        *[(f"{name}:norm", None, f"{name} has no norm") for name in ("attn_pattern", "token_ids", "router_experts")],
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_the_model_lacks_is_refused(name, layers, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        hooks.sites(message([name], layers), AVAILABLE)


@pytest.mark.parametrize(
    ("tokens", "start", "end"),
    [
        (None, 0, 9),
        ("prompt", 0, 5),
        ("output", 5, 9),
        (range(2, 7), 2, 7),
        (range(7, 50), 7, 9),
        (range(20, 30), 9, 9),
    ],
    ids=str,
)
def test_the_series_of_a_prompt_of_five_with_nine_rows(tokens, start, end):
    sites = [Site("embed", None), Site("q", 0), Site("q", 2)]
    series = hooks.series(sites, hooks.window(message(tokens=tokens), 5), 9)
    assert [(s.hook, s.layers, s.start, s.end) for s in series] == [
        ("embed", [], start, end),
        ("q", [0, 2], start, end),
    ]


def test_a_window_narrows_the_prompt_or_the_output():
    for tokens, window in [("prompt", range(3, 5)), ("output", range(5, 8))]:
        capture = message(tokens=tokens)
        capture.start, capture.end = 3, 8
        assert hooks.window(capture, 5) == window


def test_a_larger_fraction_chooses_the_same_names_and_more():
    def chosen(fraction):
        capture = message(fraction=fraction)
        return {number for number in range(4000) if hooks.is_chosen(capture, f"r{number}")}

    assert chosen(0.1) < chosen(0.5) < chosen(1) == chosen(None) == set(range(4000))
    assert len(chosen(0.1)) == pytest.approx(400, abs=60)
    assert len(chosen(0.5)) == pytest.approx(2000, abs=100)
