"""How the torch backend stages new weights: shards, ties and casts, and refusals that change no tensor."""

import asyncio
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rolltap._wire.errors import InvalidRequestError
from rolltap.v1.fleet_pb2 import WeightsPart, WeightsSource
from rolltap.worker.backends.torch.weights.store import ModelWeights
from tests.support import reference
from tests.support.models import tiny_model
from tests.worker.families import FAMILIES
from tests.worker.harness import (
    HEAD,
    NORM,
    Bench,
    from_folder,
    prompt,
    spoiled,
    submission,
    two_versions,
    weight_parts,
)

EXPERT = "model.layers.0.mlp.experts.3.up_proj.weight"


def update(bench, parts):
    async def stream():
        for part in parts[1:]:
            yield WeightsPart(**part)

    weights = asyncio.run(ModelWeights(bench.module, None).stage(WeightsSource(**parts[0]["source"]), stream()))
    bench.engine.update("new", weights)


def assert_holds(bench, model, version):
    assert bench.engine.describe().weight_version == version
    expected = reference.load(model).state_dict()
    torch.testing.assert_close(bench.engine.model.state_dict(), expected, rtol=0, atol=0, check_device=False)


def test_a_sharded_folder_of_experts(moe, device, tmp_path):
    reference.load(moe[1]).save_pretrained(tmp_path, max_shard_size="40KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 1
    bench = Bench(moe[0], device)
    update(bench, from_folder(tmp_path))
    assert_holds(bench, moe[1], "new")

    for shard in shards:
        save_file({**load_file(shard), NORM: torch.ones(32)}, shard)
    with pytest.raises(InvalidRequestError, match=f"{NORM}.* two shards"):
        update(bench, from_folder(tmp_path))


def test_of_tied_tensors_one_is_enough_and_both_must_agree(tmp_path_factory, device):
    old, new = two_versions(tmp_path_factory, "llama", tie_word_embeddings=True)
    bench, state = Bench(old, device), reference.load(new).state_dict()
    for left_out in (HEAD, "model.embed_tokens.weight", None):
        update(bench, weight_parts({name: value for name, value in state.items() if name != left_out}))
        assert_holds(bench, new, "new")
        update(bench, from_folder(old))
        assert_holds(bench, old, "new")
    with pytest.raises(InvalidRequestError, match=f"{HEAD}.* ties them"):
        update(bench, weight_parts({**state, HEAD: state[HEAD] + 1}))


def test_streamed_tensors_are_cast(moe, device):
    bench = Bench(moe[0], device, "float16")
    state = {name: value.bfloat16() for name, value in reference.load(moe[1]).state_dict().items()}
    update(bench, weight_parts(state))
    assert torch.equal(bench.engine.model.state_dict()[HEAD].cpu(), state[HEAD].half())
    with pytest.raises(InvalidRequestError, match=f"{HEAD}.* infinite in torch.float16"):
        update(bench, weight_parts({**state, HEAD: state[HEAD] + 1e6}))


def test_a_bad_streamed_tensor_leaves_the_old_weights_whole(moe, device):
    bench = Bench(moe[0], device)
    for tensors, problem in spoiled(reference.load(moe[1]).state_dict()):
        with pytest.raises(InvalidRequestError, match=problem):
            update(bench, weight_parts(tensors))
        assert_holds(bench, moe[0], "0")


def test_a_bad_folder_leaves_the_old_weights_whole(moe, tiny_llama, device, tmp_path):
    bench, state = Bench(moe[0], device), load_file(Path(moe[1], "model.safetensors"))
    weights = tmp_path / "model.safetensors"

    def refused(folder, problem):
        with pytest.raises(InvalidRequestError, match=problem):
            update(bench, from_folder(folder))
        assert_holds(bench, moe[0], "0")

    refused(tiny_llama, "holds a llama model")
    refused(tmp_path / "absent", "no folder")
    refused(tmp_path, "cannot load")
    shutil.copy(Path(moe[1], "config.json"), tmp_path)
    for tensors, problem in [
        *spoiled(state),
        ({name: value for name, value in state.items() if name != EXPERT}, f"'{EXPERT}' is missing"),
        ({name.replace("experts.3.", "experts.9."): value for name, value in state.items()}, "experts.3.* is missing"),
        ({**state, EXPERT.replace("3", "9"): state[EXPERT].clone()}, "no tensor .*experts.9"),
        ({**state, EXPERT: torch.ones(3, 3)}, f"'{EXPERT}' has the shape"),
    ]:
        save_file(tensors, weights)
        refused(tmp_path, problem)
    weights.write_bytes(weights.read_bytes()[:-10])
    refused(tmp_path, "cannot load")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_served_model_has_the_settings_of_its_own_folder(tmp_path, family):
    folder = tiny_model(tmp_path, family, **FAMILIES[family])
    bench = Bench(folder)
    update(bench, from_folder(folder))
    assert bench.engine.describe().weight_version == "new"


def test_a_submission_for_one_version_takes_no_row_from_another(moe):
    bench = Bench(moe[0], max_step_tokens=4)
    message = submission(prompt(10), layers=[0], max_tokens=2)
    message.weight_version = "0"
    under_way = bench.submit(message)
    bench.step()
    update(bench, from_folder(moe[1]))
    message.rollouts[0].key += 1 << 20
    late = bench.submit(message)
    bench.step()
    assert [bench.of(request)[0].failure.reason for request in (under_way, late)] == ["OTHER_WEIGHTS"] * 2
    [rows] = bench.sink.sent
    expected = reference.solo(moe[0], prompt(10), [0]).resid_post[0, :4]
    reference.assert_close(np.concatenate(rows.tensors["resid_post", 0]), expected)
