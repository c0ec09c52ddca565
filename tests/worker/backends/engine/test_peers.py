"""The torch backend's store and the engines' take each other's weights, and each form of a model's tensors."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from rolltap.client import InvalidRequestError
from rolltap.v1.fleet_pb2 import WeightsSource
from rolltap.worker.backends.engine.weights.files import Checkpoint
from rolltap.worker.backends.engine.weights.store import EngineWeights
from rolltap.worker.backends.shared.weight_streams import write_stream
from rolltap.worker.backends.torch.model import load_model
from rolltap.worker.backends.torch.weights.store import ModelWeights
from rolltap.worker.config import WorkerConfig
from tests.support import reference
from tests.support.models import SMALL, tiny_model
from tests.worker.families import FAMILIES

EXPERT = "model.layers.0.mlp.experts.3.up_proj.weight"


class TorchStore:
    def __init__(self, folder):
        self.model = load_model(folder, "cpu", "float32")
        self.store = ModelWeights(self.model, None)

    def assert_holds(self, folder):
        torch.testing.assert_close(self.model.state_dict(), reference.load(folder).state_dict(), rtol=0, atol=0)


class EngineStore:
    """Its engine only reads the folders that it is given."""

    def __init__(self, folder, scratch):
        def load_weights(given):
            self.loaded = dict(Checkpoint(given).tensors())

        engine = SimpleNamespace(update_refusal=None, dtype=torch.float32, load_weights=load_weights)
        self.store = EngineWeights(engine, WorkerConfig(folder), AutoConfig.from_pretrained(folder), scratch, None)

    def assert_holds(self, folder):
        """A vision tower's tensors are left out, since no token depends on them."""
        loaded, expected = (
            {name: value for name, value in each.items() if ".visual." not in name}
            for each in (self.loaded, saved(folder))
        )
        torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


def update(side, weights, **source):
    if isinstance(weights, str):
        source, weights = {"folder": weights}, None
    elif isinstance(weights, dict):
        weights = write_stream((name, value.detach()) for name, value in weights.items())
    asyncio.run(side.store.stage(WeightsSource(**source), weights)).swap_in(keep_old=False)


def saved(folder):
    return load_file(Path(folder, "model.safetensors"))


def two_models(folder, family, **settings):
    return [tiny_model(folder / str(seed), family, seed, **FAMILIES.get(family, {}) | settings) for seed in (0, 1)]


def assert_copy_both_ways(old, new, scratch):
    ours, engine = TorchStore(old), EngineStore(new, scratch)
    update(ours, engine.store.stream())
    ours.assert_holds(new)
    update(engine, TorchStore(old).store.stream())
    engine.assert_holds(old)


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe", "mixtral", "gpt_oss", "granitemoe", "deepseek_v32"])
def test_peers_of_different_backends_copy_from_each_other(tmp_path, family):
    assert_copy_both_ways(*two_models(tmp_path, family), tmp_path)


def test_an_engine_whose_checkpoint_is_fused_takes_a_tensor_for_each_expert(tmp_path):
    old, new = two_models(tmp_path, "qwen3_moe")
    for folder, name in ((old, "old"), (new, "new")):
        reference.load(folder).save_pretrained(tmp_path / name, save_original_format=False)
    engine = EngineStore(str(tmp_path / "old"), tmp_path)
    update(engine, saved(new))
    engine.assert_holds(tmp_path / "new")
    assert EXPERT in saved(new) and EXPERT not in engine.loaded


def test_bad_tensors_for_an_expert_are_refused_by_name(tmp_path):
    old, new = two_models(tmp_path, "qwen3_moe")
    ours, state = TorchStore(old), saved(new)
    for tensors, problem in [
        ({**state, EXPERT: torch.ones(3, 3)}, f"'{EXPERT}' has the shape"),
        ({**state, EXPERT: state[EXPERT].int()}, f"'{EXPERT}' is torch.int32"),
        ({**state, f"module.{EXPERT}": state[EXPERT]}, f"'{EXPERT}' is given twice"),
        ({**state, EXPERT.replace("3", "9"): state[EXPERT]}, "no tensor .*experts.9"),
        ({**state, **reference.load(new).state_dict()}, "is given twice"),
    ]:
        with pytest.raises(InvalidRequestError, match=problem):
            update(ours, tensors)
    ours.assert_holds(old)


def test_buffers_keep_their_values_only_if_the_update_says_so(tmp_path):
    old, new = two_models(tmp_path, "deepseek_v32")
    parameters = dict(reference.load(new).named_parameters())
    for side in (TorchStore(old), EngineStore(old, tmp_path)):
        with pytest.raises(InvalidRequestError, match=r"e_score_correction_bias.* is missing"):
            update(side, parameters)
        with pytest.raises(InvalidRequestError, match="is missing"):
            update(side, dict(list(parameters.items())[1:]), keep_buffers=True)
        update(side, parameters, keep_buffers=True)
        side.assert_holds(new)


def wrapping_model(folder, family, seed):
    """A model for images and text, around a language model of the type `family`_text."""
    text = {name: value for name, value in FAMILIES["qwen3_next"].items() if "moe" in family or "expert" not in name}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, text_config=SMALL | text, vision_config=vision | {"patch_size": 2})
    (model := AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    return str(folder), model


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)])
def test_a_model_whose_class_wraps_the_served_one(tmp_path, family):
    (old, _), (new, wrapper) = (wrapping_model(tmp_path / str(seed), family, seed) for seed in (0, 1))
    (text_only := reference.load(new)).save_pretrained(tmp_path / "text", save_original_format=False)
    assert any(".visual." in name for name in wrapper.state_dict())
    for side in (TorchStore(old), EngineStore(old, tmp_path)):
        for weights in (new, wrapper.state_dict(), saved(new), text_only.state_dict(), str(tmp_path / "text")):
            update(side, weights)
            side.assert_holds(new)
            update(side, old)
            side.assert_holds(old)
    assert_copy_both_ways(old, new, tmp_path)
