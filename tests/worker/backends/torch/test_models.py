"""A model is served correctly, or refused at start with one line."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig
from transformers.cache_utils import DynamicLayer
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from rolltap.router.model.hf_config import describe_model
from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.torch.build import build_decode_loop
from rolltap.worker.backends.torch.runners.cache_runner import CacheRunner
from rolltap.worker.config import WorkerConfig
from tests.support.models import EOS, tiny_model
from tests.worker.families import FAMILIES
from tests.worker.harness import PAGE_MB, Bench, prompt, submission

LONGROPE = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "original_max_position_embeddings": 64}


def refusal(model, **settings):
    with pytest.raises(StartupError) as raised:
        build_decode_loop(WorkerConfig(str(model), **{"device": "cpu", **settings}), None)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def run_uneven(bench):
    """Requests that overlap, one of which arrives late."""
    requests = [bench.submit(submission(prompt(length), n=2, k=8, layers=[], max_tokens=6)) for length in (1, 37)]
    bench.step()
    requests.append(bench.submit(submission(prompt(20), k=8, max_tokens=3)))
    requests.append(bench.submit(submission(prompt(11), k=8, scored=prompt(24))))
    bench.finish()
    for request in requests:
        bench.check(request)


def cache_bytes(memory):
    """What the held and idle caches of a model with plain or sliding attention really take."""
    pasts = [*memory.pasts.values(), *(idle.past for idle in memory._idle.values())]
    layers = [layer for past in pasts if past.cache for layer in past.cache.layers]
    return sum(each.untyped_storage().nbytes() for layer in layers for each in (layer.keys, layer.values))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("gemma"), "gemma2", **FAMILIES["gemma2"])


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "qwen3", "qwen3_moe", "granitemoe", "gemma"])
def test_packed_models_equal_a_solo_pass(tmp_path, device, family):
    bench = Bench(tiny_model(tmp_path, family, **FAMILIES[family]), device, max_step_tokens=16)
    assert not isinstance(bench.engine._runner, CacheRunner)
    run_uneven(bench)


@pytest.mark.parametrize(
    "family", ["mistral", "gemma2", "gpt_oss", "lfm2", "qwen3_next", "mamba", "deepseek_v32", "glm_moe_dsa", "bloom"]
)
def test_models_on_their_own_cache_equal_a_solo_pass(tmp_path, device, family):
    bench = Bench(tiny_model(tmp_path, family, **FAMILIES[family]), device, max_step_tokens=16)
    assert isinstance(bench.engine._runner, CacheRunner)
    run_uneven(bench)


@pytest.mark.parametrize(
    ("family", "rope", "context"),
    [("llama", {"rope_type": "dynamic", "factor": 2.0}, 96), ("phi3", {"rope_type": "longrope", **LONGROPE}, 64)],
)
def test_the_context_ends_before_a_rope_changes(tmp_path, device, family, rope, context):
    sizes = {"max_position_embeddings": 96} | ({"original_max_position_embeddings": 64} if family == "phi3" else {})
    bench = Bench(tiny_model(tmp_path, family, rope_parameters=rope, **sizes), device, max_step_tokens=32)
    assert bench.engine.description.model.context_length == context
    request = bench.submit(submission(prompt(context - 4), max_tokens=4))
    bench.finish()
    bench.check(request)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 4.0}


def by_layer_type(full):
    rope = {"sliding_attention": {"rope_type": "default"}, "full_attention": full}
    return {name: {"rope_theta": 1e4, **each} for name, each in rope.items()}


@pytest.mark.parametrize(
    ("family", "rope", "stated", "context"),
    [
        ("llama", YARN, 64, 256),
        ("llama", YARN, 80, 256),
        ("llama", YARN, 256, 256),
        ("llama", {"rope_type": "yarn", "factor": 4.0}, 64, 256),
        ("llama", LINEAR, 64, 256),
        ("llama", LLAMA3, 128, 128),
        ("olmo3", by_layer_type(YARN), 64, 256),
        ("gemma3_text", by_layer_type(LINEAR), 64, 64),
    ],
)
def test_rope_scaling_lengthens_the_context_once(tmp_path, device, family, rope, stated, context):
    layers = {"layer_types": [*rope, "full_attention"], "sliding_window": 16} if family != "llama" else {}
    model = tiny_model(tmp_path, family, rope_parameters=dict(rope), max_position_embeddings=stated, **layers)
    bench = Bench(model, device, pages=None)
    assert bench.engine.description.model.context_length == describe_model(model).model.context_length == context
    request = bench.submit(submission(prompt(context - 4)))
    bench.finish()
    assert len(bench.of(request)[0].tokens) == 4
    bench.check(request)


def test_own_caches_are_shared_by_samples_and_later_turns(gemma, device, dtype):
    bench = Bench(gemma, device, dtype)
    request = bench.submit(submission(prompt(40), n=3, max_tokens=4))
    bench.finish()
    assert bench.step_tokens == [40] + [1] * 9
    turn = bench.submit(submission(prompt(40) + bench.of(request)[1].tokens + prompt(5), max_tokens=2))
    bench.finish()
    assert turn.cached_tokens == 43
    bench.check(request)
    bench.check(turn)


def test_own_caches_stay_within_the_budget_through_waiting_and_preemption(gemma, device):
    bench = Bench(gemma, device, pages=6)
    assert bench.engine.description.model.context_length <= 6 * 16
    requests = [bench.submit(submission(prompt(14, seed), n=2, layers=[], max_tokens=30)) for seed in range(3)]
    while not bench.engine.idle:
        bench.step()
        assert cache_bytes(bench.scheduler.memory) <= 6.5 * PAGE_MB * 2**20
    assert sum(bench.step_tokens) > 3 * (14 + 2 * 29)  # some were recomputed
    for request in requests:
        bench.check(request)


def test_a_cache_that_forgets_when_given_several_tokens_gets_one_at_a_time(gemma, device, monkeypatch):
    update = DynamicLayer.update

    def forgetful(self, keys, values, *args, **options):
        if keys.shape[-2] > 1 and self.is_initialized:
            self.values = torch.zeros_like(self.values)
        return update(self, keys, values, *args, **options)

    monkeypatch.setattr(DynamicLayer, "update", forgetful)
    bench = Bench(gemma, device, max_step_tokens=16)
    request = bench.submit(submission(prompt(20), layers=[], max_tokens=2))
    bench.finish()
    assert bench.step_tokens == [16] + [1] * 5
    bench.check(request)


def test_a_model_that_ignores_position_ids_fails_both_trials(tiny_llama, device, dtype, monkeypatch):
    rotate = LlamaRotaryEmbedding.forward

    def by_place_in_batch(self, hidden, position_ids):
        return rotate(self, hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])

    monkeypatch.setattr(LlamaRotaryEmbedding, "forward", by_place_in_batch)
    assert "continues from its cache" in refusal(tiny_llama, device=device, dtype=dtype)


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    assert "cannot serve" in refusal(tiny_model(tmp_path, "bert"))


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
