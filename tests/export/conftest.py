import uuid

import grpc
import numpy as np
import pytest

from rolltap._wire.tensors import to_tensor
from rolltap.client import TelemetryClient
from rolltap.v1.telemetry_pb2 import Series, SharedRows, WriteRequest
from rolltap.v1.telemetry_pb2_grpc import TelemetryServiceStub
from tests.telemetry.messages import batch, record


class Run:
    """Requests under a model name of their own, and what was sent for them."""

    def __init__(self, stub):
        self.model = uuid.uuid4().hex
        self.stub = stub
        self.expected = {}  # {(hook, layer): {(request id, position): (token id, the row's bytes)}}

    def add(self, arrays, *, start=0, lost=(), shares=None, stamp="", **more):
        """`arrays` is {(hook, layer): rows from `start`}, and `shares` another request and the end of its rows."""
        name, length = f"{uuid.uuid4().hex}-é", len(next(iter(arrays.values())))
        token_ids = np.random.default_rng(length).integers(50_000, size=start + length + 1, dtype=np.int32)
        shared = [SharedRows(request_id=shares[0], start=0, end=shares[1])] if shares else []
        batches, series = [], {}
        for (hook, layer), rows in arrays.items():
            first = shares[1] if shares else 0
            for low, high in [(first, lost[0]), (lost[1], length)] if lost else [(first, length)]:
                batches.append(batch(name, rows[low:high], start + low, hook=hook, layer=layer))
                batches[-1].segments[0].weight_version = stamp
            entry = series.setdefault(hook, Series(hook=hook, start=start, end=start + length, shared=shared))
            entry.layers.extend([] if layer is None else [layer])
            for at in range(0 if lost else length):
                row = token_ids[start + at], rows[at].tobytes()
                self.expected.setdefault((hook, layer), {})[name, start + at] = row
        fields = {"model": self.model, "series": series.values(), "token_ids": to_tensor(token_ids), **more}
        self.stub.Write(WriteRequest(batches=batches, records=[record(name, start + length // 2, **fields)]))
        return name


@pytest.fixture(scope="module")
def new_run(telemetry):
    with grpc.insecure_channel(telemetry) as channel:
        yield lambda: Run(TelemetryServiceStub(channel))


@pytest.fixture
def run(new_run):
    return new_run()


@pytest.fixture(scope="module")
def store(telemetry):
    with TelemetryClient(telemetry) as store:
        yield store
