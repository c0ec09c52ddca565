"""vLLM's and SGLang's control and info routes, over two workers. tests/engines/stock has the real engines."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rolltap._wire.errors import error
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PAUSE_MODE_WAIT
from tests.router.fronts.http.wire import refusal_of
from tests.support import vllm
from tests.support.canned import CannedWorker
from tests.support.services import eventually, in_process
from tests.support.sglang import FakeSglang

INFO = "/server_info /server_info?config_format=json /get_server_info /model_info /get_model_info /openapi.json"


@pytest.fixture
def fleet(serve, canned, monkeypatch):
    """A client whose `calls` lists what its two workers were told, and `post` checks that both were told the same."""

    def record(name):
        original = getattr(CannedWorker, f"{name}_worker")

        async def call(self, request, context):
            calls[self].append((name, request.mode) if name == "pause" else name)
            return await original(self, request, context)

        monkeypatch.setattr(CannedWorker, f"{name}_worker", call)

    def post(path, body=None):
        for own in calls.values():
            own.clear()
        client.http.post(path, json=body).raise_for_status()
        first, second = calls.values()
        assert first == second
        return first

    for name in ("pause", "resume", "flush", "sleep", "wake"):
        record(name)
    calls = {canned(): [], canned(): []}
    client = serve(*calls)
    client.post, client.canned = post, list(calls)
    return client


def test_pauses_and_flushes_reach_every_worker(fleet):
    for path, body, told in [
        ("/pause", None, [("pause", PAUSE_MODE_ABORT), "flush"]),
        ("/pause?mode=keep&clear_cache=false", None, [("pause", PAUSE_MODE_KEEP)]),
        ("/pause?mode=wait&clear_cache=False", None, [("pause", PAUSE_MODE_WAIT)]),
        ("/sleep?level=0&mode=keep", None, [("pause", PAUSE_MODE_KEEP)]),
        ("/pause_generation", {}, [("pause", PAUSE_MODE_ABORT)]),
        ("/pause_generation", {"mode": "in_place"}, [("pause", PAUSE_MODE_KEEP)]),
    ]:
        assert fleet.post(path, body) == told
        assert (fleet.http.get("/is_paused").json(), fleet.http.get("/ready").status_code) == ({"is_paused": True}, 503)
        end = "/continue_generation" if "generation" in path else "/wake_up" if "sleep" in path else "/resume"
        assert fleet.post(end, {}) == ["resume"]
        assert fleet.http.get("/ready").status_code == 200
    assert (
        fleet.post("/reset_prefix_cache", {"reset_running_requests": True}) == fleet.post("/flush_cache") == ["flush"]
    )


@pytest.mark.parametrize(
    ("sleep", "wake_weights", "wake_cache"),
    [
        (["/sleep?level=2&tags=weights&tags=kv_cache"], ["/wake_up?tags=weights"], ["/wake_up?tags=kv_cache"]),
        (
            ["/release_memory_occupation", {}],
            ["/resume_memory_occupation", {"tags": ["weights"]}],
            ["/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]}],
        ),
    ],
    ids=["vllm", "sglang"],
)
def test_a_trainer_that_shares_the_gpus_updates_between_its_two_wakes(fleet, sleep, wake_weights, wake_cache):
    assert fleet.post(*sleep)[1:] == ["sleep"]
    assert fleet.post(*wake_weights) == []
    fleet.post("/pause_generation", {})
    fleet.update_weights({"w": np.ones(4, np.float32)}, version="7")
    assert fleet.post("/continue_generation", {}) == []
    assert fleet.http.get("/is_sleeping").json() == {"is_sleeping": True}
    assert fleet.post(*wake_cache)[:2] == ["wake", "resume"]
    assert fleet.http.get("/model_info").json()["weight_version"] == "7"
    assert len(fleet.generate([[5]])[0].token_ids) == 4


# For each trainer, its calls as its source has them, and what each must tell the workers.
KEEP, ABORT = ("pause", PAUSE_MODE_KEEP), ("pause", PAUSE_MODE_ABORT)
TRAINERS = {
    "miles": [
        ("/pause_generation", {"mode": "retract"}, [KEEP]),
        ("/flush_cache", {}, ["flush"]),
        ("/continue_generation", {}, ["resume"]),
        ("/release_memory_occupation", {"tags": ["cuda_graph", "kv_cache", "weights"]}, [KEEP, "sleep"]),
        ("/resume_memory_occupation", {"tags": None}, ["wake", "resume"]),
    ],
    "slime and areal on sglang": [
        ("/pause_generation", {}, [ABORT]),
        ("/continue_generation", {}, ["resume"]),
        ("/release_memory_occupation", {}, [KEEP, "sleep"]),
        ("/resume_memory_occupation", {}, ["wake", "resume"]),
    ],
    "areal on vllm": [
        ("/sleep", {}, [ABORT, "sleep"]),
        ("/wake_up?tags=weights&tags=kv_cache", {}, ["wake", "resume"]),
    ],
    "skyrl and prime-rl": [
        ("/pause?mode=keep&clear_cache=false", None, [KEEP]),
        ("/reset_prefix_cache", {"reset_running_requests": False}, ["flush"]),
        ("/resume", None, ["resume"]),
        ("/sleep?level=2", None, [ABORT, "sleep"]),
        ("/wake_up", None, ["wake", "resume"]),
    ],
}


def test_the_calls_that_trainers_send(fleet):
    for trainer, calls in TRAINERS.items():
        for path, body, told in calls:
            assert list(dict.fromkeys(fleet.post(path, body))) == told, (trainer, path)  # a repeat changes nothing
        assert fleet.http.get("/ready").status_code == 200


def test_a_cache_reset_fails_for_a_healthy_worker_and_not_for_one_that_is_down(serve, worker, tiny_llama):
    class Unflushable(CannedWorker):
        async def flush_worker(self, request, context):
            raise error("WORKER_FAILED", "the cache is stuck")

    with in_process(Unflushable(tiny_llama).listening()) as other:
        client = serve(worker, other)
        assert client.http.post("/reset_prefix_cache").json() == {"success": False}
    eventually(lambda: "down" in [each.state for each in client.workers()])
    assert client.http.post("/reset_prefix_cache").json() == {"success": True}


def test_bad_options_are_refused_by_name_and_change_nothing(fleet):
    for path, body, name in [
        ("/pause?mode=later", None, "mode"),
        ("/pause?mode=keep&mode=abort", None, "mode"),
        ("/pause?mod=keep", None, "mod"),
        ("/sleep?level=3", None, "level"),
        ("/wake_up?tags=cache", None, "tags"),
        ("/pause_generation", {"mode": "keep"}, "mode"),
        ("/release_memory_occupation", {"tags": ["weights"]}, "tags"),
    ]:
        assert name in refusal_of(fleet.http.post(path, json=body))
    assert fleet.http.get("/flush_cache", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert fleet.http.get("/is_paused").json() == {"is_paused": False}


def test_an_abort_ends_the_named_calls_or_all(client, worker):
    def finish(call):
        return call.result().json()["choices"][0]["finish_reason"]

    def generate(name):
        body = {"request_id": name, "token_ids": [5, 6], "sampling_params": {}}
        return client.http.post("/inference/v1/generate", json=body)

    worker.held = True
    with ThreadPoolExecutor(2) as pool:
        first, second = (pool.submit(generate, name) for name in "ab")
        eventually(lambda: len(worker.submissions) == 2)
        assert client.http.get("/load").json() == {"server_load": 2}
        client.http.post("/abort_requests", json={"request_ids": ["generate-tokens-a"]})
        assert (finish(first), second.done()) == ("abort", False)
        eventually(lambda: client.http.get("/load").json() == {"server_load": 1})
        assert client.http.post("/abort_requests", json={}).json() == {"status": "aborted", "aborted": 1}
        assert finish(second) == "abort"


def test_info_describes_the_whole_fleet(fleet):
    for worker, running in zip(fleet.canned, (3, 4), strict=True):
        worker.description.capabilities.max_running, worker.description.dtype = running, "bfloat16"
        fleet.add_worker(worker.url)
    info = fleet.http.get("/server_info?config_format=json").json()
    model = info["vllm_config"]["model_config"]
    assert (model["dtype"], model["max_model_len"]) == ("torch.bfloat16", worker.description.model.context_length)
    assert (info["max_running_requests"], info["tp_size"]) == (7, 2)
    assert fleet.http.get("/openapi.json").json()["paths"]["/flush_cache"] == {"get": {}, "post": {}}


def test_info_has_no_secret_and_no_workers_address(serve, stack, tiny_llama):
    servers = FakeSglang(tiny_llama, api_key="canary"), vllm.StandIn(tiny_llama)
    servers[1].settings["model_config"]["hf_token"] = "canary"
    for serving in (servers[0].listening(), servers[1].serve()):
        stack.enter_context(in_process(serving))
    client = serve(*servers, engine_token="canary")
    for path in INFO.split():
        text = client.http.get(path).raise_for_status().text
        assert "canary" not in text and "127.0.0.1" not in text
