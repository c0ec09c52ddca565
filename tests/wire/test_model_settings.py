import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rolltap._wire.model_settings import differences, forward_settings
from tests.support.models import SMALL

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def settings(config):
    return forward_settings(config.to_dict())


def logits(config):
    torch.manual_seed(0)
    weights = AutoModelForCausalLM.from_config(AutoConfig.for_model(config.model_type, **SMALL)).state_dict()
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.load_state_dict(weights)
    return model(torch.arange(3, 40)[None]).logits


@pytest.mark.parametrize(
    ("model_type", "change", "named"),
    [
        ("llama", {"rope_theta": 1e6}, "rope_parameters.rope_theta"),
        ("llama", {"rms_norm_eps": 1e-2}, "rms_norm_eps"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_scaling": YARN}, "rope_parameters.factor"),
        ("mistral", {"sliding_window": 8}, "sliding_window"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("llama", {"rope_theta": 10000}, None),
        ("llama", {"dtype": "bfloat16", "use_cache": False, "attention_dropout": 0.5, "pad_token_id": 1}, None),
        ("llama", {"max_position_embeddings": 512, "eos_token_id": [1, 2], "initializer_range": 1.0}, None),
        ("llama", {"trained_by": {"tool": "x"}, "unsloth_version": "1"}, None),
        ("gpt2", {"resid_pdrop": 0.0, "attn_pdrop": 0.3}, None),
    ],
)
def test_a_setting_is_named_if_and_only_if_it_changes_the_logits(model_type, change, named):
    first, second = (AutoConfig.for_model(model_type, **{**SMALL, **each}) for each in ({}, change))
    found = differences(settings(first), settings(second))
    assert named in found if named else not found
    assert torch.equal(logits(first), logits(second)) == (named is None)


def test_the_context_length_counts_where_it_scales_the_frequencies():
    first, second = (
        AutoConfig.for_model("llama", rope_scaling={"type": "dynamic", "factor": 2.0}, max_position_embeddings=length)
        for length in (16, 32)
    )
    assert differences(settings(first), settings(second)) == {"max_position_embeddings": ("16", "32")}


def test_a_composite_model_equals_its_language_model_and_its_settings_are_small():
    config = AutoConfig.for_model("gemma3")
    assert differences(settings(config), settings(config.text_config)) == {}
    assert len(json.dumps(settings(config))) < 1500

    changed = AutoConfig.for_model("gemma3")
    changed.text_config.layer_types[-1] = "full_attention"
    assert list(differences(settings(config), settings(changed))) == ["layer_types"]
