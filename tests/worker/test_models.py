"""A model is served correctly, or refused at start with one line."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from rolltap.serving.startup import StartupError
from rolltap.worker.build import build_engine
from rolltap.worker.config import WorkerConfig
from tests.support.models import EOS, tiny_model
from tests.worker.harness import Bench, prompt, submission

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LONGROPE = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "original_max_position_embeddings": 64}


def refusal(model, **settings):
    with pytest.raises(StartupError) as raised:
        build_engine(WorkerConfig(str(model), **{"device": "cpu", **settings}), None)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 16}),
        ("qwen3_moe", EXPERTS),
        ("granitemoe", {"num_local_experts": 4}),
        ("gemma", {"head_dim": 8}),
        ("mistral", {"sliding_window": 8192}),
    ],
)
def test_other_architectures_equal_a_solo_pass(tmp_path, device, model_type, overrides):
    bench = Bench(tiny_model(tmp_path, model_type, **overrides), device, max_step_tokens=16)
    requests = [bench.submit(submission(prompt(length), n=2, k=8, layers=[], max_tokens=6)) for length in (1, 37)]
    bench.finish()
    for request in requests:
        bench.check(request)


@pytest.mark.parametrize(
    ("model_type", "overrides", "cause"),
    [
        ("mistral", {"sliding_window": 64}, "a sliding window of 64"),
        ("gemma2", {"head_dim": 8, "sliding_window": 8192}, "soft-capped"),
        ("gpt_oss", {"head_dim": 8, "sliding_window": 8192, "num_local_experts": 4}, "sinks"),
        ("lfm2", {"layer_types": ["conv", "full_attention", "conv"]}, "other than plain attention"),
        ("deepseek_v3", {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8}, "latent attention"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "depends on the sequence's length"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope", **LONGROPE}}, "depends on the sequence's length"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("xglm", {"ffn_dim": 16}, "AttentionInterface"),
    ],
)
def test_what_packing_would_get_wrong_is_refused(tmp_path, model_type, overrides, cause):
    assert cause in refusal(tiny_model(tmp_path, model_type, **overrides))


def test_a_model_that_ignores_position_ids_fails_the_trial(tiny_llama, device, dtype, monkeypatch):
    rotate = LlamaRotaryEmbedding.forward

    def by_place_in_batch(self, hidden, position_ids):
        return rotate(self, hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])

    monkeypatch.setattr(LlamaRotaryEmbedding, "forward", by_place_in_batch)
    assert "packed together" in refusal(tiny_llama, device=device, dtype=dtype)


def test_missing_weights_are_not_made_up(tmp_path):
    file = Path(tiny_model(tmp_path), "model.safetensors")
    save_file({name: value for name, value in load_file(file).items() if name != "lm_head.weight"}, tmp_path / "new")
    (tmp_path / "new").replace(file)
    assert "no weights for lm_head.weight" in refusal(tmp_path)


def test_pickled_weights_are_not_loaded(tmp_path):
    file = Path(tiny_model(tmp_path), "model.safetensors")
    torch.save(load_file(file), tmp_path / "pytorch_model.bin")
    file.unlink()
    assert "safetensors" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("settings", "flag"),
    [({"device": "cuda:99"}, "--device"), ({"dtype": "int8"}, "--dtype"), ({"kv_cache_mb": 0.001}, "--kv-cache-mb")],
)
def test_a_bad_setting_is_named(tiny_llama, settings, flag):
    assert flag in refusal(tiny_llama, **settings)


def test_defaults_come_from_the_device_and_only_end_tokens_from_the_generation_config(tmp_path, device):
    model = tiny_model(tmp_path, dtype="bfloat16")
    GenerationConfig(eos_token_id=[2, 1], do_sample=True, top_k=1, max_new_tokens=2).save_pretrained(tmp_path)
    bench = Bench(model, device, "auto", pages=None)
    assert bench.module.dtype == (torch.float32 if device == "cpu" else torch.bfloat16)
    info = bench.engine.description.model
    assert (info.eos_token_ids, info.context_length) == ([EOS, 1, 2], 8192)
    first, second = bench.run(submission(prompt(4), n=2, max_tokens=9))
    assert len(first.tokens) == 9
    assert first.tokens != second.tokens
