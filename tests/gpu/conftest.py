"""The checks of `make test-gpu`. `make test-slow` runs them on a CPU with a tiny model, so that they keep working."""

from contextlib import ExitStack

import grpc
import pytest

from rolltap.worker import app
from tests.worker.backends.driver import Driver, StallingSink
from tests.worker.calls import start
from tests.worker.conftest import needs_gpu


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture
def start_worker(monkeypatch, device):
    with ExitStack() as stack:

        def start_worker(model, **settings):
            sink = StallingSink()
            monkeypatch.setattr(app, "Sender", lambda *_, **__: sink)
            server = stack.enter_context(start(model, device, dtype="bfloat16", telemetry="unused", **settings))
            driver = Driver(stack.enter_context(grpc.insecure_channel(server.address)), model, sink)
            stack.callback(driver.call.requests.put, None)
            return driver

        yield start_worker
