"""Miles is not installed here, so a stand-in has the parts of each version that the integration touches."""

import asyncio
import sys
from argparse import ArgumentParser, Namespace
from types import SimpleNamespace

import httpx2
import pydantic
import pytest

from rolltap.client import TelemetryClient
from rolltap.integrations import miles
from tests.support.services import eventually
from tests.trainers.policy import save_policy, served


class Instance(pydantic.BaseModel, frozen=True, extra="forbid"):
    addr: str
    instance_id: str | None = None


class ExternalInstance(Instance, frozen=True):
    external_addr: str


# For each version: what Miles writes on its arguments, and the addresses that it then gives a session and its agent.
VERSIONS = {
    "ports": (
        {"session_server_ip": "own", "session_server_ports": [1, 2]},
        lambda args: [f"{args.session_server_ip}:{port}" for port in args.session_server_ports],
    ),
    "addrs": ({"session_server_addrs": ["own:1", "own:2"]}, lambda args: args.session_server_addrs),
    "external addrs": (
        {"session_server_addrs": ["own:1"], "session_server_external_addrs": ["outer:1"]},
        lambda args: args.session_server_addrs + args.session_server_external_addrs,
    ),
    "instances": (
        {"session_server_instances": [Instance(addr="own:1")]},
        lambda args: [each.addr for each in args.session_server_instances],
    ),
    "external instances": (
        {"session_server_instances": [ExternalInstance(addr="own:1", external_addr="outer:1")]},
        lambda args: [name for each in args.session_server_instances for name in (each.addr, each.external_addr)],
    ),
}


@pytest.fixture
def agentic(monkeypatch):
    async def generate(given):
        return given.addresses(given.args)

    generate.add_arguments = lambda parser: parser.add_argument("--custom-agent-function-path")
    hub = SimpleNamespace(agentic_tool_call=SimpleNamespace(generate=generate))
    monkeypatch.setitem(sys.modules, "miles.rollout.generate_hub", hub)


@pytest.mark.parametrize("version", VERSIONS)
async def test_sessions_go_to_the_router(agentic, version):
    written, addresses = VERSIONS[version]
    miles.connect(args := Namespace(), "http://[::1]:7480/")
    assert args.sglang_model_routers == {"default": ("[::1]", 7480)}
    vars(args).update(written)
    for _ in range(2):
        assert set(await miles.generate(SimpleNamespace(args=args, addresses=addresses))) == {"[::1]:7480"}


async def test_the_agents_flags_are_kept_and_a_session_server_is_needed(agentic):
    miles.generate.add_arguments(parser := ArgumentParser())
    miles.connect(args := parser.parse_args(["--custom-agent-function-path", "my.agent"]), "http://router:7480")
    with pytest.raises(RuntimeError, match="--use-session-server"):
        await miles.generate(SimpleNamespace(args=args))


@pytest.mark.parametrize("lora", [{"lora_rank": 8}, {"lora_adapter_path": "adapter"}])
async def test_sessions_that_would_miss_miless_adapter_are_refused(agentic, lora):
    written, addresses = VERSIONS["ports"]
    miles.connect(args := Namespace(**written, **lora), "http://router:7480")
    with pytest.raises(RuntimeError, match="base weights"):
        await miles.generate(SimpleNamespace(args=args))
    args.lora_train_only = True
    assert await miles.generate(SimpleNamespace(args=args, addresses=addresses)) == ["router:7480"]


@pytest.mark.slow
def test_a_named_run_labels_sessions_and_single_turns(monkeypatch, telemetry, tmp_path):
    utils = SimpleNamespace(http_utils=SimpleNamespace())

    async def post(path, body):
        return (await utils.http_utils._http_client.post(client.url + path, json=body)).raise_for_status().json()

    async def agent(_):
        session = (await post("/sessions", {}))["session_id"]
        turn = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        await post(f"/sessions/{session}/v1/chat/completions", turn)

    def single_turn(_):
        return post("/generate", {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 1}})

    hub = {"agentic_tool_call": SimpleNamespace(generate=agent), "single_turn": SimpleNamespace(generate=single_turn)}
    monkeypatch.setitem(sys.modules, "miles.rollout.generate_hub", SimpleNamespace(**hub))
    monkeypatch.setitem(sys.modules, "miles.utils", utils)
    run = f"{tmp_path.name}, é=1"

    async def step():
        miles.connect(args := Namespace(**VERSIONS["addrs"][0]), client.url, run=run)
        calls = [(miles.generate, 0, False), (miles.generate_single_turn, 1, False), (miles.generate, None, True)]
        async with httpx2.AsyncClient(trust_env=False, timeout=60) as utils.http_utils._http_client:
            await asyncio.gather(
                *(
                    generate(
                        SimpleNamespace(args=args, sample=SimpleNamespace(group_index=group), evaluation=evaluation)
                    )
                    for generate, group, evaluation in calls
                )
            )

    with served(policy := save_policy(tmp_path), telemetry=telemetry) as client, TelemetryClient(telemetry) as store:
        asyncio.run(step())
        eventually(lambda: len(list(store.requests(model=policy))) == 3)
        found = {
            (each.labels["run"], each.labels.get("group"), bool(each.session_id))
            for each in store.requests(model=policy)
        }
    assert found == {(run, f"{run}/0", True), (run, f"{run}/1", False), (f"{run}/eval", None, True)}
    with pytest.raises(ValueError, match="--use-distributed-post"):
        miles.connect(Namespace(use_distributed_post=True), "http://a:1", run="a")


def test_each_of_several_models_needs_a_router():
    args = Namespace(sglang_config="models.yaml")
    with pytest.raises(ValueError, match="--sglang-config"):
        miles.connect(args, "http://a:1")
    miles.connect(args, {"actor": "http://a:1", "ref": "http://b:2"})
    assert (args.sglang_router_ip, args.sglang_router_port, args.sglang_model_routers["ref"]) == ("a", 1, ("b", 2))


@pytest.mark.parametrize("url", ["router:7480", "http://router", "https://a:1", "http://a:1/models/b", "http://u@a:1"])
def test_an_address_that_miles_cannot_use_is_refused(url):
    with pytest.raises(ValueError, match="http://HOST:PORT"):
        miles.connect(Namespace(), url)
