import shutil
from contextlib import ExitStack

import pytest

from rolltap.client import Client, TelemetryClient
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.end_to_end.updating import worker
from tests.support.canned import router
from tests.support.models import tiny_model
from tests.support.services import eventually, in_process, process
from tests.support.templates import template_path


@pytest.fixture(scope="package")
def workers(tiny_llama, telemetry):
    arguments = ("--model", tiny_llama, "--telemetry", telemetry, "--device", "cpu")
    with process("worker", *arguments) as first, process("worker", *arguments) as second:
        yield [f"grpc://{first.address}", f"grpc://{second.address}"]


@pytest.fixture(scope="package")
def client(workers, telemetry):
    with router(*workers, telemetry=telemetry, health_interval=1) as address, Client(address) as client:
        yield client


@pytest.fixture(scope="package")
def store(telemetry):
    with TelemetryClient(telemetry) as store:
        yield store


@pytest.fixture(scope="package")
def tiny_moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    tiny_model(folder, "qwen3_moe", num_experts=6, num_experts_per_tok=2, moe_intermediate_size=16)
    shutil.copy(template_path("qwen3"), folder / "chat_template.jinja")
    return str(folder)


@pytest.fixture(scope="package")
def moe_worker(tiny_moe, telemetry):
    with in_process(serve(WorkerConfig(tiny_moe, port=0, device="cpu", telemetry=telemetry))) as server:
        yield f"grpc://{server.address}"


@pytest.fixture(scope="module")
def torch_worker(tiny_llama, telemetry):
    config = WorkerConfig(tiny_llama, port=0, device="cpu", telemetry=telemetry, weight_version="default")
    with in_process(serve(config)) as server:
        yield f"grpc://{server.address}"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def connect(stack, telemetry):
    def start(*workers, **settings):
        address = stack.enter_context(router(*workers, **{"telemetry": telemetry, **settings}))
        client = stack.enter_context(Client(address, retry_seconds=0))
        client.address = address
        return client

    return start


@pytest.fixture(scope="package")
def new_llama(tmp_path_factory):
    """Other weights for `tiny_llama`."""
    return tiny_model(tmp_path_factory.mktemp("new"), seed=1)


@pytest.fixture
def fleet(stack, tiny_llama):
    """A client of two workers of its own, which get calls in turn."""
    urls = [stack.enter_context(worker(tiny_llama)) for _ in range(2)]
    address = stack.enter_context(router(*urls, policy="round_robin", http_port=0))
    client = stack.enter_context(Client(address, retry_seconds=0))
    client.address = address
    eventually(lambda: [each.state for each in client.workers()] == ["serving"] * 2)
    return client
