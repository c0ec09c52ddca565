"""kill -9 under load, again and again: every acknowledged row is stored exactly once."""

import itertools
import random
import threading
import time
import zlib
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import clickhouse_connect
import grpc
import numpy as np
import pytest

from rolltap._wire.channels import CHANNEL_OPTIONS, MIB
from rolltap._wire.rows import Rows
from rolltap._wire.sender import Sender
from rolltap.cli.children import Child
from rolltap.client import TelemetryClient
from rolltap.v1.telemetry_pb2 import WriteRequest
from rolltap.v1.telemetry_pb2_grpc import TelemetryServiceStub
from tests.support.services import process
from tests.telemetry.messages import HOOK, TIME, assert_same_bits, batch, record, values

KILLS_UNDER_LOAD = 12


def rows_of(request_id, start, end):
    return values(end - start, 256, seed=[zlib.crc32(request_id.encode()), start])


class Load:
    """Producers, and a ledger of the ranges that they must find stored."""

    def __init__(self, address):
        self.address = address
        self.promised = defaultdict(list)  # by request
        self.recorded = []
        self.unanswered = []  # these may or may not be stored
        self.answered = threading.Event()
        self._stopping = threading.Event()

    @contextmanager
    def running(self):
        """Ends by waiting for the senders' acknowledgements, so the service must be up by then."""
        self._senders = [Sender(self.address, 2 * MIB) for _ in range(2)]
        with ThreadPoolExecutor(6) as pool:
            self._jobs = [pool.submit(self._send, f"sender{at}", self._senders[at % 2]) for at in range(4)]
            self._jobs += [pool.submit(self._write_once, f"raw{at}") for at in range(2)]
            try:
                yield
                self._stopping.set()
                for job in self._jobs:
                    job.result()
                for sender in self._senders:
                    sender.flush(60)
            finally:
                self._stopping.set()
                for sender in self._senders:
                    sender.close(0)

    def wait_until_flowing(self):
        """Returns right after an acknowledgement, once the senders too have had some."""
        began = time.monotonic()
        while True:
            self.answered.clear()
            assert self.answered.wait(60), [job.exception() for job in self._jobs if job.done()]
            if all((sender.oldest_unacknowledged or began) >= began for sender in self._senders):
                return

    def _send(self, producer, sender):
        lengths = random.Random(producer)
        for index in itertools.count():
            request_id, end = f"{producer}-{index}", 0
            for _ in range(40):
                start, end = end, end + lengths.randint(1, 100)
                sender.wait_for_room()
                sender.send_rows(Rows("m", request_id, 0, TIME, start, {(HOOK, 0): [rows_of(request_id, start, end)]}))
                self.promised[request_id].append((start, end))
                self._stopping.wait(0.02)
            sender.send_record(record(request_id, end))
            self.recorded.append(request_id)
            if self._stopping.is_set():
                return

    def _write_once(self, producer):
        """Sends nothing twice, so that no resend can hide a loss."""
        index = start = 0
        with grpc.insecure_channel(self.address, CHANNEL_OPTIONS) as channel:
            stub = TelemetryServiceStub(channel)
            while not self._stopping.is_set():
                request_id, end = f"{producer}-{index}", start + 16
                try:
                    stub.Write(WriteRequest(batches=[batch(request_id, rows_of(request_id, start, end), start)]), 60)
                except grpc.RpcError as failure:
                    assert failure.code() != grpc.StatusCode.INVALID_ARGUMENT, failure
                    self.unanswered.append((request_id, start, end))
                    index, start = index + 1, 0
                    self._stopping.wait(0.05)
                else:
                    self.promised[request_id].append((start, end))
                    self.answered.set()
                    start = end


def kill(child):
    assert child.process.poll() is None, "the service ended by itself"
    child.process.kill()
    child.stop()


@pytest.mark.slow
def test_every_acknowledged_row_is_stored_exactly_once(tmp_path):
    moments = random.Random(0)
    with ExitStack() as services:
        service = services.enter_context(process("telemetry", "--data-dir", tmp_path))
        port, load = service.address.rpartition(":")[2], Load(service.address)
        startup = 0.0
        with load.running():
            for life in range(KILLS_UNDER_LOAD):
                load.wait_until_flowing()
                time.sleep(moments.uniform(0, 0.5))
                if life % 2:  # at the worst moment for a service that answers before it commits
                    load.wait_until_flowing()
                kill(service)
                if life % 4 == 3:  # and again while it recovers
                    recovering = Child("telemetry", ["--port", port, "--data-dir", tmp_path])
                    time.sleep(moments.uniform(0.6, 1) * startup)
                    kill(recovering)
                began = time.monotonic()
                service = services.enter_context(process("telemetry", "--data-dir", tmp_path, port=port))
                startup = time.monotonic() - began

        with TelemetryClient(service.address) as store:
            for request_id, ranges in load.promised.items():
                window = {} if request_id in load.recorded else {"start": 0, "end": ranges[-1][1]}
                expected = np.concatenate([rows_of(request_id, *each) for each in ranges])
                assert_same_bits(store.read(request_id, HOOK, 0, **window), expected)

    path = str(tmp_path / "telemetry" / "clickhouse")
    with closing(clickhouse_connect.get_client(interface="chdb", path=path, database="rolltap")) as sql:
        stored = Counter(sql.query("SELECT request_id, token_start, token_end FROM activations FINAL").result_rows)
        records = sql.query("SELECT request_id FROM requests FINAL").result_rows
    promised = Counter((request_id, *each) for request_id, ranges in load.promised.items() for each in ranges)
    assert stored - Counter(load.unanswered) == promised
    assert sorted(request_id for (request_id,) in records) == sorted(load.recorded)
