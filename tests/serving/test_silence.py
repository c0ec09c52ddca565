"""Peers that go silent. All hops wait together, since each takes the real 20 seconds.

Without keepalive they take from 90 seconds to hours, so the one limit here is generous.
"""

import asyncio
import ctypes
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import orjson
import pytest

from rolltap._wire.credentials import ANONYMOUS
from rolltap.client import Client, RolltapError, UnavailableError
from rolltap.router.engines.http.transport import Transport
from tests.support.canned import CannedWorker, router
from tests.support.gate import gate
from tests.support.services import eventually, in_process, run

pytestmark = pytest.mark.slow

PATIENCE = 75
SO_ATTACH_FILTER = 26
# It holds the GIL in the middle of a stream for longer than a ping may go unanswered.
BUSY_CALLER = """
import ctypes, sys
from rolltap.client import Client
pieces = Client(sys.argv[1]).stream([[1]], max_tokens=3)
next(pieces)
ctypes.PyDLL(None).sleep(22)
print("awake", flush=True)
print(list(pieces)[-1].finish_reason)
"""


def deafen(connection):
    """Makes the kernel drop every packet for this socket, as if its machine were gone."""
    keep_nothing = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    connection.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(keep_nothing)))


def held_fleet(stack, model):
    worker = stack.enter_context(in_process(CannedWorker(model).listening()))
    worker.held = True
    return worker, stack.enter_context(router(worker, http_port=0, health_interval=1, health_timeout=600))


def http_stream(stack, address, tokens):
    connection = stack.enter_context(closing(HTTPConnection(address.http)))
    body = {"prompt": [1], "max_tokens": tokens, "stream": True, "ignore_eos": True, "logprobs": 100}
    connection.request("POST", "/v1/completions", orjson.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    assert response.status == 200 and response.readline().startswith(b"data:")
    return connection.sock, response


def grpc_both_ends(stack, model):
    (worker, address), silent = held_fleet(stack, model), threading.Event()
    stack.callback(silent.clear)
    relay = stack.enter_context(in_process(gate(address, lambda: not silent.is_set())))
    pieces = stack.enter_context(Client(relay)).stream([[1]])
    next(pieces)
    silent.set()
    with pytest.raises(UnavailableError):
        next(pieces)
    eventually(lambda: worker.cancelled)


def grpc_caller_that_is_only_busy(stack, model):
    worker, address = held_fleet(stack, model)
    with subprocess.Popen([sys.executable, "-c", BUSY_CALLER, address], stdout=subprocess.PIPE, text=True) as caller:
        assert caller.stdout.readline() == "awake\n"
        worker.held = False
        assert caller.stdout.read() == "length\n"


def http_caller_that_waits(stack, model):
    worker, address = held_fleet(stack, model)
    deafen(http_stream(stack, address, 4)[0])
    eventually(lambda: worker.cancelled)


def http_caller_with_data_on_its_way(stack, model):
    worker, address = held_fleet(stack, model)
    connection = stack.enter_context(closing(HTTPConnection(address.http)))
    body = {"prompt": [1], "max_tokens": 4, "stream": True, "n": 2}
    connection.request("POST", "/v1/completions", orjson.dumps(body), {"Content-Type": "application/json"})
    connection.getresponse().readline()
    deafen(connection.sock)
    stack.enter_context(Client(address)).abort(worker.submissions[0].rollouts[0].request_id)
    eventually(lambda: worker.cancelled)


def http_engine(stack, model):
    server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    transport = Transport(f"http://127.0.0.1:{server.getsockname()[1]}", model, ANONYMOUS, False)
    stack.callback(lambda: run(transport.close()))

    async def call():
        posting = asyncio.ensure_future(transport.post("/generate", {}))
        deafen(stack.enter_context((await asyncio.to_thread(server.accept))[0]))
        await posting

    with pytest.raises(RolltapError, match="lost the worker"):
        run(call())


def test_every_hop_notices(tiny_llama):
    hops = [
        grpc_both_ends,
        grpc_caller_that_is_only_busy,
        http_caller_that_waits,
        http_caller_with_data_on_its_way,
        http_engine,
    ]

    def try_hop(hop):
        with ExitStack() as stack:
            hop(stack, tiny_llama)

    pool = ThreadPoolExecutor(len(hops))
    futures = {pool.submit(try_hop, hop): hop.__name__ for hop in hops}
    done, waiting = wait(futures, PATIENCE)
    for future in done:
        future.result()
    assert not [futures[future] for future in waiting]
