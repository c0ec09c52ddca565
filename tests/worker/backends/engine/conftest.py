from contextlib import ExitStack
from functools import partial

import grpc
import pytest

from rolltap.worker import app
from rolltap.worker.backends.engine.backend import open_engine_backend
from tests.worker.backends.driver import Driver, StallingSink
from tests.worker.backends.engine.stand_in import StandInEngine
from tests.worker.calls import start


@pytest.fixture
def on_stand_in(monkeypatch):
    """Starts a worker on a stand-in engine. Gives its Driver, with the stand-in as `engine`."""
    with ExitStack() as stack:

        def on_stand_in(model, misread=None, **settings):
            sink, engines = StallingSink(), []

            def start_engine(*arguments):
                engines.append(StandInEngine(*arguments, misread))
                return engines[0]

            monkeypatch.setattr(app, "Sender", lambda *_, **__: sink)
            monkeypatch.setattr(app, "find_backend", lambda name: partial(open_engine_backend, start_engine))
            server = stack.enter_context(start(model, **{"telemetry": "unused", **settings}))
            driver = Driver(stack.enter_context(grpc.insecure_channel(server.address)), model, sink)
            stack.callback(driver.call.requests.put, None)
            driver.engine = engines[0]
            return driver

        yield on_stand_in
