"""verl's own managers and agent worker, in one process. No Ray cluster starts: calls of actors become plain calls."""

import os
import pickle
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

os.environ["VERL_USE_EXTERNAL_MODULES"] = "rolltap.integrations.verl"

from hydra import compose, initialize_config_module
from verl.experimental.agent_loop import AgentLoopWorker
from verl.workers.rollout import router
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.llm_server import LLMServerManager

from rolltap.cli.children import Child
from rolltap.client import Client
from tests.support.services import run
from tests.trainers.policy import save_policy


class Service(Child):
    """Runs in .venv, since the router and the worker need a later transformers than verl allows."""

    def _program(self):
        return [str(Path(__file__).parents[3] / ".venv/bin/python"), *super()._program()[1:]]


class LocalActor:
    """Stands in for the handle of a Ray actor. A result is pickled, as it is on its way out of an actor."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        def remote(*arguments, **keywords):
            return Done(pickle.loads(pickle.dumps(getattr(self._target, name)(*arguments, **keywords))))

        return SimpleNamespace(remote=remote)


class Done:
    def __init__(self, value):
        self._value = value

    def __await__(self):
        yield from ()
        return self._value


@pytest.fixture(scope="package")
def new_policy(tmp_path_factory):
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return lambda seed: save_policy(tmp_path_factory.mktemp("policy"), "qwen3_moe", seed, **experts)


@pytest.fixture(scope="package")
def policy(new_policy):
    return new_policy(0)


@pytest.fixture(scope="package")
def start():
    """Starts a service, and returns its address."""
    with ExitStack() as stack:

        def start(name, *flags):
            service = Service(name, ["--port", 0, *flags])
            stack.callback(service.stop)
            return service.wait_until_ready()

        yield start


@pytest.fixture(scope="package")
def store_address(start, tmp_path_factory):
    return start("telemetry", "--data-dir", tmp_path_factory.mktemp("telemetry"))


@pytest.fixture(scope="package")
def address(start, policy, store_address, tmp_path_factory):
    worker = start("worker", "--model", policy, "--device", "cpu")
    flags = ["--model", policy, "--telemetry", store_address, "--data-dir", tmp_path_factory.mktemp("router")]
    return start("router", "--worker", f"grpc://{worker}", *flags)


@pytest.fixture
def client(address, policy):
    with Client(address) as client:
        client.update_weights(policy, version="first")
        yield client


@pytest.fixture(scope="package")
def rank_0(tmp_path_factory):
    store = f"file://{tmp_path_factory.mktemp('ranks')}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def launch(monkeypatch, rank_0, policy, address, client):
    """Sets verl up as its trainer does, from its own defaults and the given settings of `actor_rollout_ref`."""
    monkeypatch.setattr(
        router, "get_router_handle", lambda servers, **_: LocalActor(router.GlobalRequestLoadBalancer(servers))
    )

    async def start(config):
        rollout, model = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model
        servers = await LLMServerManager.create(config, SimpleNamespace(world_size=4, workers=[None] * 4))
        sender = get_rollout_class(rollout.name, rollout.mode)(config=rollout, model_config=model, device_mesh=None)
        return SimpleNamespace(servers=servers, sender=sender, agents=AgentLoopWorker(config, servers.get_client()))

    def launch(*settings):
        usual = [
            f"model.path={policy}",
            "rollout.name=rolltap",
            "rollout.calculate_log_probs=True",
            "rollout.full_determinism=True",
            "rollout.temperature=0.8",
            "rollout.prompt_length=800",
            "rollout.response_length=12",
            f"rollout.engine_kwargs.rolltap.router='{address}'",
        ]
        with initialize_config_module("verl.trainer.config", version_base=None):
            return run(start(compose("ppo_trainer", [f"++actor_rollout_ref.{each}" for each in [*usual, *settings]])))

    return launch
