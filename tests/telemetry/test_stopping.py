"""A telemetry service that stops, and a sender whose connection ages."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import grpc
import pytest

from rolltap._wire.sender import Sender
from rolltap.client import TelemetryClient, UnavailableError
from rolltap.serving.process.lifecycle import Lifecycle
from rolltap.serving.server import listen
from rolltap.telemetry.app import SERVICE, serve
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.tracking.arrivals import Arrivals
from rolltap.v1.telemetry_pb2 import RequestRecord, WriteRequest, WriteResponse
from rolltap.v1.telemetry_pb2_grpc import TelemetryServiceStub
from tests.support.balancer import balancer
from tests.support.services import eventually, in_process
from tests.telemetry.messages import HOOK, assert_same_bits, batch, values


def test_a_stop_commits_writes_and_ends_waiting_reads_which_clients_repeat(config, name, monkeypatch):
    rows, waiting, inserting, held = values(4, 8), [], [], [True]
    wait_for, insert = Arrivals.wait_for, Store.insert

    async def held_insert(*arguments):
        inserting.append(True)
        while held:
            await asyncio.sleep(0.01)
        await insert(*arguments)

    monkeypatch.setattr(Arrivals, "wait_for", lambda *arguments: waiting.append(True) or wait_for(*arguments))
    monkeypatch.setattr(Store, "insert", held_insert)
    with ThreadPoolExecutor() as pool, ExitStack() as stack, ExitStack() as first:
        address = first.enter_context(in_process(serve(config))).address
        reads = [
            pool.submit(stack.enter_context(client).read, name, HOOK, 0, start=0, end=4, wait=3600)
            for client in (TelemetryClient(address, retry_seconds=0), TelemetryClient(address, retry_seconds=600))
        ]
        stub = TelemetryServiceStub(stack.enter_context(grpc.insecure_channel(address)))
        write = stub.Write.future(WriteRequest(batches=[batch(name, rows)]))
        eventually(lambda: len(waiting) == 2 and inserting)
        stopping = pool.submit(first.close)
        with pytest.raises(UnavailableError) as caught:
            reads[0].result()
        held.clear()
        assert (caught.value.reason, write.result()) == ("STOPPING", WriteResponse())
        stopping.result()
        with in_process(serve(replace(config, port=int(address.rpartition(":")[2])))):
            assert_same_bits(reads[1].result(), rows)


class Inbox:
    def __init__(self):
        self.request_ids = []

    def __getattr__(self, rpc):
        return self.write  # no other is called

    async def write(self, request, context):
        self.request_ids += [record.request_id for record in request.records]
        return WriteResponse()


def test_a_sender_finds_a_new_replica():
    old, new, sent = Inbox(), Inbox(), []
    with ExitStack() as stack:

        def replica(inbox):
            serving = listen("127.0.0.1", 0, {SERVICE: inbox}, lifecycle=Lifecycle(max_connection_age=0.2))
            return stack.enter_context(in_process(serving)).address

        def send():
            sent.append(str(len(sent)))
            sender.send_record(RequestRecord(request_id=sent[-1]))
            sender.flush()

        backends = [replica(old)]
        sender = Sender(stack.enter_context(in_process(balancer(backends))))
        stack.callback(sender.close)
        send()
        backends.append(replica(new))
        eventually(lambda: send() or new.request_ids)
    assert old.request_ids and {*old.request_ids, *new.request_ids} == set(sent)
