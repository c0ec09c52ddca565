"""Each test runs on a real server in `make test-engines`, and on that server's stand-in in `make test-slow`."""

from contextlib import ExitStack, nullcontext

import httpx2
import pytest

from rolltap.client import Client
from tests.engines.stock import servers
from tests.support.canned import router
from tests.support.models import tiny_model

# SGLang gives every layer experts, and ignores tied embeddings in this family.
_MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "tie_word_embeddings": False}


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """Two versions of a mixture of experts. Every server starts on the first."""
    return [tiny_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", seed, head_dim=32, **_MOE) for seed in (0, 1)]


@pytest.fixture(scope="session")
def real_server(weights, tmp_path_factory):
    """Gives the real server of a set-up, which starts when it is first asked for. All but RAW have LoRA turned on."""
    started = {}
    with ExitStack() as stack:

        def real_server(setup):
            if setup not in started:
                started[setup] = None
                real = servers.real(setup, weights[0], tmp_path_factory.mktemp(setup), lora=setup != servers.RAW)
                started[setup] = stack.enter_context(real)
            return started[setup] or pytest.fail(f"{setup} did not start for an earlier test")

        yield real_server


@pytest.fixture
def server(request, weights, real_server):
    """A test chooses its set-ups with `servers.on`."""
    setup, is_real = request.param
    with nullcontext(real_server(setup)) if is_real else servers.stand_in(setup, weights[0]) as server:
        yield server


@pytest.fixture
def direct(server):
    """Calls the server itself."""
    headers = {"Authorization": f"Bearer {servers.KEY}"}
    with httpx2.Client(base_url=server.url, headers=headers, timeout=None, trust_env=False) as direct:
        yield direct


@pytest.fixture
def client(server, weights):
    """A client of a router in front of the server. The server is put back on its first weights afterwards."""
    settings = {"engine_token": servers.KEY, "health_interval": 0.5, "health_timeout": 120}
    with router(server, **settings) as address, Client(address, retry_seconds=0) as client:
        yield client
        client.abort_all()
        client.wake()
        client.resume()
        if client.add_worker(server.url).weight_version != "default":
            client.update_weights(weights[0], version="default")
