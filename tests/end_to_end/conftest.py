import pytest

from rolltap.client import Client, TelemetryClient
from tests.support.canned import router
from tests.support.services import process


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
