"""LoRA adapters give PEFT's values, share a batch with the base weights, and share nothing else."""

import json
import re
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rolltap._wire.chunks import weight_spans
from rolltap._wire.tensors import to_tensor
from rolltap.client import InvalidRequestError, RolltapError
from rolltap.v1.fleet_pb2 import PAUSE_MODE_KEEP
from rolltap.v1.worker_pb2 import ReadWeightsRequest
from tests.support import reference
from tests.support.models import tiny_adapter, tiny_model
from tests.worker.calls import failure_of
from tests.worker.families import FAMILIES
from tests.worker.harness import from_folder, prompt, submission, weight_parts

# No engine reads these settings as PEFT does. The adapter also leaves out parts of the layers that engines fuse.
UNEVEN = {
    "target_modules": ["k_proj", "o_proj", "up_proj"],
    "use_rslora": True,
    "rank_pattern": {"layers.1.self_attn.k_proj": 7},
    "alpha_pattern": {"up_proj": 3},
}
ATTENTION = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}


@pytest.fixture(scope="session")
def adapters(tmp_path_factory, tiny_llama):
    return [tiny_adapter(tmp_path_factory.mktemp("lora"), tiny_llama, n, **own) for n, own in enumerate([{}, UNEVEN])]


def loading(folder, name="a", version="1", **source):
    return [{"source": {"version": version, "folder": folder, "adapter": name, **source}}, {"end": True}]


def streaming(folder, name="a", version="1", edit=lambda tensors: tensors, **settings):
    config = json.loads(Path(folder, "adapter_config.json").read_text()) | settings
    _, *parts = weight_parts(edit(load_file(Path(folder, "adapter_model.safetensors"))))
    return [{"source": {"version": version, "adapter": name, "adapter_config": json.dumps(config)}}, *parts]


def assert_serves(worker, name, folder, version):
    """Returns how many tokens came from the prefix cache."""
    [result] = worker.check(worker.submit(submission(prompt(40), k=8, max_tokens=2, adapter=name)), folder)
    assert {chunk.weight_version for chunk in result.chunks} == {version}
    return result.chunks[-1].cached_tokens


def assert_share_a_batch(worker, folders):
    """`folders` has each adapter's reference, by name. The prompts are equal, so a shared prefix would show."""
    worker.pause(PAUSE_MODE_KEEP).result()
    messages = {
        name: worker.submit(submission(prompt(20), n=2, k=8, layers=[1], max_tokens=4, adapter=name))
        for name in folders
    }
    worker.assert_holds_submissions()
    worker.resume()
    first = [worker.check(messages[name], folders[name])[0]["top_logprobs"][0] for name in folders]
    assert all(np.abs(one - other).max() > 0.02 for one, other in combinations(first, 2))
    return messages


def test_adapters_and_the_base_weights_share_a_batch(worker, adapters):
    worker.update(loading(adapters[0], "a", "1"))
    worker.update(streaming(adapters[1], "b", "2"))
    assert (worker.describe().weight_version, dict(worker.describe().adapters)) == ("0", {"a": "1", "b": "2"})
    messages = assert_share_a_batch(worker, {"a": adapters[0], "": worker.model, "b": adapters[1]})
    versions = {rows.request_id: rows.weight_version for rows in worker.sink.sent}
    assert [versions[message.rollouts[1].request_id] for message in messages.values()] == ["1", "0", "2"]
    worker.check(worker.submit(submission(prompt(9), scored=prompt(5), adapter="b")), adapters[1])


@pytest.mark.parametrize("backend", ["torch"])
@pytest.mark.parametrize("family", ["gpt_oss", "gpt2"])
def test_the_same_holds_for_sliding_windows_and_transposed_layers(worker_for, tmp_path_factory, family):
    model = tiny_model(tmp_path_factory.mktemp(family), family, **FAMILIES[family])
    adapter = tiny_adapter(
        tmp_path_factory.mktemp("lora"), model, **{"fan_in_fan_out": True} if family == "gpt2" else ATTENTION
    )
    worker = worker_for(model)
    worker.update(loading(adapter))
    assert_share_a_batch(worker, {"a": adapter, "": model})


def test_a_replaced_adapter_loses_its_cached_prefixes_and_the_others_keep_theirs(worker, adapters):
    worker.update(loading(adapters[0]))
    for is_cached in (False, True):
        assert bool(assert_serves(worker, "", worker.model, "0")) == is_cached
        assert bool(assert_serves(worker, "a", adapters[0], "1")) == is_cached
    worker.update(loading(adapters[1]))  # under the same version's name
    assert not assert_serves(worker, "a", adapters[1], "1")
    assert assert_serves(worker, "", worker.model, "0")


def test_a_rollout_under_way_goes_on_with_the_new_version(worker, adapters):
    worker.update(loading(adapters[0]))
    message, [result] = worker.stall(prompt(20), max_tokens=9, adapter="a")
    pinned = submission(prompt(5), layers=[0], max_tokens=2, adapter="a")
    pinned.weight_version = "1"
    worker.submit(pinned)
    worker.pause(PAUSE_MODE_KEEP).result()
    worker.assert_holds_submissions()
    count = len(result.tokens)
    worker.update(loading(adapters[1], version="2"))
    worker.sink.make_room()
    worker.resume()
    worker.wait(message)
    assert worker.wait(pinned)[0].failure.reason == "OTHER_WEIGHTS"
    assert weight_spans(result.chunks) == [("1", 0, count), ("2", count, 9)]
    assert all(rows.weight_version == ("1" if rows.start < 19 + count else "2") for rows in worker.sink.sent)
    for folder, own in zip(adapters, [slice(count), slice(count, 9)], strict=True):
        expected = reference.solo(folder, prompt(20), result.tokens).logprobs()
        reference.assert_logprobs(expected[own], result["token_ids"][own], result["logprobs"][own])


def test_a_removed_adapter_fails_its_rollouts_and_never_gives_the_base_weights(worker, adapters):
    worker.update(loading(adapters[0]))
    worker.remove_adapter("a", "an earlier version")
    running = worker.submit(submission(prompt(20), max_tokens=5000, stream=True, adapter="a"))
    worker.call.read()
    worker.remove_adapter("a")
    later = worker.submit(submission(prompt(20), max_tokens=1, adapter="a"))
    assert [worker.wait(message)[0].failure.reason for message in (running, later)] == ["NOT_FOUND"] * 2
    assert_serves(worker, "", worker.model, "0")


def test_an_adapter_outlasts_an_update_of_the_base_weights(worker, adapters, tmp_path):
    base = tiny_model(tmp_path / "base", seed=1)
    worker.update(loading(adapters[0]))
    assert_serves(worker, "a", adapters[0], "1")
    worker.update(from_folder(base))
    on_new_base = tiny_adapter(tmp_path / "lora", base)
    assert not assert_serves(worker, "a", on_new_base, "1")
    assert_share_a_batch(worker, {"a": on_new_base, "": base})


def test_a_check_runs_on_the_new_adapter_and_a_failed_one_keeps_the_old(worker, adapters):
    tokens = prompt(12)
    logprobs = reference.solo(adapters[0], tokens[:1], tokens[1:]).logprobs()[np.arange(11), tokens[1:]]
    check = {"token_ids": to_tensor(np.array(tokens, np.int32)), "logprobs": to_tensor(logprobs), "tolerance": 1e-3}
    worker.update(loading(adapters[0], check=check))
    under_way, _ = worker.stall(prompt(20), max_tokens=9, adapter="a")
    for name in "ab":
        update = worker.stage(loading(adapters[1], name, "2", check=check))
        update.answer()
        with pytest.raises(RolltapError, match="failed the check"):
            update.step("CHECK")
        update.drop()
    assert dict(worker.describe().adapters) == {"a": "1"}
    worker.sink.make_room()
    worker.check(under_way, adapters[0])


def test_an_adapter_is_replaced_in_a_sleep_and_outlasts_it(worker, adapters):
    for name in "ab":
        worker.update(loading(adapters[0], name))
    worker.sleep()
    worker.update(loading(adapters[1], "b", "2"))
    assert worker.describe().asleep
    worker.wake()
    assert_share_a_batch(worker, {"a": adapters[0], "b": adapters[1]})


def test_a_peer_can_copy_an_adapter(worker, adapters):
    worker.update(loading(adapters[1]))
    first, *parts = [each.part for each in worker.stub.ReadWeights(ReadWeightsRequest(weight_version="1", adapter="a"))]
    first.source.adapter, first.source.version = "copy", "2"
    worker.update([first, *parts])
    assert_serves(worker, "copy", adapters[1], "2")


def test_a_bad_adapter_is_refused_by_name_and_changes_nothing(worker, adapters):
    worker.update(loading(adapters[1]))
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"

    def having(extra):
        return streaming(adapters[0], edit=lambda tensors: tensors | extra)

    unknown = {"use_dora": True, "modules_to_save": ["lm_head"], "bias": "all", "lora_bias": True, "of_next_year": 1}
    for parts, problem in [
        *((streaming(adapters[0], **{setting: value}), setting) for setting, value in unknown.items()),
        (streaming(adapters[0], init_lora_weights="pissa"), "init_lora_weights is 'pissa'"),
        (streaming(adapters[0], peft_type="IA3"), "peft_type"),
        (streaming(adapters[0], r=5), "with rank 5 needs"),
        (streaming(adapters[0], lora_alpha="8"), "lora_alpha must be a positive number"),
        (streaming(adapters[0], r=9, edit=lambda _: {name: torch.ones(9, 32)}), "--max-adapter-rank"),
        (streaming(adapters[0], edit=lambda _: {name: torch.ones(4, 32)}), "lora_B.weight' is missing"),
        (streaming(adapters[0], edit=lambda _: {}), "no tensors"),
        (having({name: torch.full((4, 32), torch.nan)}), "NaN"),
        (having({"base_model.model.lm_head.lora_A.weight": torch.ones(4, 32)}), "no layer lm_head"),
        (having({"base_model.model.model.norm.weight": torch.ones(32)}), "norm.weight' is not the lora_A"),
        (loading(worker.model), "has no adapter_config.json"),
        (from_folder(adapters[0]), "holds a PEFT adapter"),
    ]:
        failure = failure_of(partial(worker.update, parts))
        assert isinstance(failure, InvalidRequestError)
        assert re.search(problem, str(failure))
    assert_serves(worker, "a", adapters[1], "1")
    worker.update(loading(adapters[0], "b"))
    assert "--max-adapters" in str(failure_of(partial(worker.update, loading(adapters[0], "c"))))
    worker.update(loading(adapters[0], "a", "2"))  # a full worker still takes a replacement
    assert_serves(worker, "a", adapters[0], "2")
    assert_serves(worker, "b", adapters[0], "1")
