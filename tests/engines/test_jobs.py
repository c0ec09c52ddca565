"""A user's jobs on `rolltap up --backend ENGINE` with a real model, read back from ClickHouse.

The tests share one set of services, and run in order: the last one kills the engine.
"""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from rolltap.client import Capture, Client, TelemetryClient
from tests.engines.processes import ENGINES, needs, running
from tests.support import reference
from tests.support.models import SMOLLM2
from tests.support.services import process

EXAMPLES = Path(__file__).parents[2] / "clients/examples"
LAYER = 11
# SmolLM2's first position has values of 30,000, which makes float32's rounding show.
TOLERANCE = 1e-2


@pytest.fixture(scope="module", params=[pytest.param(engine, marks=needs(engine)) for engine in ENGINES])
def services(request, tmp_path_factory):
    from huggingface_hub import snapshot_download

    weights = snapshot_download(SMOLLM2, allow_patterns=["*.safetensors", "*.json", "*.txt"], ignore_patterns="onnx/*")
    folder = tmp_path_factory.mktemp("up")
    command = ["rolltap", "up", "--backend", request.param, "--model", SMOLLM2, "--data-dir", folder]
    with running(request.param, [*command, "--port", 0, "--telemetry-port", 0, "--http-port", 0], folder / "log") as up:
        up.wait_for(lambda: re.search(r"router is ready on \S+\n", up.output()))
        found = dict(re.findall(r"rolltap (\w+) is ready on (\S+)", up.output()))
        with Client(found["router"]) as client, TelemetryClient(found["telemetry"]) as store:
            yield SimpleNamespace(pid=up.process.pid, weights=weights, client=client, store=store, **found)


def assert_exact(rollout, store=None):
    alone = reference.solo(SMOLLM2, rollout.prompt_token_ids, rollout.token_ids)
    arrays = rollout.token_ids, rollout.logprobs, rollout.top_token_ids, rollout.top_logprobs
    reference.assert_logprobs(alone.logprobs(), *arrays, tolerance=TOLERANCE)
    if store:
        rows = store.read(rollout.request_id, "resid_post", LAYER, wait=120)
        reference.assert_close(rows, alone.resid_post[LAYER], TOLERANCE)


def test_the_demo(services, capsys):
    runpy.run_path(str(EXAMPLES / "demo.py"))["run_job"](services.client, services.store, [0, LAYER])
    assert re.search(r"8 rollouts and \d+ tokens", capsys.readouterr().out)


def test_a_fraction_of_the_rollouts_is_stored_exactly(services):
    capture = Capture(["resid_post"], [LAYER], fraction=0.5)
    prompts = [f"{number} + 2 =" for number in range(30)]
    rollouts = services.client.generate(prompts, max_tokens=2, top_logprobs=128, capture=capture)
    stored = [rollout for rollout in rollouts if rollout.captured]
    assert 0 < len(stored) < len(rollouts)
    for rollout in stored[:3]:
        assert_exact(rollout, services.store)


def test_the_grpo_example(services):
    addresses = ["--router", services.router, "--telemetry", services.telemetry]
    printed = subprocess.check_output([sys.executable, EXAMPLES / "grpo.py", *addresses, "--steps", "2"], text=True)
    steps = re.findall(r"logprob gap (\S+)  residual norm (\S+)", printed)
    assert [float(gap) < 1e-3 and float(norm) > 0 for gap, norm in steps] == [True] * 2


def test_a_rollout_whose_engine_dies_goes_on_with_the_same_tokens_on_the_torch_backend(services):
    client = services.client
    options = {"max_tokens": 48, "ignore_eos": True, "seed": 5, "capture": Capture(["resid_post"], [LAYER])}
    [worker] = [each for each in psutil.Process(services.pid).children() if "worker" in each.cmdline()]
    with process("worker", "--model", SMOLLM2, "--telemetry", services.telemetry) as spare:
        client.add_worker(url := f"grpc://{spare.address}")
        client.update_weights(services.weights, version="first")
        client.remove_worker(url)
        [whole] = client.generate(["Once upon a time"], **options)
        stream = client.stream(["Once upon a time"], **options)
        pieces = [next(stream) for _ in range(3)]
        for each in worker.children(recursive=True):
            each.kill()
        client.add_worker(url)
        pieces += stream
        assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids.tolist()
        assert services.store.request(pieces[0].request_id, wait=60).workers[1:] == [url]
        rows = services.store.read(pieces[0].request_id, "resid_post", LAYER, wait=120)
    alone = reference.solo(SMOLLM2, whole.prompt_token_ids, whole.token_ids)
    reference.assert_close(rows, alone.resid_post[LAYER], TOLERANCE)
