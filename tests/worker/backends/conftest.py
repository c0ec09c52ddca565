"""Fixtures for the suite in this folder, which every backend in the registry must pass.

Its tests use only the worker's gRPC contract, and take their expected values from plain transformers forward passes.
Tests of one backend's internals go in a subfolder. A real engine is slow to start, so all tests share three workers.
"""

from contextlib import ExitStack
from functools import cache, partial

import grpc
import pytest

from rolltap.worker import app
from rolltap.worker.backend import BACKENDS
from tests.engines.processes import ENGINES, needs
from tests.engines.workers import TWO_RANKS, worker_with_sink
from tests.worker.backends.driver import Driver, StallingSink
from tests.worker.calls import start
from tests.worker.harness import PAGE_MB, two_versions


@pytest.fixture(params=[pytest.param(name, marks=needs(name) if name in ENGINES else ()) for name in BACKENDS])
def backend(request):
    return request.param


def pytest_collection_modifyitems(items):
    """The engines' venvs are built for the CPU."""

    def is_on_gpu(item):
        return hasattr(item, "callspec") and item.callspec.params.get("device") == "cuda"

    items[:] = [item for item in items if not (item.get_closest_marker("engines") and is_on_gpu(item))]


@pytest.fixture(scope="session")
def shared_worker(tmp_path_factory):
    """Starts each worker once for the whole suite. One that fails to start is not tried again."""
    started = {}
    with ExitStack() as stack:

        def open_worker(backend, **settings):
            sink, settings = StallingSink(), {"telemetry": "unused", **settings}
            if backend in ENGINES:
                log = tmp_path_factory.mktemp(backend) / "worker.log"
                address = stack.enter_context(worker_with_sink(backend, sink, log, **settings))
            else:
                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr(app, "Sender", lambda *_, **__: sink)
                    address = stack.enter_context(start(backend=backend, **settings)).address
            return stack.enter_context(grpc.insecure_channel(address)), sink, address

        def shared_worker(backend, **settings):
            if (key := repr((backend, settings))) not in started:
                started[key] = None
                started[key] = open_worker(backend, **settings)
            return started[key] or pytest.fail("this worker failed to start in an earlier test")

        yield shared_worker


@pytest.fixture
def worker_for(shared_worker, backend, device):
    """Gives a Driver for a model and settings. `pages` is the KV cache's size, in 16 tokens of the tiny Llama."""
    with ExitStack() as stack:

        def worker_for(model, pages=1024, **settings):
            cache_mb = (pages + 0.5 + (backend == "vllm")) * PAGE_MB  # vLLM keeps one page for padding
            channel, sink, address = shared_worker(
                backend, model=model, device=device, kv_cache_mb=cache_mb, **settings
            )
            driver = Driver(channel, model, sink)
            driver.address = address
            stack.callback(driver.reset)
            return driver

        yield worker_for


@pytest.fixture
def worker(worker_for, tiny_llama):
    """On an engine, only this worker has LoRA turned on."""
    return worker_for(tiny_llama, max_step_tokens=100, max_unsent_mb=1, max_adapters=2, max_adapter_rank=8)


@pytest.fixture
def cramped(worker_for, tiny_llama):
    """A worker that prefills in chunks, and must preempt once its rollouts have over 112 tokens in all.

    Its capture buffer is too small for a whole pass with every hook.
    """
    return worker_for(tiny_llama, pages=7, max_step_tokens=9, capture_buffer_mb=0.03)


@pytest.fixture(scope="session")
def moe_versions(tmp_path_factory):
    return cache(partial(two_versions, tmp_path_factory, "qwen3_moe", tie_word_embeddings=False))


@pytest.fixture
def moe(request, moe_versions):
    """Two versions of a mixture of experts. It has a dense layer, except on SGLang, whose Qwen3-MoE cannot have one."""
    on_sglang = "backend" in request.fixturenames and request.getfixturevalue("backend") == "sglang"
    return moe_versions(mlp_only_layers=None) if on_sglang else moe_versions()


@pytest.fixture
def moe_worker(worker_for, backend, moe):
    """On an engine, it runs on two tensor-parallel ranks."""
    return worker_for(moe[0], max_step_tokens=7, backend_options=TWO_RANKS.get(backend, {}))


@pytest.fixture(params=["cramped", "moe_worker"])
def dense_or_moe(request, backend, device):
    return request.getfixturevalue(request.param)
