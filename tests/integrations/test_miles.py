"""Miles is not installed here, so a stand-in has the parts of each version that the integration touches."""

import sys
from argparse import ArgumentParser, Namespace
from types import SimpleNamespace

import pydantic
import pytest

from rolltap.integrations import miles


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
