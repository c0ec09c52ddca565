"""The router's control and info routes answer as the engines' own do."""

import httpx2
import pytest

from rolltap.client import Client
from tests.engines.stock.servers import KEY, RAW, SGLANG, on
from tests.engines.stock.test_control import assert_serves
from tests.support.canned import router

VLLM_STEPS = """
    GET /is_paused, POST /pause?mode=keep&clear_cache=false, GET /is_paused, GET /is_sleeping, POST /resume,
    POST /pause, POST /resume, POST /reset_prefix_cache, POST /reset_mm_cache, POST /reset_encoder_cache,
    POST /sleep?level=1, GET /is_sleeping, GET /is_paused, POST /wake_up?tags=weights, GET /is_sleeping,
    POST /wake_up?tags=kv_cache, GET /is_sleeping, POST /sleep?level=0, POST /wake_up, GET /is_paused,
    POST /abort_requests, GET /load
"""
SGLANG_STEPS = """
    GET /ready, POST /pause_generation, GET /ready, POST /release_memory_occupation, POST /resume_memory_occupation,
    POST /continue_generation, GET /ready
"""


@pytest.fixture
def routed(server):
    with (
        router(server, engine_token=KEY, health_timeout=120, http_port=0) as address,
        httpx2.Client(base_url=f"http://{address.http}", timeout=None, trust_env=False) as routed,
    ):
        routed.address = address
        yield routed


def replies(http, steps):
    def reply(method, path):
        got = http.request(method, path, json={} if method == "POST" else None)
        return path, got.status_code, got.json() if got.content else ""

    return [reply(*step.split()) for step in steps.split(",")]


def assert_agrees(ours, theirs, same):
    """Each of our keys is one of the engine's, with a value of its type, and with its value if `same` has the key."""
    for key, value in ours.items():
        if isinstance(value, dict) and theirs[key] is not None:
            assert_agrees(value, theirs[key], same)
        elif key in same.split():
            assert value == theirs[key], key
        else:
            assert None in (value, theirs[key]) or type(value) is type(theirs[key]), key


@on(SGLANG, RAW, stand_ins=False)
def test_control_routes_give_the_engines_replies(server, direct, routed, weights):
    steps = SGLANG_STEPS if server.setup == SGLANG else VLLM_STEPS
    assert replies(routed, steps) == replies(direct, steps)
    with Client(routed.address) as client:
        assert_serves(client, weights[0], "default")


@on(SGLANG, stand_ins=False)
def test_sglangs_info(direct, routed):
    def both(path):
        return [http.get(path).raise_for_status() for http in (routed, direct)]

    same = "served_model_name weight_version is_generation disaggregation_mode dtype max_req_input_len tp_size pp_size"
    for path in ("/model_info", "/get_model_info", "/get_server_info"):
        ours, theirs = (reply.json() for reply in both(path))
        # An earlier test's update may have left a stamp on the server, of which the router gives the name.
        name = direct.get("/model_info").json()["weight_version"].partition("@")[0]
        assert_agrees(ours, theirs | direct.get("/model_info").json() | {"weight_version": name}, same)
    assert_agrees(*(reply.json()["loads"][0] for reply in both("/v1/loads?include=core")), "dp_rank num_running_reqs")
    assert all(reply.text.startswith("Cache flushed.\n") for reply in both("/flush_cache"))


@on(RAW, stand_ins=False)
def test_vllms_info(direct, routed):
    ours, theirs = (http.get("/server_info?config_format=json").json()["vllm_config"] for http in (routed, direct))
    assert_agrees(ours, theirs, "served_model_name dtype max_model_len max_num_seqs data_parallel_size")
    assert routed.get("/version").json()["version"].split("+")[0] == direct.get("/version").json()["version"]
    ours, theirs = (http.post("/sleep?level=3") for http in (routed, direct))
    assert ours.status_code == theirs.status_code
    assert_agrees(ours.json(), theirs.json(), "code")
