"""A folder is loaded only if its config and tokenizer are the served model's. A refusal changes nothing."""

import json
import shutil
from contextlib import ExitStack, closing

import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer

from rolltap.client import Client, RolltapError
from rolltap.router.control.upload import no_tensors
from rolltap.router.engines.grpc import GrpcEngine
from rolltap.serving.auth.access import Access
from rolltap.v1.fleet_pb2 import WeightsSource
from rolltap.v1.fleet_store_pb2 import StoredUpdate
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.support import reference, vllm
from tests.support.canned import router
from tests.support.models import tiny_model
from tests.support.services import in_process
from tests.support.sglang import FakeSglang

pytestmark = pytest.mark.slow


def config_with(**settings):
    def change(folder):
        file = folder / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | settings))

    return change


def tokenizer_with(edit):
    def change(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        edit(tokenizer)
        tokenizer.save_pretrained(folder)

    return change


def swapped_ids(folder):
    file = folder / "tokenizer.json"
    spec = json.loads(file.read_text())
    vocab = spec["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(spec))


def padded_by_a_trainer(tokenizer):
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer(["a", "b c d"], padding=True, truncation=True, max_length=2)


def without(pattern):
    return lambda folder: [file.unlink() for file in folder.glob(pattern)]


REFUSED = {
    "rope_theta is 1000000, not 10000": config_with(rope_parameters={"rope_type": "default", "rope_theta": 1e6}),
    "rope_theta is 500000, not 10000": config_with(rope_parameters=None, rope_theta=5e5),
    "rms_norm_eps": config_with(rms_norm_eps=0.1),
    "hidden_act": config_with(hidden_act="gelu"),
    "model_type": config_with(model_type="mistral"),
    "tokenizer.* the id of 'a'": swapped_ids,
    "tokenizer.* '<tool>'": tokenizer_with(lambda tokenizer: tokenizer.add_tokens(["<tool>"])),
    "tokenizer.* eos_token": tokenizer_with(lambda tokenizer: setattr(tokenizer, "eos_token", "<|im_end|>")),
    "tokenizer.* normalizer": tokenizer_with(
        lambda tokenizer: setattr(tokenizer.backend_tokenizer, "normalizer", normalizers.Lowercase())
    ),
}
HARMLESS = [
    config_with(dtype="bfloat16", transformers_version="4.50.0", use_cache=False, _name_or_path="a", pad_token_id=0),
    config_with(attention_dropout=0.1, rope_parameters=None, rope_theta=10000),
    tokenizer_with(lambda tokenizer: setattr(tokenizer, "pad_token", tokenizer.eos_token)),
    tokenizer_with(padded_by_a_trainer),
    without("tokenizer*"),
    without("config.json"),
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("trained"), seed=1)


@pytest.fixture
def checkpoint(trained, tmp_path_factory):
    def make(change):
        folder = shutil.copytree(trained, tmp_path_factory.mktemp("checkpoint"), dirs_exist_ok=True)
        change(folder)
        return str(folder)

    return make


@pytest.fixture(scope="module")
def own_worker(tiny_llama):
    with in_process(serve(WorkerConfig(tiny_llama, port=0, device="cpu"))) as server:
        yield f"grpc://{server.address}"


@pytest.fixture(params=["rolltap", "sglang", "vllm"])
def fleet(request, tiny_llama, own_worker):
    """A client and its one worker, which is a stand-in or the URL of rolltap's own."""
    with ExitStack() as stack:
        worker = own_worker
        if request.param != "rolltap":
            server = (
                FakeSglang(tiny_llama).listening() if request.param == "sglang" else vllm.StandIn(tiny_llama).serve()
            )
            worker = stack.enter_context(in_process(server))
        yield stack.enter_context(Client(stack.enter_context(router(worker)), retry_seconds=0)), worker


def version(client):
    return client.generate([[5, 6, 7]], max_tokens=1)[0].weight_versions[0].version


def test_another_config_or_tokenizer_is_refused_by_name(fleet, checkpoint):
    client, _ = fleet
    before = version(client)
    for named, change in REFUSED.items():
        folder = checkpoint(change)
        with pytest.raises(RolltapError, match=named):
            client.update_weights(folder, version="refused")
        assert version(client) == before


def test_harmless_differences_load(fleet, checkpoint, trained):
    client, worker = fleet
    for step, change in enumerate(HARMLESS):
        folder = checkpoint(change)
        client.update_weights(folder, version=f"step-{step}")
        assert version(client) == f"step-{step}"
    if isinstance(worker, str):
        [rollout] = client.generate([[5, 6, 7]], max_tokens=4)
        expected = reference.solo(trained, [5, 6, 7], rollout.token_ids).logprobs()
        reference.assert_logprobs(expected, rollout.token_ids, rollout.logprobs)


def test_a_folder_may_have_a_setting_that_the_engines_launch_overrode(tiny_llama, checkpoint):
    server = FakeSglang(tiny_llama, json_model_override_args='{"rms_norm_eps": 0.1}')
    with in_process(server.listening()), router(server) as address, Client(address) as client:
        for step, change in enumerate([config_with(), config_with(rms_norm_eps=0.1)]):
            client.update_weights(checkpoint(change), version=str(step))
            assert version(client) == str(step)
        with pytest.raises(RolltapError, match=r"rms_norm_eps is 0\.2, not 0\.1"):
            client.update_weights(checkpoint(config_with(rms_norm_eps=0.2)), version="refused")


async def test_the_worker_checks_a_tokenizer_that_the_router_cannot_read(own_worker, checkpoint):
    engine = GrpcEngine(own_worker, Access().calling)
    update = engine.open_update(WeightsSource(version="refused", folder=checkpoint(swapped_ids)), StoredUpdate())
    with closing(update), pytest.raises(RolltapError, match="the id of 'a'"):
        await update.stage(no_tensors())
    await engine.close()
