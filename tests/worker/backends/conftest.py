"""Fixtures for the suite in this folder, which every backend in the registry must pass.

Its tests use only the worker's gRPC contract, and take their expected values from plain transformers forward passes.
Tests of one backend's internals go in a subfolder.
"""

from contextlib import ExitStack
from functools import cache

import grpc
import pytest

from rolltap.worker import app
from tests.worker.backends.driver import Driver, StallingSink
from tests.worker.calls import start
from tests.worker.harness import (
    PAGE_MB,
    two_versions,
)


@pytest.fixture(params=["torch"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def shared_worker():
    """Starts each worker once for the whole suite, because a real engine is slow to start."""
    with ExitStack() as stack:

        @cache
        def shared_worker(backend, device, model, **settings):
            sink = StallingSink()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(app, "Sender", lambda *_, **__: sink)
                server = stack.enter_context(start(model, device, backend=backend, telemetry="unused", **settings))
            return stack.enter_context(grpc.insecure_channel(server.address)), sink, server.address

        yield shared_worker


@pytest.fixture
def worker_for(shared_worker, backend, device):
    """Gives a Driver for a model and settings. `pages` is the KV cache's size, in 16 tokens of the tiny Llama."""
    with ExitStack() as stack:

        def worker_for(model, pages=1024, **settings):
            channel, sink, address = shared_worker(
                backend, device, model, kv_cache_mb=(pages + 0.5) * PAGE_MB, **settings
            )
            driver = Driver(channel, model, sink)
            driver.address = address
            stack.callback(driver.reset)
            return driver

        yield worker_for


@pytest.fixture
def worker(worker_for, tiny_llama):
    return worker_for(tiny_llama)


@pytest.fixture
def cramped(worker_for, tiny_llama):
    """A worker that prefills in chunks, and must preempt once its rollouts have over 112 tokens in all."""
    return worker_for(tiny_llama, pages=7, max_step_tokens=9)


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    """Two versions of a mixture of experts."""
    return two_versions(tmp_path_factory, "qwen3_moe", tie_word_embeddings=False)


@pytest.fixture
def moe_worker(worker_for, moe):
    return worker_for(moe[0], max_step_tokens=7)
