"""New weights arrive whole or not at all, and nothing computed under the old ones is used again."""

import asyncio
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rolltap._wire.chunks import weight_spans
from rolltap._wire.errors import InvalidRequestError
from rolltap.worker.backends.torch.weights.folder import stage_folder
from rolltap.worker.backends.torch.weights.stream import stage_stream
from rolltap.worker.rpc.updates import open_update
from tests.support import reference
from tests.support.models import tiny_model
from tests.worker.families import FAMILIES
from tests.worker.harness import Bench, prompt, submission, update_requests, weight_parts

NORM, HEAD = "model.norm.weight", "lm_head.weight"
EXPERT = "model.layers.0.mlp.experts.3.up_proj.weight"


def two_versions(folders, family, **settings):
    return [tiny_model(folders.mktemp(family), family, seed, **FAMILIES[family], **settings) for seed in (0, 1)]


@pytest.fixture(scope="module", params=["qwen3_moe", "gpt_oss"], ids=["packed", "own-cache"])
def versions(request, tmp_path_factory):
    return two_versions(tmp_path_factory, request.param)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return two_versions(tmp_path_factory, "qwen3_moe", tie_word_embeddings=False)


def update(bench, parts):
    async def requests():
        for request in update_requests(parts):
            yield request

    async def stage():
        source, rest = await open_update(requests())
        weights = stage_folder(bench.module, source.folder) if source.folder else await stage_stream(bench.module, rest)
        return source.version, weights

    bench.engine.update(*asyncio.run(stage()))


def from_folder(folder):
    return [{"source": {"version": "new", "folder": str(folder)}}]


def assert_holds(bench, model, version):
    assert bench.engine.describe().weight_version == version
    expected = reference.load(model).state_dict()
    torch.testing.assert_close(bench.engine.model.state_dict(), expected, rtol=0, atol=0, check_device=False)


def test_each_token_and_row_is_that_of_the_weights_that_sampled_it(versions, device):
    bench = Bench(versions[0], device)
    request = bench.submit(submission(prompt(20), n=2, max_tokens=9, layers=[1], outputs={"routed_experts": True}))
    for _ in range(4):
        bench.step()
    update(bench, from_folder(versions[1]))
    bench.finish()
    for rollout, result in zip(request.rollouts, bench.of(request), strict=True):
        assert weight_spans(result.chunks) == [("0", 0, 4), ("new", 4, 9)]
        activations = np.concatenate(bench.rows(request, rollout, 1))
        assert len(activations) == len(result["routed_experts"]) == 28
        for model, tokens, rows in zip(versions, [slice(4), slice(4, 9)], [slice(23), slice(23, 28)], strict=True):
            solo = reference.solo(model, request.prompt, result.tokens)
            reference.assert_logprobs(solo.logprobs()[tokens], result["token_ids"][tokens], result["logprobs"][tokens])
            reference.assert_close(activations[rows], solo.resid_post[1][rows])
            experts = reference.routed_experts(model, [*prompt(20), *result.tokens[:-1]])
            np.testing.assert_array_equal(result["routed_experts"][rows], experts[rows])


@pytest.mark.parametrize("running", [False, True])
def test_no_prefix_outlives_its_weights(versions, device, running):
    bench = Bench(versions[0], device)
    first = bench.submit(submission(prompt(40), max_tokens=5 if running else 1))
    bench.step()
    bench.step()
    update(bench, from_folder(versions[1]))
    bench.engine.cancel(first.rollouts)
    bench.model = versions[1]
    for cached in (False, True):
        request = bench.submit(submission([*prompt(40), 5, 6, *[7] * cached], max_tokens=1))
        bench.finish()
        bench.check(request)
        assert bool(request.cached_tokens) == cached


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


def spoiled(state):
    """Bad sets of tensors, each with what its refusal says."""
    yield {**state, "extra.weight": state[NORM].clone()}, "no tensor 'extra.weight'"
    yield {name: value for name, value in state.items() if name != NORM}, f"'{NORM}' is missing"
    yield {**state, NORM: torch.ones(3)}, f"'{NORM}' has the shape"
    yield {**state, NORM: state[NORM] * torch.nan}, f"'{NORM}' has values that are NaN"


def test_a_bad_stream_leaves_the_old_weights_whole(moe, device):
    bench, state = Bench(moe[0], device), reference.load(moe[1]).state_dict()
    source, *body, end = weight_parts(state)
    _, *norm, _ = weight_parts({NORM: state[NORM]})
    for parts, problem in [
        *((weight_parts(tensors), problem) for tensors, problem in spoiled(state)),
        ([source, *body, *norm, end], f"'{NORM}' is given twice"),
        ([source, *body[:-1], end], f"'{HEAD}' has .* bytes"),
        ([source, *body, {"data": b"x"}, end], f"'{HEAD}' has .* bytes"),
        ([source, *body], f"stopped at '{HEAD}'"),
        ([source, {"tensor": {**norm[0]["tensor"], "dtype": 0}}], f"dtype.*{NORM}"),
        ([source, {"data": b"x"}], "expected a tensor, not data"),
        ([*body, end], "source: must come first"),
        ([{"source": {}}, *body, end], "version"),
        ([*from_folder(moe[1]), *body], "no tensors may follow"),
    ]:
        with pytest.raises(InvalidRequestError, match=problem):
            update(bench, parts)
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
