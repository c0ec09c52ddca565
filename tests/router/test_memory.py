"""Calls share the router's memory budget: they wait for it, and those that hog it are dropped."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx2
import pytest

from rolltap._wire.channels import MIB
from rolltap._wire.errors import from_rpc
from rolltap.router import app
from rolltap.serving.process import memory_budget
from rolltap.v1.generation_pb2 import GenerateRequest
from rolltap.v1.generation_pb2_grpc import GenerationServiceStub
from tests.support.services import eventually, run

PADDED = json.dumps({"input_ids": [1]}).encode() + b" " * (4 * MIB)  # it reserves half of the budget


@pytest.fixture
def client(canned, connect, stack, monkeypatch):
    """A router with a budget of 32 MiB, which is in `client.budget`."""
    budget = memory_budget.MemoryBudget(32)
    monkeypatch.setattr(app, "MemoryBudget", lambda limit_mb: budget)
    client = connect(worker := canned(), http_port=0)
    client.worker, client.budget = worker, budget
    client.http = stack.enter_context(
        httpx2.Client(base_url=f"http://{client.address.http}", trust_env=False, timeout=60)
    )
    return client


def start_upload(stack, client, body=PADDED, sent=10):
    """Sends the start of a request, and returns its socket."""
    host, _, port = client.address.http.rpartition(":")
    connection = stack.enter_context(socket.create_connection((host, int(port))))
    connection.sendall(b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body))
    connection.sendall(body[:sent])
    return connection


def never_read(stack, client, megabytes):
    options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    channel = stack.enter_context(grpc.insecure_channel(client.address, options))
    request = GenerateRequest(
        prompts=[{"token_ids": {"ids": [1]}}], sampling={"max_tokens": 1000 * megabytes}, outputs={"top_logprobs": 128}
    )
    return GenerationServiceStub(channel).Generate(request)


def ending(call):
    try:
        return sum(bool(chunk.finish_reason) for reply in call for chunk in reply.chunks)
    except grpc.RpcError as failure:
        return from_rpc(failure, "").reason


def test_a_large_request_waits_for_room_while_small_ones_pass(client, stack, monkeypatch):
    monkeypatch.setattr(memory_budget, "STALL_SECONDS", 1000)
    first = start_upload(stack, client)
    eventually(lambda: client.budget.used)
    with ThreadPoolExecutor() as pool:
        over_http = pool.submit(client.http.post, "/generate", content=PADDED)
        over_grpc = pool.submit(client.generate, [[300] * 1_000_000])
        eventually(lambda: client.budget.waiting == 2)
        assert client.http.post("/generate", json={"input_ids": [1]}).status_code == 200
        assert len(client.generate([[1]])) == 1
        first.sendall(PADDED[10:])
        assert first.recv(12) == b"HTTP/1.1 200"
        assert (over_http.result().status_code, len(over_grpc.result())) == (200, 1)
    eventually(lambda: not client.budget.used)


def test_a_request_that_finds_no_room_is_refused(client, stack, monkeypatch):
    monkeypatch.setattr(memory_budget, "STALL_SECONDS", 1000)
    monkeypatch.setattr(memory_budget, "WAIT_SECONDS", 0.05)
    start_upload(stack, client)
    eventually(lambda: client.budget.used)
    response = client.http.post("/generate", content=PADDED)
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    assert "--memory-budget-mb" in response.text


def test_a_stalled_upload_gives_way(client, stack, monkeypatch):
    monkeypatch.setattr(memory_budget, "STALL_SECONDS", 0.5)
    stalled = start_upload(stack, client)
    eventually(lambda: client.budget.used)
    assert client.http.post("/generate", content=PADDED).status_code == 200
    assert stalled.recv(12) == b"HTTP/1.1 429"


def test_stalled_readers_are_dropped_and_told_and_the_rest_lose_nothing(client, stack):
    calls = [never_read(stack, client, 14) for _ in range(3)]
    eventually(lambda: client.budget.refusals and not client.worker.running)
    assert client.budget.used <= client.budget.limit
    assert len(client.generate([[1]])) == 1
    ends = list(map(ending, calls))
    assert 1 in ends
    assert set(ends) - {1} in ({"OVERLOADED"}, {"SLOW_READER"}, {"OVERLOADED", "SLOW_READER"})
    eventually(lambda: not client.budget.used)


def test_a_stalled_http_reader_is_cut_off_when_its_memory_is_needed(client, stack, monkeypatch):
    monkeypatch.setattr(memory_budget, "STALL_SECONDS", 0.5)
    body = {"input_ids": [1], "top_logprobs_num": 128, "sampling_params": {"max_new_tokens": 6000}}
    stalled = start_upload(stack, client, json.dumps(body).encode(), sent=None)
    assert stalled.recv(12) == b"HTTP/1.1 200"
    assert client.http.post("/generate", content=PADDED).status_code == 200
    rest = b"".join(iter(lambda: stalled.recv(MIB), b""))
    assert not rest.endswith(b"0\r\n\r\n")


def test_a_whole_reply_that_outgrows_the_budget_fails_alone(client):
    body = {"input_ids": [1], "top_logprobs_num": 128, "sampling_params": {"max_new_tokens": 50_000}}
    response = client.http.post("/generate", json=body)
    assert (response.status_code, "--memory-budget-mb" in response.text) == (429, True)
    assert len(client.generate([[1]])) == 1
    eventually(lambda: not client.budget.used)


def test_a_large_output_does_not_start_while_the_budget_is_full(client):
    async def on_loop(action):
        action()

    account = client.budget.account()
    run(on_loop(lambda: account.charge(30 * MIB)))
    with ThreadPoolExecutor() as pool:
        large = pool.submit(client.generate, [[2]], max_tokens=2000, top_logprobs=128)
        eventually(lambda: client.budget.waiting)
        assert (len(client.generate([[1]])), len(client.worker.submissions)) == (1, 1)
        run(on_loop(account.close))
        assert len(large.result()[0].token_ids) == 2000
