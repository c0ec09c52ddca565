"""Aborts, pauses and weight updates on a stock server, through the router."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from rolltap.client import Client, DeadlineError, RolltapError, WeightCheck
from tests.engines.stock.checks import PROMPT, assert_exact, assert_experts, refused, under_way
from tests.engines.stock.servers import RAW, SGLANG, on
from tests.support.canned import router
from tests.support.services import eventually


def assert_serves(client, model, version):
    [rollout] = client.generate([PROMPT], max_tokens=2, ignore_eos=True, top_logprobs=4)
    assert [span.version for span in rollout.weight_versions] == [version]
    assert_exact(model, rollout)


@on(SGLANG, RAW)
@pytest.mark.parametrize("by_pause", [False, True])
def test_an_abort_returns_the_tokens_so_far_with_their_rows(server, client, weights, by_pause):
    with under_way(server, client, routed_experts=True, top_logprobs=4) as running:
        client.pause("abort") if by_pause else client.abort_all()
        rollout = running.result()
    assert (rollout.finish_reason, 0 < len(rollout.token_ids) < server.long) == ("abort", True)
    assert_exact(weights[0], rollout)
    assert_experts(weights[0], rollout)


@on(SGLANG)
def test_the_samples_of_a_batch_go_through_an_update_and_an_abort(server, client, weights):
    options = {"n": 3, "max_tokens": server.long, "ignore_eos": True, "top_logprobs": 4, "cache_salt": "a"}
    with ThreadPoolExecutor(1) as pool:
        server.hold_at(4)
        running = pool.submit(client.generate, [PROMPT], top_k=5, sampling_mask="support", seed=1, **options)
        eventually(lambda: client.workers()[0].load or running.done())
        client.generate([PROMPT[:5]], max_tokens=3, ignore_eos=True)
        client.update_weights(weights[1], version="new")
        server.hold_at(8)
        client.generate([PROMPT[:5]], max_tokens=7, ignore_eos=True)
        client.abort_all()
        rollouts = running.result()
        server.hold_at(None)
    for rollout in rollouts:
        old, new = rollout.weight_versions
        assert (rollout.finish_reason, old.version, new.version) == ("abort", "default", "new")
        assert_exact(weights[0], rollout, slice(new.start))
        assert_exact(weights[1], rollout, slice(new.start, None))
    assert len({tuple(rollout.token_ids) for rollout in rollouts}) == 3


@on(SGLANG, RAW)
def test_a_pause_that_times_out_leaves_the_server_running(server, client, weights):
    with under_way(server, client):
        with pytest.raises(DeadlineError):
            client.pause("wait", timeout=0.2)  # a real server on an idle core ends the rollout within a second
        assert_serves(client, weights[0], "default")
        assert client.workers()[0].state == "serving"
        client.abort_all()


@on(SGLANG, RAW)
def test_a_pause_that_waits_lets_rollouts_finish_and_holds_new_ones(server, client, weights):
    with ThreadPoolExecutor(1) as pool:
        with under_way(server, client, max_tokens=server.long // 4 + 4) as running:
            pausing = pool.submit(client.pause, "wait")
        pausing.result()
        assert running.result().finish_reason == "length"
        assert client.workers()[0].state == "paused"
        held = pool.submit(assert_serves, client, weights[1], "new")
        client.update_weights(weights[1], version="new")
        client.resume()
        held.result()


@on(SGLANG, RAW)
@pytest.mark.parametrize("paused", [True, False], ids=["paused", "running"])
def test_each_token_and_expert_row_is_from_the_weights_that_its_span_names(server, client, weights, paused):
    with under_way(server, client, routed_experts=True, top_logprobs=4) as running:
        client.flush_cache()
        if paused:
            client.pause("keep")
        client.update_weights(weights[1], version="new")
        if paused:
            client.resume()
    rollout = running.result()
    old, new = rollout.weight_versions
    assert (old.version, new.version, new.end) == ("default", "new", server.long)
    first_new_row = len(PROMPT) + new.start - 1
    assert_exact(weights[0], rollout, slice(new.start))
    assert_exact(weights[1], rollout, slice(new.start, None))
    assert_experts(weights[0], rollout, slice(first_new_row))
    assert_experts(weights[1], rollout, slice(first_new_row, None))


@on(SGLANG, RAW)
def test_a_pinned_rollout_fails_when_an_update_lands(server, client, weights):
    pinned = client.workers()[0].weight_version
    assert_exact(weights[0], client.generate([PROMPT], max_tokens=2, ignore_eos=True, weight_version=pinned)[0])
    with under_way(server, client, weight_version=pinned) as running:
        client.update_weights(weights[1], version=pinned)
    assert running.exception().reason == "OTHER_WEIGHTS"
    client.update_weights(weights[0], version="default")


@on(SGLANG, RAW)
def test_a_stream_is_labelled_by_the_weights_that_sampled_it(server, client, weights):
    with under_way(server, client, stop="never sampled") as running:
        client.update_weights(weights[1], version="new")
    rollout = running.result()
    for model, version, span in zip(weights, ("default", "new"), rollout.weight_versions, strict=True):
        assert span.version == version
        assert_exact(model, rollout, slice(span.start, span.end))


@on(SGLANG)
def test_expert_rows_that_another_callers_update_replaced_are_refused(server, client, direct, weights):
    with under_way(server, client, routed_experts=True) as running:
        direct.post("/pause_generation", json={"mode": "retract"}).raise_for_status()
        update = {"model_path": weights[1], "weight_version": "theirs"}
        direct.post("/update_weights_from_disk", json=update).raise_for_status()
        direct.post("/continue_generation", json={}).raise_for_status()
    with refused(server, "outputs.routed_experts"):
        running.result()


@on(SGLANG, RAW)
def test_a_folder_that_the_server_would_load_wrongly_changes_nothing(server, client, weights, tmp_path):
    folder = shutil.copytree(weights[1], tmp_path / "checkpoint")
    tensors = load_file(f"{weights[1]}/model.safetensors")
    for name in ("model.norm.weight", "model.layers.1.mlp.experts.3.up_proj.weight"):
        save_file({key: value for key, value in tensors.items() if key != name}, folder / "model.safetensors")
        with pytest.raises(RolltapError, match=f"{name}' is missing"):
            client.update_weights(folder, version="refused")

    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    with pytest.raises(RolltapError, match="tie_word_embeddings"):
        client.update_weights(folder, version="refused")

    with refused(server, "part.source.folder"):
        client.update_weights(tmp_path / "only on the server's host", version="refused")
    assert_serves(client, weights[0], "default")


@on(SGLANG)
def test_a_router_without_the_admin_key_is_told_so_and_still_generates(server, weights):
    with router(server, health_timeout=120, health_interval=0.5) as address, Client(address, retry_seconds=0) as client:
        for call in (client.flush_cache, client.pause, lambda: client.update_weights(weights[1], version="refused")):
            with pytest.raises(RolltapError, match="--engine-token"):
                call()
        assert_serves(client, weights[0], "default")


@on(SGLANG, RAW)
def test_values_that_the_server_would_load_unchecked_are_refused(server, client, weights, tmp_path):
    folder, name = shutil.copytree(weights[1], tmp_path / "checkpoint"), "model.norm.weight"
    tensors = load_file(f"{weights[1]}/model.safetensors")
    for value, problem in [(tensors[name].bfloat16() * math.nan, "NaN"), (tensors[name].int(), "I32")]:
        save_file({**tensors, name: value}, folder / "model.safetensors")
        with pytest.raises(RolltapError, match=f"'{name}' .*{problem}"):
            client.update_weights(folder, version="refused")
    with pytest.raises(RolltapError, match="cannot try weights"):
        client.update_weights(weights[1], version="refused", check=WeightCheck([5, 6], [-1.0]))
    assert_serves(client, weights[0], "default")


@on(SGLANG, RAW)
def test_a_server_that_lacks_the_fleets_weights_loads_the_last_folder(server, client, direct, weights):
    update_id = client.update_weights(weights[1], version="new").update_id
    if server.setup == SGLANG:
        direct.post("/update_weights_from_disk", json={"model_path": weights[0]}).raise_for_status()
    else:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": weights[0]}}
        direct.post("/collective_rpc", json=reload).raise_for_status()
    direct.post("/update_weight_version", json={"new_version": "default"}).raise_for_status()
    client.add_worker(server.url)  # which checks the worker at once
    eventually(lambda: [(each.state, each.update_id) for each in client.workers()] == [("serving", update_id)])
    assert_serves(client, weights[1], "new")
