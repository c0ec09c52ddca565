"""The check that a folder of weights gets before a stock server loads it."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from rolltap.client import RolltapError
from rolltap.router.engines.http import folders
from tests.support.models import SMALL, SMOLLM2, some_weights
from tests.support.reference import load

EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.layers.2.norm.weight", "lm_head.weight"


def tensors(*names, **values):
    return {name: torch.ones(4, 2, dtype=torch.bfloat16) for name in names} | values


@pytest.fixture
def check(tmp_path):
    def check(served, found, tied=False):
        folder = found if isinstance(found, str) else some_weights(tmp_path / "new", **found)
        config = AutoConfig.for_model("llama", **SMALL, tie_word_embeddings=tied)
        folders.check_folder(folder, "sglang", config, {}, [some_weights(tmp_path / "served", **served)])

    return check


@pytest.mark.parametrize(
    ("served", "found", "tied"),
    [
        (tensors(EMBEDDING, HEAD), tensors(EMBEDDING), True),
        (tensors(EMBEDDING), tensors(EMBEDDING, HEAD), True),
        (tensors(NORM), tensors(NORM, "v_head.weight"), False),
        (tensors("h.0.ln.weight", "h.0.attn.bias"), tensors("transformer.h.0.ln.weight"), False),
        (tensors(NORM, "model.layers.0.rotary_emb.inv_freq"), tensors(NORM), False),
        (tensors(NORM, "model.layers.3.eh_proj.weight", "mtp.fc.weight"), tensors(NORM), False),
    ],
    ids=["tied head left out", "tied head added", "value head", "prefix and mask", "buffer", "draft head"],
)
def test_what_trainers_add_or_leave_out_passes(check, served, found, tied):
    check(served, found, tied)


@pytest.mark.parametrize(
    ("found", "tied", "said"),
    [
        (tensors(EMBEDDING, HEAD), False, f"'{NORM}' is missing"),
        (tensors(EMBEDDING, NORM), False, f"'{HEAD}' is missing"),
        (tensors("module." + NORM), False, r"\(and 2 more\) is missing"),
        (
            tensors(EMBEDDING, HEAD, **{NORM: torch.ones(3)}),
            False,
            r"has the shape \[3\], and the model's has \[4, 2\]",
        ),
        (tensors(EMBEDDING, NORM, **{HEAD: torch.zeros(4, 2, dtype=torch.bfloat16)}), True, "the model ties them"),
    ],
)
def test_a_folder_that_is_not_the_whole_model_is_refused(check, found, tied, said):
    with pytest.raises(RolltapError, match=said) as caught:
        check(tensors(EMBEDDING, NORM, HEAD), found, tied)
    assert caught.value.field == "part.source.folder"


def test_a_half_written_folder_is_refused(check, tmp_path):
    (folder := tmp_path / "new").mkdir()
    with pytest.raises(RolltapError, match="no safetensors files"):
        check(tensors(NORM), str(folder))

    file = Path(some_weights(folder, **tensors(NORM)), "model.safetensors")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(RolltapError, match="cannot load"):
        check(tensors(NORM), str(folder))

    index = {"weight_map": {NORM: "model.safetensors", HEAD: "second.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(RolltapError, match=r"second\.safetensors"):
        check(tensors(NORM), tensors(NORM))


def test_the_reference_is_the_first_checkpoint_that_has_weights(tmp_path):
    config, folder = AutoConfig.for_model("llama", **SMALL), some_weights(tmp_path / "new", **tensors(NORM))
    (no_weights := tmp_path / "config only").mkdir()
    with pytest.raises(RolltapError, match=r"cannot list the served tensors.*--model.*--backend vllm"):
        folders.check_folder(folder, "vllm", config, {}, [str(no_weights)])
    served = some_weights(tmp_path / "served", **tensors(NORM, HEAD))
    with pytest.raises(RolltapError, match=f"'{HEAD}' is missing"):
        folders.check_folder(folder, "vllm", config, {}, [str(no_weights), served])


@pytest.mark.slow
@pytest.mark.parametrize("in_cache", [True, False])
def test_a_model_on_the_hub_is_a_reference(tmp_path, monkeypatch, in_cache):
    model = load(SMOLLM2)
    folders._in_checkpoint.cache_clear()
    if not in_cache:
        monkeypatch.setattr(folders, "try_to_load_from_cache", lambda *_: None)
    model.save_pretrained(tmp_path / "whole")
    folders.check_folder(str(tmp_path / "whole"), "sglang", model.config, {}, [SMOLLM2])
    with pytest.raises(RolltapError, match=r"\(and 270 more\) is missing"):
        part = some_weights(tmp_path / "part", **{"model.norm.weight": torch.ones(576)})
        folders.check_folder(part, "sglang", model.config, {}, [SMOLLM2])
