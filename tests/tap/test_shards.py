"""Two real tensor-parallel ranks. Run as a program, this file is one of them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from rolltap.client import Ablate, Capture, NotFoundError, Readout, RolltapError, Steer, TelemetryClient
from rolltap.tap import tap
from tests.support.activations import solo_activations
from tests.support.edited_passes import edited_pass, vector
from tests.support.reference import assert_close, load
from tests.support.tapping import LAYER, PROMPTS, assert_request, padded

pytestmark = pytest.mark.slow

SPLIT = ["q", "k", "v", "z", "attn_scores", "attn_pattern", "mlp_post"]
WHOLE = ["resid_pre", "ln1", "attn_out", "resid_mid", "ln2", "mlp_in", "mlp_out", "resid_post"]
WITHOUT_LAYER = ["token_ids", "embed", "final_ln", "final_logits"]
UP, DOWN = (f"model.layers.{LAYER}.mlp.{name}_proj" for name in ("up", "down"))
UNJOINABLE = ["mlp_post:norm", f"{UP}:norm", "model.layers.*.mlp.act_fn"]
EDITS = [Steer("attn_out", LAYER, vector=vector(32), scale=3), Ablate("resid_post", 0, direction=vector(32))]
PROBE = Readout("p", "mlp_out", 2, weight=vector(32) / 32)


def rank_main(rank, folder, address, nobody, scratch):
    dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=rank, world_size=2)
    model = AutoModelForCausalLM.from_pretrained(folder).eval()
    # The steps of from_pretrained(distributed_config=...), whose way of loading needs accelerate.
    config, _, mesh = model.prepare_distribute_model(DistributedConfig(tp_size=2))
    model = model.maybe_distribute_model(model, config, mesh)
    report = {"up_rows": len(model.get_submodule(UP).weight.to_local()), "refusals": []}

    with tap(model, address, Capture([*SPLIT, *WHOLE, *WITHOUT_LAYER, UP, DOWN], [LAYER])) as taken:
        report["outputs"] = model.generate(**padded(PROMPTS), max_new_tokens=4, eos_token_id=None)[:, -4:].tolist()
        model(**padded(PROMPTS[:1]))  # under autograd, the projections go through DTensor
    report["ids"] = taken.request_ids

    for hook in UNJOINABLE:
        with pytest.raises(RolltapError) as refusal, tap(model, address, Capture([hook])):
            pass
        report["refusals"].append(str(refusal.value))

    with tap(model, address, readouts=[PROBE], edits=EDITS) as taken:
        model.generate(**padded(PROMPTS[:1]), max_new_tokens=3, eos_token_id=None)
    report["edited"] = taken.request_ids[0]
    with pytest.raises(RolltapError, match="z is split"), tap(model, address, edits=[Ablate("z", 0)]):
        pass

    own, timeout = (nobody, 0.2) if rank else (address, 60)
    with pytest.raises(RolltapError) as loss, tap(model, own, Capture(["z", "resid_post"]), timeout=timeout) as taken:
        model(**padded(PROMPTS[:1]))
    report["half_stored"], report["loss"] = taken.request_ids[0], loss.value.reason

    Path(scratch, f"{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def reports(tiny_llama, telemetry, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("ranks")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        arguments = [tiny_llama, telemetry, f"127.0.0.1:{nobody.getsockname()[1]}", scratch]
        command = [sys.executable, "-m", "tests.tap.test_shards"]
        root = Path(__file__).parents[2]
        ranks = [subprocess.Popen([*command, rank, *arguments], cwd=root, env=environment) for rank in "01"]
        try:
            assert [rank.wait(240) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()
    return [json.loads((scratch / f"{rank}.json").read_text()) for rank in "01"]


@pytest.fixture(scope="module")
def store(telemetry):
    with TelemetryClient(telemetry) as client:
        yield client


def test_the_ranks_hold_half_each_and_agree_on_the_requests(reports):
    assert reports[0]["up_rows"] == 32
    assert reports[0] == reports[1]


def test_reads_join_the_shards(reports, store, tiny_llama):
    ids, outputs = reports[0]["ids"], [*reports[0]["outputs"], []]
    for request_id, prompt, output in zip(ids, [*PROMPTS, PROMPTS[0]], outputs, strict=True):
        assert_request(store, tiny_llama, request_id, prompt, output, "length" if output else None)
        expected = solo_activations(tiny_llama, prompt + output[:-1])
        for site in [(hook, LAYER) for hook in SPLIT + WHOLE] + [(hook, None) for hook in WITHOUT_LAYER]:
            assert_close(store.read(request_id, *site), expected[site])
        up = load(tiny_llama).get_submodule(UP)(torch.from_numpy(expected["ln2", LAYER]))
        assert_close(store.read(request_id, UP), up.detach().numpy())
        assert_close(store.read(request_id, DOWN), expected["mlp_out", LAYER])


def test_every_rank_makes_the_edits(reports, store, tiny_llama):
    record = store.request(reports[0]["edited"])
    solo = edited_pass(tiny_llama, PROMPTS[0], record.token_ids, EDITS)
    assert_close(store.read(record.request_id, "readout/p"), solo.readout(PROBE))


def test_what_cannot_be_joined_is_refused(reports):
    norm, path_norm, path = reports[0]["refusals"]
    assert "mlp_post is split" in norm
    assert "up_proj is split" in path_norm
    assert "shards of model.layers.*.mlp.act_fn" in path


def test_a_missing_shard_raises_on_every_rank_and_on_reading(reports, store, tiny_llama):
    assert [report["loss"] for report in reports] == ["DEADLINE_EXCEEDED"] * 2
    request_id = reports[0]["half_stored"]
    with pytest.raises(NotFoundError, match="shard"):
        store.read(request_id, "z", LAYER)
    whole = solo_activations(tiny_llama, PROMPTS[0])["resid_post", LAYER]
    assert_close(store.read(request_id, "resid_post", LAYER), whole)


if __name__ == "__main__":
    rank_main(int(sys.argv[1]), *sys.argv[2:])
