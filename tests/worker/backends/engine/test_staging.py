"""A trainer's state_dict becomes the checkpoint that `save_pretrained` would write, which is what an engine loads."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from rolltap.client import InvalidRequestError
from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.engine.weights import files
from rolltap.worker.backends.engine.weights.files import Checkpoint, Spool
from rolltap.worker.backends.engine.weights.layout import Layout
from rolltap.worker.backends.engine.weights.staging import SpooledWeights
from rolltap.worker.backends.engine.weights.store import EngineWeights
from rolltap.worker.config import WorkerConfig
from tests.support import reference
from tests.worker.harness import HEAD, NORM, two_versions

EMBEDDINGS = "model.embed_tokens.weight"


def staged(model, tensors, parent, dtype=torch.float32):
    served, spool = Checkpoint(Path(model)), Spool(parent)
    layout = Layout(served.headers, AutoConfig.from_pretrained(model), False)
    staging = SpooledWeights(layout, served, dtype, spool, "part.tensor")
    for name, value in tensors.items():
        staging.add(name, value.clone())
    staging.check_whole()
    return dict(Checkpoint(spool.folder).tensors())


def saved(model):
    return load_file(Path(model, "model.safetensors"))


def rewrite(model, tensors):
    Path(model, "model.safetensors").unlink()
    save_file(tensors, Path(model, "model.safetensors"))


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe", "gpt_oss"])
def test_tied_and_fused_tensors_get_the_checkpoints_names(tmp_path_factory, tmp_path, monkeypatch, family):
    monkeypatch.setattr(files, "_SHARD_BYTES", 20_000)
    old, new = two_versions(tmp_path_factory, family, tie_word_embeddings=True)
    for given in (reference.load(new).state_dict(), saved(new)):
        torch.testing.assert_close(staged(old, given, tmp_path), saved(new), rtol=0, atol=0)


def test_a_checkpoint_without_the_prefix_and_with_a_tensor_that_transformers_skips(tmp_path_factory, tmp_path):
    old, new = two_versions(tmp_path_factory, "gpt2")
    extra = {"h.0.attn.bias": torch.ones(3)}
    first, second = (
        {name.removeprefix("transformer."): value for name, value in saved(each).items()} for each in (old, new)
    )
    rewrite(old, first | extra)
    torch.testing.assert_close(staged(old, reference.load(new).state_dict(), tmp_path), second | extra, rtol=0, atol=0)


def test_tied_tensors_may_come_under_either_name_and_must_agree(tmp_path_factory, tmp_path):
    old, new = two_versions(tmp_path_factory, "llama", tie_word_embeddings=True)
    state = reference.load(new).state_dict()
    head_only = {name: value for name, value in state.items() if name != EMBEDDINGS}
    assert torch.equal(staged(old, head_only, tmp_path)[EMBEDDINGS], state[HEAD])
    with pytest.raises(InvalidRequestError, match=f"'{HEAD}' differs from '{EMBEDDINGS}'"):
        staged(old, {**state, HEAD: state[HEAD] + 1}, tmp_path)


def test_values_are_rounded_no_further_than_the_engine_rounds_them(tmp_path_factory, tmp_path):
    old, new = two_versions(tmp_path_factory, "llama")
    rewrite(old, {name: value.bfloat16() for name, value in saved(old).items()})
    torch.testing.assert_close(staged(old, saved(new), tmp_path), saved(new), rtol=0, atol=0)
    assert {value.dtype for value in staged(old, saved(new), tmp_path, torch.bfloat16).values()} == {torch.bfloat16}
    with pytest.raises(InvalidRequestError, match=f"'{NORM}' has values that are NaN or infinite in torch.float16"):
        staged(old, {NORM: saved(new)[NORM] * 1e6}, tmp_path, torch.float16)


def test_a_quantized_tensor_must_keep_its_dtype(tmp_path_factory, tmp_path):
    old, new = two_versions(tmp_path_factory, "llama")
    quantized = saved(new) | {HEAD: saved(new)[HEAD].to(torch.float8_e4m3fn)}
    rewrite(old, quantized)
    assert staged(old, quantized, tmp_path)[HEAD].dtype == torch.float8_e4m3fn
    with pytest.raises(InvalidRequestError, match=f"'{HEAD}' is torch.float32, and the model's is torch.float8_e4m3fn"):
        staged(old, saved(new), tmp_path)


def test_a_file_that_is_overwritten_in_place_is_not_read(tmp_path):
    save_file({"a": torch.ones(4)}, file := tmp_path / "model.safetensors")
    checkpoint = Checkpoint(tmp_path)
    file.write_bytes(b"")
    with pytest.raises(InvalidRequestError, match="overwritten"):
        checkpoint.tensor("a")


@pytest.mark.parametrize("name", [NORM, HEAD, "model.layers.2.mlp.experts.3.up_proj.weight"])
def test_a_checkpoint_that_lacks_a_weight_is_refused_at_start(moe, tmp_path, name):
    model = shutil.copytree(moe[0], str(tmp_path / "model"))
    open_weights = partial(EngineWeights, None, WorkerConfig(model), AutoConfig.from_pretrained(model), tmp_path, None)
    open_weights().close()
    rewrite(model, {key: value for key, value in saved(model).items() if key != name})
    with pytest.raises(StartupError, match=f"has no weights for {name}"):
        open_weights()
