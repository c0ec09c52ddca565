"""Routers that stop or age their connections, and clients that ride that out."""

import asyncio
import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from typer.testing import CliRunner

from rolltap.cli.main import app
from rolltap.client import AsyncClient, Client, InvalidRequestError, TelemetryClient, UnavailableError
from rolltap.router.fleet import members
from rolltap.serving.process.lifecycle import LINGER_SECONDS, Lifecycle
from tests.support.balancer import balancer
from tests.support.canned import canned_arrays, router
from tests.support.services import eventually, in_process, run
from tests.support.valkey import free_port

PROMPT = [5, 6, 7]
TOKENS = canned_arrays(PROMPT, 0, 6, 0)["token_ids"].tolist()
FOR_EVER = 86_400  # a test that waits for this meets the suite's timeout


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def stoppable(stack):
    """Starts a router. Its address has `stop`."""

    def start(*workers, **lifecycle):
        own = stack.enter_context(ExitStack())
        address = own.enter_context(router(*workers, http_port=0, lifecycle=Lifecycle(**lifecycle)))
        address.stop = own.close
        return address

    return start


def refuses(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))) != 0


def test_a_stopping_router_finishes_its_calls_on_both_ports(canned, stoppable, pool):
    worker = canned()
    worker.held = True
    address = stoppable(worker, stop_seconds=FOR_EVER)
    body = json.dumps({"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 6}}).encode()
    with Client(address, retry_seconds=0) as client, closing(http.client.HTTPConnection(address.http)) as web:
        web.request("POST", "/generate", body[:9], {"Content-Length": len(body), "Content-Type": "application/json"})
        call = pool.submit(client.generate, [PROMPT], max_tokens=6)
        eventually(lambda: worker.running)
        stopping = pool.submit(address.stop)
        eventually(lambda: refuses(address) and refuses(address.http))
        web.send(body[9:])
        time.sleep(1.5 * LINGER_SECONDS)
        worker.held = False
        assert call.result()[0].token_ids.tolist() == TOKENS
        reply = web.getresponse()
        assert (json.load(reply)["output_ids"], reply.headers["Connection"]) == (TOKENS, "close")
        stopping.result()


def test_watchers_and_silent_peers_do_not_hold_up_a_stop(canned, stoppable):
    address = stoppable(canned(), stop_seconds=FOR_EVER)
    with ExitStack() as peers:
        for each in (address, address.http):
            peers.enter_context(socket.create_connection(("127.0.0.1", int(each.rpartition(":")[2]))))
        watch = HealthStub(peers.enter_context(grpc.insecure_channel(address))).Watch(HealthCheckRequest())
        first = next(watch)
        address.stop()
        assert (first.status, next(watch).status) == (first.SERVING, first.NOT_SERVING)


def test_a_call_that_is_cut_starts_over_and_a_stream_that_has_begun_fails(canned, stoppable, pool):
    held, other = canned(), canned()
    held.held = True
    first, second = stoppable(held, stop_seconds=0), stoppable(other)
    backends = [first]
    with in_process(balancer(backends)) as address, Client(address, retry_seconds=60) as client:
        held.script = lambda submission, index: [9] * 6  # none of these may reach the result
        stream = client.stream([PROMPT], max_tokens=6)
        next(stream)
        call = pool.submit(client.generate, [PROMPT], max_tokens=6)
        eventually(lambda: len(held.running) == 2)
        backends[:] = [second]
        first.stop()
        assert [rollout.token_ids.tolist() for rollout in call.result()] == [TOKENS]
        with pytest.raises(UnavailableError):
            list(stream)
        assert [piece.token_ids[0] for piece in client.stream([PROMPT], max_tokens=6)] == TOKENS
        assert len(other.submissions) == 2


def test_an_old_connection_finds_a_new_replica_and_keeps_its_call(canned, stoppable):
    old, new = canned(), canned()
    backends = [stoppable(old, max_connection_age=0.2)]
    with in_process(balancer(backends)) as address, Client(address, retry_seconds=0) as client:
        old.held = True
        stream = client.stream([PROMPT], max_tokens=6)
        pieces = [next(stream)]
        backends.append(stoppable(new, max_connection_age=0.2))
        while not new.submissions:
            client.generate([PROMPT], max_tokens=1)
        old.held = False
        assert [piece.token_ids[0] for piece in [*pieces, *stream]] == TOKENS


def test_an_old_http_connection_is_closed_after_a_reply(canned, stoppable):
    def keeps_alive(web):
        web.request("GET", "/health")
        reply = web.getresponse()
        assert json.load(reply) == {"status": "ok"}
        return not reply.will_close

    worker = canned()
    with closing(http.client.HTTPConnection(stoppable(worker, max_connection_age=0.1).http)) as web:
        eventually(lambda: not keeps_alive(web))
    with closing(http.client.HTTPConnection(stoppable(worker, max_connection_age=0).http)) as web:
        assert keeps_alive(web) and keeps_alive(web)


def test_calls_take_turns_over_the_addresses_of_one_target(canned, stoppable):
    workers = canned(), canned()
    with Client("ipv4:" + ",".join(stoppable(worker) for worker in workers)) as client:
        eventually(lambda: client.generate([PROMPT]) and all(len(worker.submissions) > 2 for worker in workers))


def test_calls_take_turns_over_several_addresses_and_pass_over_those_that_are_down(canned, stoppable):
    workers = canned(), canned()
    first, second = (stoppable(worker) for worker in workers)
    with Client(f"{first}, {second}", retry_seconds=0) as client:
        for _ in range(4):
            client.generate([PROMPT])
        assert [len(worker.submissions) for worker in workers] == [2, 2]
        first.stop()
        for _ in range(4):
            client.generate([PROMPT])
        assert [len(worker.submissions) for worker in workers] == [2, 6]

    async def with_a_new_client():
        async with AsyncClient(f"{first},{second}") as client:
            return await client.update_weights("/weights", version="1")

    assert [result.error for result in run(with_a_new_client())] == [None]


def test_an_address_that_never_answered_is_not_waited_for():
    address = f"127.0.0.1:{free_port()}"
    with Client(address, retry_seconds=FOR_EVER) as client, pytest.raises(UnavailableError, match=address):
        client.generate([PROMPT])
    with TelemetryClient(address, retry_seconds=FOR_EVER) as store, pytest.raises(UnavailableError, match=address):
        store.request("r")
    with pytest.raises(InvalidRequestError, match="commas"):
        Client(f"{address},")


def test_a_stopping_worker_outlives_its_dns_entry(canned, connect, monkeypatch):
    worker, answers = canned(), []
    found = {worker.url}

    async def resolve(name):
        answers.append(set(found))
        return answers[-1]

    monkeypatch.setattr(members, "resolve", resolve)
    client = connect("dns+grpc://workers:1", health_interval=0.01)
    worker.held = True
    stream = client.stream([PROMPT], max_tokens=6)
    pieces = [next(stream)]
    worker.description.stopping = True
    eventually(lambda: client.workers()[0].state == "draining")
    found.clear()
    eventually(lambda: answers[-2:] == [set(), set()])
    worker.held = False
    assert [piece.token_ids[0] for piece in [*pieces, *stream]] == TOKENS
    worker.description.stopping = False
    eventually(lambda: not client.workers())


def test_the_generate_command_rides_out_a_restart(canned, stoppable, pool, monkeypatch):
    monkeypatch.setattr(asyncio, "run", run)  # grpc.aio wants the one loop of this process
    held = canned()
    held.held = True
    backends = [stoppable(held, stop_seconds=0)]

    def restart():
        eventually(lambda: len(held.running) == 3)
        backends[0].stop()
        backends[0] = stoppable(canned())

    with in_process(balancer(backends)) as address:
        pool.submit(restart)
        arguments = ["generate", "--router", address, "--max-tokens", "6", "-"]
        result = CliRunner().invoke(app, arguments, input=f"{PROMPT}\n" * 3)
    assert [json.loads(line)["token_ids"] for line in result.stdout.splitlines()] == [TOKENS] * 3
