import asyncio
import math
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

from rolltap.client import AsyncClient, Client, InvalidRequestError, UnavailableError
from tests.support.canned import CannedWorker, canned_arrays, router
from tests.support.services import eventually, in_process, run


@pytest.fixture(scope="module")
def worker(tiny_llama):
    with in_process(CannedWorker(tiny_llama).listening()) as worker:
        yield worker


@pytest.fixture(scope="module")
def address(worker):
    with router(worker) as address:
        yield address


async def test_one_async_client_serves_many_tasks(address):
    async with AsyncClient(address) as client:
        results = await asyncio.gather(*(client.generate([[index]], top_logprobs=2) for index in range(40)))
        with pytest.raises(InvalidRequestError, match="top_logprobs"):
            await client.generate([[1]], top_logprobs=129)
    for index, [rollout] in enumerate(results):
        np.testing.assert_array_equal(rollout.top_logprobs, canned_arrays([index], 0, 4, 2)["top_logprobs"])


@pytest.mark.parametrize("timeout", [math.inf, 1e12, 10**400])
def test_an_endless_timeout_is_no_timeout(address, timeout):
    async def from_asyncio():
        async with AsyncClient(address) as client:
            return await client.generate([[1]], timeout=timeout)

    with Client(address) as client:
        assert client.generate([[1]], timeout=timeout) and client.workers(timeout=timeout)
        assert list(client.stream([[1]], timeout=timeout))
        assert client.create_session(timeout=timeout).turns(timeout=timeout) == []
    assert run(from_asyncio())


@pytest.mark.parametrize("timeout", [math.nan, "5"])
def test_a_timeout_that_is_no_number_is_refused(address, timeout):
    with Client(address) as client, pytest.raises(InvalidRequestError, match="timeout"):
        client.generate([[1]], timeout=timeout)


@pytest.mark.parametrize("variable", ["https_proxy", "http_proxy", "grpc_proxy"])
def test_only_grpcs_own_proxy_variable_counts(worker, monkeypatch, variable):
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        with router(worker) as earlier:
            monkeypatch.setenv(variable, f"http://127.0.0.1:{refusing.getsockname()[1]}")
            if variable == "grpc_proxy":
                with Client(earlier) as client, pytest.raises(UnavailableError):
                    client.workers()
                return
        with router(worker) as later, Client(later) as client:
            assert client.generate([[1]])


async def test_cancelling_a_task_cancels_its_rollouts(worker, address):
    worker.held = True
    async with AsyncClient(address) as client:
        task = asyncio.create_task(client.generate([[1]], n=2))
        await asyncio.to_thread(eventually, lambda: len(worker.running) == 2)
        task.cancel()
        await asyncio.to_thread(eventually, lambda: not worker.running)
    worker.held = False
    assert len(worker.cancelled) == 2


def test_the_blocking_client_works_inside_a_running_loop(address):
    async def notebook_cell():
        with Client(address) as client:
            return client.generate([[1]]), list(client.stream([[1]]))

    [whole], pieces = asyncio.run(notebook_cell())
    assert [piece.token_ids[0] for piece in pieces] == whole.token_ids.tolist()


@pytest.mark.parametrize("prompts", [[[4, 5]], [(4, 5)], np.array([[4, 5]]), torch.tensor([[4, 5]]), [range(4, 6)]])
def test_token_ids_may_come_in_any_container(address, prompts):
    with Client(address) as client:
        [rollout] = client.generate(prompts, max_tokens=np.int64(2), temperature=np.float32(0.5))
    assert (rollout.prompt_token_ids.tolist(), len(rollout.token_ids)) == ([4, 5], 2)


def test_a_lone_string_is_one_prompt(address):
    with Client(address) as client:
        assert len(client.generate("several letters")) == 1


def test_a_router_that_is_down_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with Client(address) as client, pytest.raises(UnavailableError, match=address):
            client.generate(["a"])


def test_the_client_loads_no_heavy_library():
    code = (
        "import sys, rolltap.client; print({'torch', 'transformers', 'chdb', 'clickhouse_connect'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
